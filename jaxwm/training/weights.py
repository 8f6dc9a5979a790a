"""Reads learned weights from a run folder or an export, for acting or for a warm start."""

import dataclasses
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from jaxwm import files
from jaxwm.agents.base import Agent
from jaxwm.envs.spec import Spec
from jaxwm.errors import NewerFormatError, UserError
from jaxwm.training import run_folder, trees
from jaxwm.training.checkpoints import Checkpoint, Checkpoints
from jaxwm.training.config import Config

log = logging.getLogger(__name__)

T = TypeVar("T")

STATE = "state/"
EXPORT_DESCRIPTION, EXPORT_WEIGHTS = "policy.json", "weights.npz"


@dataclasses.dataclass(frozen=True)
class Weights:
    """Arrays named by their place in the agent's state. An export has only those that act."""

    path: Path
    config: Config
    spec: Spec
    step: int
    arrays: dict[str, np.ndarray]
    untrained: Sequence[str]  # Components whose phase the run had not finished.

    @property
    def is_export(self) -> bool:
        """Whether the arrays are only those that act."""
        return (self.path / EXPORT_DESCRIPTION).is_file()

    def restore(self, agent: Agent, select: Callable[[Any], Any]) -> Any:
        """The part of the agent's state that `select` picks."""
        state = jax.eval_shape(agent.init, jax.random.key(0))
        return trees.fill(select(state), select(trees.names(state)), self.arrays, self.path)

    def policy(self, agent: Agent) -> Any:
        """The part that acts, on the default device."""
        return jax.device_put(self.restore(agent, agent.policy))


def read_weights(path: str | os.PathLike[str], step: int | str | None = None) -> Weights:
    """Opens a run folder or an export, read-only."""
    folder = files.as_path(path)
    if (folder / EXPORT_DESCRIPTION).is_file():
        config, spec = run_folder.read_description(folder / EXPORT_DESCRIPTION)
        details = files.read_json(folder / EXPORT_DESCRIPTION)
        held = details["step"]
        if step is not None and str(step) != str(held):
            raise UserError(f"{folder} is an export, which holds only step {held}")
        arrays = files.read_arrays(folder / EXPORT_WEIGHTS)
        return Weights(folder, config, spec, held, arrays, details.get("untrained", ()))
    if not (folder / run_folder.CONFIG_FILE).is_file():
        raise UserError(f"{folder} is neither a run folder nor an export")
    config, spec = run_folder.read_description(folder / run_folder.CONFIG_FILE)
    checkpoint, arrays = first_whole(Checkpoints(folder).choose(step), Checkpoint.arrays)
    untrained = checkpoint.manifest().get("untrained", ())
    return Weights(folder, config, spec, checkpoint.step, under(STATE, arrays), untrained)


def first_whole(
    candidates: Sequence[Checkpoint], read: Callable[[Checkpoint], T]
) -> tuple[Checkpoint, T]:
    """The first checkpoint that `read` can read, with a warning for each one before it."""
    for checkpoint in candidates[:-1]:
        try:
            return checkpoint, read(checkpoint)
        except NewerFormatError:
            raise
        except UserError as error:
            log.warning("Falling back to an earlier checkpoint: %s", error)
    return candidates[-1], read(candidates[-1])


def under(prefix: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays whose names start with `prefix`, named without it."""
    return {k.removeprefix(prefix): array for k, array in arrays.items() if k.startswith(prefix)}
