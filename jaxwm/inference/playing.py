"""An agent in N copies of a JAX environment, as functions that a compiled loop can call."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.agents.base import Agent, Decided
from jaxwm.aliases import Array, PyTree
from jaxwm.device_envs.conversion import random_action
from jaxwm.device_envs.environment import JaxEnvironment, Outcome
from jaxwm.device_envs.physics import Physics
from jaxwm.inference.actor import decide, decision_keys


class Episodes(NamedTuple):
    """The episode that is under way in each environment. All arrays are [N, ...]."""

    physics: Physics
    observation: dict[str, Array]
    carry: PyTree
    seed: Array
    decisions: Array
    simulator_steps: Array
    is_over: Array


class Played(NamedTuple):
    """One decision in each environment. All arrays are [N, ...]."""

    action: Array
    extras: dict[str, Array]
    outcome: Outcome


class Player:
    """Acts and steps. A decision has the same key as it would have on the host."""

    def __init__(self, agent: Agent, env: JaxEnvironment, explore: bool) -> None:
        self._agent = agent
        self._env = env
        # A loop asks for their shapes before it calls them, and would trace them twice.
        self._decide = jax.jit(functools.partial(decide, agent, explore=explore))
        self._step = jax.jit(jax.vmap(env.step))

    def unstarted(self, count: int) -> Episodes:
        """Zeros on the host, for `count` environments whose episodes are over."""
        physics, observation, _ = jax.tree.map(
            lambda x: np.zeros((count, *x.shape), x.dtype), self._env.start
        )
        carry = jax.device_get(self._agent.initial_carry(count))
        seed, decisions, steps = (np.zeros(count, x) for x in (np.uint32, np.uint32, np.int32))
        return Episodes(physics, observation, carry, seed, decisions, steps, np.ones(count, bool))

    def start(self, seeds: Array) -> Episodes:
        """New episodes from `seeds`, [N]. One whose reset has failed is over at once."""
        physics, observation, is_finite = jax.vmap(self._env.reset)(seeds)
        # The agent still decides there, and must not be blamed for an action that is not finite.
        observation = where(is_finite, observation, jax.tree.map(jnp.zeros_like, observation))
        carry = self._agent.initial_carry(len(seeds))
        decisions, steps = (jnp.zeros(len(seeds), x) for x in (np.uint32, np.int32))
        return Episodes(physics, observation, carry, seeds, decisions, steps, ~is_finite)

    def play(
        self, policy: PyTree, episodes: Episodes, is_random: Array | bool = False
    ) -> tuple[Episodes, Played]:
        """Decides and steps in every environment, even where the episode is over."""
        counters = jnp.stack([episodes.seed, episodes.decisions], 1)
        inputs = episodes.carry, episodes.observation, counters

        def by_policy() -> Decided:
            return self._decide(policy, inputs)

        def at_random() -> Decided:
            extras = {} if is_random is True else jax.eval_shape(by_policy)[2]
            draw = functools.partial(random_action, self._env.spec.action)
            zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), extras)
            fresh = self._agent.initial_carry(len(counters))
            mask = self._env.spec.mask_in(episodes.observation)
            return jax.vmap(draw)(decision_keys(counters), mask), fresh, zeros

        if isinstance(is_random, bool):
            action, carry, extras = at_random() if is_random else by_policy()
        else:
            action, carry, extras = jax.lax.cond(is_random, at_random, by_policy)
        physics, outcome = self._step(episodes.physics, episodes.simulator_steps, action)
        episodes = Episodes(
            physics=physics,
            observation=outcome.observation,
            carry=carry,
            seed=episodes.seed,
            decisions=episodes.decisions + 1,
            simulator_steps=episodes.simulator_steps + outcome.simulator_steps,
            is_over=episodes.is_over | outcome.is_last | ~outcome.is_finite,
        )
        return episodes, Played(action, extras, outcome)


def where(chosen: Array, these: PyTree, others: PyTree) -> PyTree:
    """`these` in the environments that are `chosen`, [N], and `others` in the rest."""
    return jax.tree.map(functools.partial(jax.vmap(jnp.where), chosen), these, others)
