"""A trained policy on its own: no simulator, no replay."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxwm import files
from jaxwm.envs.spec import CLEAN_IMAGE
from jaxwm.errors import UserError
from jaxwm.training import run_folder, trees
from jaxwm.training.actor import Actor
from jaxwm.training.episodes import require_finite
from jaxwm.training.weights import EXPORT_DESCRIPTION, EXPORT_WEIGHTS, Weights, read_weights


class PolicyState(NamedTuple):
    """What a policy remembers within one episode."""

    seed: int
    decisions: int
    carry: Any


class Policy:
    """Acts in the environment's own observation and action units."""

    def __init__(self, weights: Weights) -> None:
        agent = weights.config.agent.build(weights.spec)
        self._spec, self._actor = weights.spec, Actor(agent, weights.config.quick_compile)
        self._weights = jax.device_put(weights.restore(agent, agent.policy))
        self._is_paired = weights.config.env.distraction.paired
        #: The simulator steps for which each action should be held.
        self.action_repeat = weights.config.env.action_repeat

    def initial_state(self, seed: int = 0) -> PolicyState:
        """The state for a new episode. The same seed and observations give the same actions."""
        if not 0 <= seed < 2**32:
            raise UserError(f"seed must be from 0 to 2**32 - 1, not {seed}")
        return PolicyState(seed, 0, self._actor.initial_carry(1))

    def act(
        self, observation: Any, state: PolicyState, *, stochastic: bool = False
    ) -> tuple[Any, PolicyState]:
        """One observation's action, and the next state. `stochastic` explores as in training."""
        if self._is_paired:  # The clean frame serves only training.
            frame = observation["image"] if isinstance(observation, Mapping) else observation
            observation = dict.fromkeys(("image", CLEAN_IMAGE), frame)
        actions, carry, _ = self._actor.act(
            self._weights,
            state.carry,
            [self._spec.encode(observation)],
            [state.seed],
            [state.decisions],
            explore=stochastic,
        )
        require_finite(actions)
        return self._spec.action.decode(actions[0]), PolicyState(
            state.seed, state.decisions + 1, carry
        )


def load_policy(path: str | os.PathLike[str], step: int | str | None = None) -> Policy:
    """Loads a run folder or an export. `step` picks a checkpoint, by number or as "best"."""
    return Policy(read_weights(path, step))


def export(run: Path, out: Path, step: int | str | None = None) -> int:
    """Writes the weights that act, and their description, to a new folder. Returns their step."""
    files.require_empty(out)
    weights = read_weights(run, step)
    agent = weights.config.agent.build(weights.spec)
    names = agent.policy(trees.names(jax.eval_shape(agent.init, jax.random.key(0))))
    arrays = jax.tree.leaves(weights.restore(agent, agent.policy))
    files.write_arrays(out / EXPORT_WEIGHTS, dict(zip(jax.tree.leaves(names), arrays, strict=True)))
    details = {"step": weights.step, "untrained": weights.untrained}
    run_folder.write_description(out / EXPORT_DESCRIPTION, weights.config, weights.spec, **details)
    return weights.step
