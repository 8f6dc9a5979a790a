"""Learned weights as named arrays, and reading them from a run folder or an export."""

import collections
import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np

from jaxwm import files, redaction
from jaxwm.agents.base import Agent
from jaxwm.aliases import Array, Json, PyTree
from jaxwm.data import stored
from jaxwm.envs.spec import Spec
from jaxwm.errors import NewerFormatError, RunError, UserError
from jaxwm.runs import provenance, run_folder
from jaxwm.runs.checkpoints import Checkpoint, Checkpoints
from jaxwm.runs.config import Config

log = logging.getLogger(__name__)


def array_names(tree: PyTree) -> PyTree:
    """The same tree, with each leaf replaced by its path, such as "params/rssm/cell/in/bias".

    A class whose fields have been renamed keeps its stored names through `stored_as`, which maps
    regular expressions to their replacements. Of leaves that would share one, the last takes it.
    """
    paths, structure = jax.tree.flatten_with_path(tree)
    plain = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in paths]
    renamed = [_renamed(tree, name) for name in plain]
    last = {name: index for index, name in enumerate(renamed)}
    chosen = [x if last[x] == i else plain[i] for i, x in enumerate(renamed)]
    for name, count in collections.Counter(chosen).most_common(1):
        if count > 1:
            raise UserError(f"two arrays would be stored as {name!r}; keep / out of their keys")
    return jax.tree.unflatten(structure, chosen)


def _renamed(tree: PyTree, name: str) -> str:
    for pattern, replacement in getattr(tree, "stored_as", {}).items():
        name = re.sub(pattern, replacement, name)
    return name


def named_arrays(tree: PyTree) -> dict[str, Array]:
    """Each leaf, by name."""
    return dict(zip(jax.tree.leaves(array_names(tree)), jax.tree.leaves(tree), strict=True))


def fill_arrays(
    template: PyTree, leaf_names: PyTree, arrays: Mapping[str, Array], source: Path
) -> PyTree:
    """`template`, with each leaf replaced by the array that `leaf_names` gives for it."""

    def pick(leaf: Array, name: str) -> np.ndarray:
        # Earlier releases stored only one of two leaves that would share a name.
        name = name if name in arrays else _renamed(template, name)
        if name not in arrays:
            raise UserError(f"{source} has no array {name!r}")
        if arrays[name].shape != leaf.shape:
            raise UserError(
                f"{name!r} has shape {arrays[name].shape} in {source}, but this config needs "
                f"{leaf.shape}"
            )
        return arrays[name].astype(leaf.dtype, copy=False)

    return jax.tree.map(pick, template, leaf_names)


def copied_arrays(prefix: str, tree: PyTree) -> dict[str, np.ndarray]:
    """A tree's arrays by name. On a CPU, `device_get` alone would share the device's memory."""
    return {prefix + name: np.array(x) for name, x in named_arrays(jax.device_get(tree)).items()}


# Reads learned weights from a run folder or an export, for acting or for a warm start.

T = TypeVar("T")

STATE = "state/"
EXPORT_DESCRIPTION = "policy.json"
EXPORT_WEIGHTS = "weights.npz"
TASKS_FILE = "tasks.json"
# How often a live run may delete the checkpoint that is being read.
_MAX_ATTEMPTS = 20


@dataclasses.dataclass(frozen=True)
class Weights:
    """Arrays named by their place in the agent's state. An export has only those that act."""

    path: Path
    config: Config
    spec: Spec
    description: Mapping[str, Json]  # All of `config.json` or `policy.json`.
    step: int
    arrays: dict[str, np.ndarray]
    untrained: Sequence[str]  # Components whose phase the run had not finished.
    is_export: bool
    is_trusted: bool  # If not, nothing that `config` names may be imported or called.
    is_chosen: bool  # They were picked for their score in the usual episodes.

    def build_agent(self) -> Agent:
        """The agent that learned them."""
        if redaction.WITHHELD in repr(self.config.agent):
            raise UserError(f"{self.path} lacks a credential of its agent; load the run folder")
        return self.config.build_agent(self.spec)

    def restore(self, agent: Agent, select: Callable[[PyTree], PyTree]) -> PyTree:
        """The part of the agent's state that `select` picks."""
        state = jax.eval_shape(agent.init, jax.random.key(0))
        names = array_names(state)
        return fill_arrays(select(state), select(names), self.arrays, self.path)

    @property
    def lacks_policy(self) -> str | None:
        """Why they cannot act, if they cannot."""
        has_purpose = self.spec.has_rewards or self.config.agent.takes_goals
        of_data = None if has_purpose else "its dataset had no rewards"
        return self.config.agent.lacks_policy or of_data

    def policy(self, agent: Agent) -> PyTree:
        """The part that acts, on the default device."""
        if self.lacks_policy:
            raise UserError(
                f"{self.path} has no policy, since {self.lacks_policy}. Give it a cost, with "
                "jaxwm.load_model(RUN).controller(cost)"
            )
        return jax.device_put(self.restore(agent, agent.policy))


def description_path(folder: Path) -> Path:
    """The JSON file of a run folder or an export. A run trained over an export is the newer."""
    of_run = folder / run_folder.CONFIG_FILE
    of_export = folder / EXPORT_DESCRIPTION
    if of_export.is_file() and not (of_run.is_file() and Checkpoints(folder).all()):
        return of_export
    if of_run.is_file():
        return of_run
    inside = [x for x in files.children(folder) if (x / run_folder.CONFIG_FILE).exists()]
    advice = f"; name one of the runs in it, such as {inside[0]}" if inside else ""
    raise UserError(f"{folder} is neither a run folder nor an export{advice}")


def read_weights(
    path: str | os.PathLike[str], step: int | str | None = None, trust: bool = False
) -> Weights:
    """Opens a run folder or an export, read-only. The run may be training."""
    folder = files.as_path(path)
    described = description_path(folder)
    config, spec, content, is_trusted = run_folder.read_description(described, is_trusted=trust)
    provenance.warn_of_edited_agent(folder, content, config)
    is_export = described.name == EXPORT_DESCRIPTION
    if is_export:
        held = content.get("step")
        untrained = content.get("untrained", ())
        if not isinstance(held, int):
            raise UserError(f"{described} is incomplete: it has no 'step'")
        if step is not None and str(step) != str(held):
            raise UserError(f"{folder} is an export, which holds only step {held}")
        arrays = stored.read_npz(folder / EXPORT_WEIGHTS)
    else:
        held, arrays, untrained = _read_checkpoint(Checkpoints(folder), step)
    flags = is_export, is_trusted, step == "best" or bool(content.get("chosen"))
    return Weights(folder, config, spec, content, held, arrays, untrained, *flags)


class _DeletedError(Exception):
    """A live run has deleted the checkpoint, and so has a newer one."""


def _read_checkpoint(
    checkpoints: Checkpoints, step: int | str | None
) -> tuple[int, dict[str, np.ndarray], Sequence[str]]:
    def read(checkpoint: Checkpoint) -> tuple[int, dict[str, np.ndarray], Sequence[str]]:
        try:
            untrained = checkpoint.manifest().get("untrained", ())
            return checkpoint.step, under(STATE, checkpoint.arrays()), untrained
        except UserError:
            if checkpoint.exists():
                raise
            raise _DeletedError from None

    for _ in range(_MAX_ATTEMPTS):
        with contextlib.suppress(_DeletedError):
            return first_whole(checkpoints.choose(step), read)[1]
    raise RunError(
        f"{checkpoints.folder.parent} deletes its checkpoints sooner than they can be read; stop "
        "it, or resume it with a higher keep_checkpoints"
    )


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


def under(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays whose names start with `prefix`, named without it."""
    return {k.removeprefix(prefix): array for k, array in arrays.items() if k.startswith(prefix)}
