"""Reads a run's dataset into memory, and keeps its split of tasks."""

import logging
from collections.abc import Iterator
from pathlib import Path

from jaxwm import files, machine
from jaxwm.data import rows
from jaxwm.data.dataset import Dataset
from jaxwm.data.selection import Selection
from jaxwm.data.tasks import TaskLogs
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.runs import random_streams
from jaxwm.runs.config import Config
from jaxwm.runs.random_streams import Purpose

log = logging.getLogger(__name__)

SPLIT_FILE = "tasks.json"


def blocks(path: str | Path, config: Config, spec: Spec, runs: int = 1) -> Iterator[rows.Rows]:
    """Runs of whole episodes, until they outgrow the memory that each of `runs` may take."""
    return _within_memory(Dataset(path, config.dataset, config.env.horizon), config, spec, runs)


def select(path: str | Path, config: Config, spec: Spec, runs: int = 1) -> Selection:
    """The dataset of an agent that keeps it apart from the replay. An `Adapter`'s is `TaskLogs`."""
    dataset = Dataset(path, config.dataset, config.env.horizon)
    read = _within_memory(dataset, config, spec, runs)
    rng = random_streams.generator(config.seed, Purpose.DATASET)
    if not config.agent.adapts:
        selection = Selection(read, rows.layout(spec), config.dataset, rng)
        log.info("Using %d of its steps, and holding out %d.", *selection.sizes)
        return selection
    if len(dataset.tasks) < 2:
        raise UserError(
            f"{path} does not hold several tasks; make them with `jaxwm dataset collect --tasks N`"
        )
    layout = rows.layout(spec, {rows.TASK: ()})
    logs = TaskLogs(read, layout, config.dataset, rng, dataset.tasks, dataset.held_out)
    log.info("Holding out %d of its %d tasks.", dataset.held_out, len(dataset.tasks))
    return logs


def save_split(folder: Path, logs: TaskLogs) -> None:
    """Writes down which tasks a run trains on."""
    files.write_json(folder / SPLIT_FILE, _split(logs))


def require_saved_split(folder: Path, logs: TaskLogs, may_differ: bool) -> None:
    """Refuses logs whose tasks have changed, and always those that hold out a trained task."""
    saved, now = files.read_json(path := folder / SPLIT_FILE), _split(logs)
    if not may_differ and any(saved[split] != tasks for split, tasks in now.items()):
        raise UserError(
            f"the dataset's tasks are no longer those in {path}; restore them, or set dataset.path "
            "to evaluate on others"
        )
    for name, vector in now["held_out"].items():
        if saved["training"].get(name) == vector:
            raise UserError(
                f"{name} would count as held out, but {path} lists it for training; set "
                "dataset.held_out_tasks"
            )


def _split(logs: TaskLogs) -> dict[str, dict[str, list[float]]]:
    return {
        split: {logs.tasks[i].name: list(logs.tasks[i].vector) for i in numbers}
        for split, numbers in logs.splits.items()
    }


def _within_memory(dataset: Dataset, config: Config, spec: Spec, runs: int) -> Iterator[rows.Rows]:
    size, room = 0, machine.room() // runs
    for block in dataset.blocks(spec, config.env, config.agent.adapts):
        size += sum(array.nbytes for array in block.named().values())
        if size > room:
            raise UserError(
                f"{dataset.path} needs more than the {room / machine.GIB:.1f} GiB of memory left"
            )
        yield block
    log.info("Dataset: %s.", dataset.describe())
