"""An agent's `act`, compiled. Collection, evaluation and saved policies all go through it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.agents.base import Agent
from jaxwm.envs.spec import Observation, Spec
from jaxwm.training import seeds as streams
from jaxwm.training.devices import Devices, jit


class Actor:
    """A decision's key depends only on its episode's seed and its number in the episode."""

    def __init__(
        self, agent: Agent, quick_compile: bool = False, devices: Devices | None = None
    ) -> None:
        self.agent, self.quick_compile = agent, quick_compile
        self.programs = {}
        for explore in (False, True):
            act = functools.partial(self._act, explore)
            self.programs[explore] = (
                devices.compile_act(act, quick_compile, f"act/{explore}")
                if devices
                else jit(act, quick_compile)
            )

    def initial_carry(self, count: int) -> Any:
        """The agent's initial carry for `count` environments, on the host."""
        return jax.device_get(self.agent.initial_carry(count))

    def act(
        self,
        policy: Any,
        carry: Any,
        observations: Sequence[Observation],
        seeds: Sequence[int],
        decisions: Sequence[int],
        *,
        explore: bool,
    ) -> tuple[np.ndarray, Any, dict[str, np.ndarray]]:
        """Returns the actions, [N, A], the carry and the extras, all on the host."""
        stacked = {key: np.array([o[key] for o in observations]) for key in observations[0]}
        counters = np.array([seeds, decisions], np.uint32).T
        return jax.tree.map(np.asarray, self.programs[explore](policy, (carry, stacked, counters)))

    def _act(self, explore: bool, policy: Any, inputs: tuple[Any, Any, jax.Array]) -> Any:
        carry, observation, counters = inputs
        seeds, decisions = counters.T
        keys = jax.vmap(lambda s, t: jax.random.fold_in(jax.random.key(s), t))(seeds, decisions)
        carry = jax.tree.map(
            lambda fresh, old: jax.vmap(jnp.where)(decisions == 0, fresh, old),
            self.agent.initial_carry(len(seeds)),
            carry,
        )
        return self.agent.act(policy, carry, observation, keys, explore)


class RandomActor:
    """Stands in for an `Actor`, with uniformly random actions."""

    def __init__(self, spec: Spec) -> None:
        self._action = spec.action

    def initial_carry(self, count: int) -> Any:
        return ()

    def act(
        self,
        policy: Any,
        carry: Any,
        observations: Any,
        seeds: Any,
        decisions: Any,
        *,
        explore: bool,
    ) -> tuple[np.ndarray, Any, dict[str, np.ndarray]]:
        purpose = streams.Purpose.RANDOM_ACTION
        rngs = [streams.generator(s, purpose, t) for s, t in zip(seeds, decisions, strict=True)]
        return np.array([self._action.sample(rng) for rng in rngs]), carry, {}
