"""A trained policy on its own, with no simulator or replay, and its export."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxwm import files, folders
from jaxwm.agents.base import EMBEDDING
from jaxwm.aliases import PyTree, Settings
from jaxwm.data import stored
from jaxwm.data.context import read_context
from jaxwm.envs.spec import CLEAN_IMAGE
from jaxwm.errors import UserError
from jaxwm.inference.actor import Actor, require_finite
from jaxwm.key_rules import matches
from jaxwm.parallel.devices import jit
from jaxwm.runs import named_arrays, provenance, run_folder
from jaxwm.runs.weights import EXPORT_DESCRIPTION, EXPORT_WEIGHTS, TASKS_FILE, Weights, read_weights


class PolicyState(NamedTuple):
    """What a policy remembers within one episode."""

    seed: int
    decisions: int
    carry: PyTree
    embedding: np.ndarray | None = None


class Policy:
    """A trained policy, which acts in the environment's own observation and action units."""

    def __init__(self, weights: Weights) -> None:
        config = weights.config
        agent = weights.build_agent()
        self._spec = weights.spec
        self._actor = Actor(agent, config.quick_compile)
        self._weights = weights.policy(agent)
        self._is_paired = config.env.distraction.paired
        self._embed = jit(agent.embed, config.quick_compile) if config.agent.adapts else None
        #: The simulator steps for which each action should be held.
        self.action_repeat = config.env.action_repeat

    def initial_state(
        self, seed: int = 0, context: Iterable[Sequence[Any]] | None = None
    ) -> PolicyState:
        """The state for a new episode. The same seed and observations give the same actions.

        A meta-RL policy infers its task from the `context`: steps in the environment's own units,
        each (observation, action, reward, next observation, terminated). Without one it explores.
        """
        if not 0 <= seed < 2**32:
            raise UserError(f"seed must be from 0 to 2**32 - 1, not {seed}")
        state = PolicyState(seed, 0, self._actor.initial_carry(1))
        if context is None:
            return state
        if not self._embed:
            raise UserError("this policy has learned one task, and takes no context")
        steps = read_context(context, self._spec)
        # Lengths are rounded up to a power of two, so that few have to be compiled.
        batch = steps.padded(1 << (len(steps.reward) - 1).bit_length()).map(lambda x: x[None])
        embedding = self._embed(self._weights, batch, jax.random.key(seed))
        return state._replace(embedding=np.asarray(embedding)[0])

    def act(
        self, observation: Any, state: PolicyState, *, stochastic: bool = False
    ) -> tuple[Any, PolicyState]:
        """One observation's action, and the next state. `stochastic` explores as in training."""
        if self._is_paired:  # The clean frame serves only training.
            frame = observation["image"] if isinstance(observation, Mapping) else observation
            observation = dict.fromkeys(("image", CLEAN_IMAGE), frame)
        given = {} if state.embedding is None else {EMBEDDING: state.embedding}
        actions, carry, _ = self._actor.act(
            self._weights,
            state.carry,
            [self._spec.encode(observation) | given],
            [state.seed],
            [state.decisions],
            explore=stochastic,
        )
        require_finite(actions)
        state = state._replace(decisions=state.decisions + 1, carry=carry)
        return self._spec.action.decode(actions[0]), state


def load_policy(path: str | os.PathLike[str], step: int | str | None = None) -> Policy:
    """Loads a run folder or an export. `step` picks a checkpoint, by number or as "best"."""
    return Policy(read_weights(path, step))


def export(
    run: Path, out: Path, step: int | str | None = None, overrides: Settings | None = None
) -> int:
    """Writes the weights that act, and their description, to a new folder. Returns their step.

    `overrides` change how the export acts, such as the size of its planner.
    """
    folders.require_empty(out)
    weights = read_weights(run, step)
    if overrides:
        weights = _acting_with(weights, overrides)
    agent = weights.build_agent()
    names = agent.policy(named_arrays.names(jax.eval_shape(agent.init, jax.random.key(0))))
    arrays = jax.tree.leaves(weights.restore(agent, agent.policy))
    details = {key: x for key, x in weights.description.items() if key in provenance.KEYS}
    details |= {"step": weights.step, "untrained": weights.untrained}
    with folders.staged(out) as partial:
        named = dict(zip(jax.tree.leaves(names), arrays, strict=True))
        stored.write_npz(partial / EXPORT_WEIGHTS, named)
        if weights.config.agent.adapts:
            files.write_json(partial / TASKS_FILE, files.read_json(weights.path / TASKS_FILE))
        path = partial / EXPORT_DESCRIPTION
        run_folder.write_description(path, weights.config, weights.spec, **details)
    return weights.step


def _acting_with(weights: Weights, overrides: Settings) -> Weights:
    config = weights.config.override(overrides)
    for key in overrides:
        if not matches(key, config.agent.acting_keys):
            raise UserError(f"{key} cannot be changed in an export")
    config = config.checked()
    config.require_effective(weights.spec)
    return dataclasses.replace(weights, config=config)
