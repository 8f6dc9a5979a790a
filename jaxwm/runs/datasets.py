"""Reads a run's dataset, as far as memory allows."""

import logging
from collections.abc import Iterator

from jaxwm import machine
from jaxwm.data.dataset import Dataset
from jaxwm.data.rows import Rows
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.runs.config import Config

log = logging.getLogger(__name__)


def open_dataset(path: str, config: Config) -> Dataset:
    """The dataset at `path`, under the config's settings."""
    return Dataset(path, config.dataset, config.env.horizon, config.agent.needs_recorded_rewards)


def blocks(dataset: Dataset, config: Config, spec: Spec, runs: int = 1) -> Iterator[Rows]:
    """Runs of whole episodes, until they outgrow the memory that each of `runs` may take."""
    room = machine.room() // runs
    size = 0
    for block in dataset.blocks(spec, config.env, config.agent.adapts):
        size += sum(array.nbytes for array in block.named().values())
        if size > room:
            raise UserError(
                f"{dataset.path} needs more than the {room / machine.GIB:.1f} GiB of memory left"
            )
        yield block
    log.info("Dataset: %s.", dataset.describe())
