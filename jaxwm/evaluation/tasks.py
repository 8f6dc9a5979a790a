"""The one object through which training and evaluation learn whether there are several tasks."""

import logging
from pathlib import Path

from jaxwm import files
from jaxwm.agents.base import Agent
from jaxwm.aliases import Settings
from jaxwm.data import rows
from jaxwm.data.selection import Selection
from jaxwm.data.tasks import TaskLogs
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.evaluation.evaluator import Evaluator
from jaxwm.evaluation.task_evaluator import TaskEvaluator
from jaxwm.runs import datasets, random_streams, run_folder
from jaxwm.runs.config import Config
from jaxwm.runs.random_streams import Purpose
from jaxwm.runs.weights import TASKS_FILE, Weights

log = logging.getLogger(__name__)


def tasks_of(config: Config) -> "SingleTask":
    """The object that suits the config's agent."""
    return MultiTask(config) if config.agent.adapts else SingleTask(config)


class SingleTask:
    """The usual setting: the agent learns one task, and is evaluated on it."""

    #: The keys of the dataset that `jaxwm evaluate` may change.
    dataset_keys: tuple[str, ...] = ()

    def __init__(self, config: Config) -> None:
        self.config = config
        self._rng = random_streams.generator(config.seed, Purpose.DATASET)

    def read(self, path: str, spec: Spec, runs: int = 1) -> Selection:
        """Reads the dataset of an agent that keeps it apart from the replay."""
        blocks = datasets.blocks(datasets.open_dataset(path, self.config), self.config, spec, runs)
        selection = Selection(blocks, rows.layout(spec), self.config.dataset, self._rng)
        log.info("Using %d of its steps, and holding out %d.", *selection.sizes)
        return selection

    def save(self, folder: Path) -> None:
        """Writes into a run folder which tasks it trains on."""

    def restore(self, weights: Weights, overrides: Settings) -> None:
        """Reads the tasks on which saved `weights` are evaluated."""

    def evaluator(self, plain: Evaluator) -> Evaluator:
        """The evaluator that goes through the tasks."""
        return plain

    def episodes_played(self, agent: Agent) -> int:
        """The episodes that an evaluation plays for each of `evaluation.episodes`."""
        return 1


class MultiTask(SingleTask):
    """Meta-RL's setting: the dataset holds several tasks, and some are held out for evaluation."""

    dataset_keys = tuple(
        f"dataset.{key}" for key in ("path", "held_out_tasks", "episode_length", "skip_faulty")
    )

    def read(self, path: str, spec: Spec, runs: int = 1) -> TaskLogs:
        config = self.config
        dataset = datasets.open_dataset(path, config)
        tasks = dataset.tasks
        if len(tasks) < 2:
            raise UserError(
                f"{path} does not hold several tasks; make them with "
                "`jaxwm dataset collect --tasks N`"
            )
        blocks = datasets.blocks(dataset, config, spec, runs)
        layout = rows.layout(spec, {rows.TASK: ()})
        self._logs = TaskLogs(blocks, layout, config.dataset, self._rng, tasks, dataset.held_out)
        self._path = files.as_path(path)
        log.info("Holding out %d of its %d tasks.", dataset.held_out, len(tasks))
        return self._logs

    def save(self, folder: Path) -> None:
        files.write_json(folder / TASKS_FILE, self._split())

    def restore(self, weights: Weights, overrides: Settings) -> None:
        """Refuses tasks that have changed unasked, and a trained task that would be held out."""
        if weights.is_export and not self.config.dataset.path:
            raise UserError("an export holds no tasks to evaluate on; set --config.dataset.path")
        path = self.config.dataset.path or str(weights.path / run_folder.DATASET)
        if "dataset.path" not in overrides and not files.as_path(path).exists():
            # It may be relative to the folder in which training ran.
            path = weights.description.get("places", {}).get("dataset.path", path)
        self.read(path, weights.spec)

        saved = files.read_json(listing := weights.path / TASKS_FILE)
        now = self._split()
        may_differ = "dataset.path" in overrides or "dataset.held_out_tasks" in overrides
        if not may_differ and any(saved[split] != tasks for split, tasks in now.items()):
            raise UserError(
                f"the dataset's tasks are no longer those in {listing}; restore them, or set "
                "dataset.path to evaluate on others"
            )
        for name, vector in now["held_out"].items():
            if saved["training"].get(name) == vector:
                raise UserError(
                    f"{name} would count as held out, but {listing} lists it for training; set "
                    "dataset.held_out_tasks"
                )

    def evaluator(self, plain: Evaluator) -> Evaluator:
        return TaskEvaluator(plain, self.config, self._logs, self._path)

    def episodes_played(self, agent: Agent) -> int:
        """One in every task with every kind of context, and those that gather the contexts."""
        kinds = self.config.evaluation.contexts
        played = sum(kind in ("policy", "random") for kind in kinds)
        return len(self._logs.tasks) * (len(kinds) + played * agent.context_episodes)

    def _split(self) -> dict[str, dict[str, list[float]]]:
        tasks = self._logs.tasks
        return {
            split: {tasks[i].name: list(tasks[i].vector) for i in numbers}
            for split, numbers in self._logs.splits.items()
        }
