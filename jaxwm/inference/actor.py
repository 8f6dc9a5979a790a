"""An agent's `act`, compiled: for the host's environments, and in a JAX environment's loop."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.agents.base import Agent, Decided
from jaxwm.aliases import Array, PyTree
from jaxwm.backend.arrays import Packed
from jaxwm.backend.platforms import jit
from jaxwm.data.rows import Layout, blank_observation
from jaxwm.envs.spec import Observation, Spec
from jaxwm.errors import RunError
from jaxwm.jax_envs.environment import JaxEnvironment, Physics, Stepped, random_action
from jaxwm.parallel.devices import Devices, Program, shapes_on
from jaxwm.runs import random_streams as streams

# Its name beside the agent's extras, none of which has a space in front.
_ACTION = " action"


def program_inputs(
    carry: PyTree,
    observations: Sequence[Observation],
    seeds: Sequence[int],
    decisions: Sequence[int],
) -> tuple[PyTree, Observation, np.ndarray]:
    """The inputs, each [N, ...], that one of an actor's `programs` takes beside the policy."""
    stacked = {key: np.array([o[key] for o in observations]) for key in observations[0]}
    return carry, stacked, np.array([seeds, decisions], np.uint32).T


def decision_keys(counters: jax.Array) -> jax.Array:
    """The keys, [N], of `counters`, [N, 2]: each episode's seed, and its decision's number."""
    return jax.vmap(lambda s, t: jax.random.fold_in(jax.random.key(s), t))(*counters.T)


def decide(agent: Agent, policy: PyTree, inputs: PyTree, explore: bool) -> Decided:
    """`agent.act` on `program_inputs`. An episode's first decision starts from a fresh carry."""
    carry, observation, counters = inputs
    seeds, decisions = counters.T
    carry = jax.tree.map(
        lambda fresh, old: jax.vmap(jnp.where)(decisions == 0, fresh, old),
        agent.initial_carry(len(seeds)),
        carry,
    )
    return agent.act(policy, carry, observation, decision_keys(counters), explore)


class Actor:
    """Compiles `act`. A decision's key depends only on its episode's seed and its own number."""

    def __init__(
        self, agent: Agent, quick_compile: bool = False, devices: Devices | None = None
    ) -> None:
        self.agent = agent
        self._devices = devices
        self._is_quick = quick_compile
        self.programs = {
            explore: self.compile(functools.partial(self._act, explore), f"act/{explore}")
            for explore in (False, True)
        }

    def compile(self, function: Program, name: str) -> jax.stages.Wrapped:
        """Compiles `function(policy, inputs)`, whose inputs are [environments, ...]."""
        if self._devices:
            return self._devices.compile_act(function, self._is_quick, name)
        return jit(function, self._is_quick)

    def initial_carry(self, count: int) -> PyTree:
        """The agent's initial carry for `count` environments, on the devices."""
        return self.keep(jax.device_get(self.agent.initial_carry(count)))

    def keep(self, carry: PyTree) -> PyTree:
        """Puts a carry from the host where `act` would have left it."""
        return self._devices.keep(carry) if self._devices else jax.device_put(carry)

    def act(
        self,
        policy: PyTree,
        carry: PyTree,
        observations: Sequence[Observation],
        seeds: Sequence[int],
        decisions: Sequence[int],
        *,
        explore: bool,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> tuple[np.ndarray, PyTree, dict[str, np.ndarray]]:
        """Returns the actions, [N, A], the carry and the extras.

        The carry stays on the devices. The rest comes in one transfer, after `meanwhile` has run.
        """
        inputs = program_inputs(carry, observations, seeds, decisions)
        return self.act_on(policy, inputs, explore, meanwhile)

    def act_on(
        self, policy: PyTree, inputs: PyTree, explore: bool, meanwhile: Callable = lambda: None
    ) -> tuple[np.ndarray, PyTree, dict[str, np.ndarray]]:
        """`act`, for inputs that are stacked already, as by `program_inputs`."""
        packed, carry = self.programs[explore](policy, inputs)
        meanwhile()
        extras = packed.fetch()
        return extras.pop(_ACTION), carry, extras

    def rewards(self, extras: Mapping[str, np.ndarray]) -> dict[str, float]:
        """The extras of one environment that the agent declares to be rewards."""
        return {name: float(x) for name, x in extras.items() if self.agent.is_reward(name)}

    def lower(
        self, policy: PyTree, layout: Layout, count: int, explore: bool, has_goal: bool = False
    ) -> jax.stages.Lowered:
        """The program for `count` environments, to be inspected and not run."""
        assert self._devices
        carry = jax.eval_shape(functools.partial(self.agent.initial_carry, count))
        inputs = carry, blank_observation(layout, has_goal, count), np.zeros((count, 2), np.uint32)
        shapes = shapes_on(self._devices.on_this_host, (policy, inputs))
        return self.programs[explore].lower(*shapes)

    def _act(self, explore: bool, policy: PyTree, inputs: PyTree) -> PyTree:
        action, carry, extras = decide(self.agent, policy, inputs, explore)
        return Packed.of({_ACTION: action, **dict(sorted(extras.items()))}), carry


class RandomActor:
    """Stands in for an `Actor`, with uniformly random actions."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    def initial_carry(self, count: int) -> PyTree:
        return ()

    def rewards(self, extras: Mapping[str, np.ndarray]) -> dict[str, float]:
        return {}

    def act(
        self,
        policy: PyTree,
        carry: PyTree,
        observations: Sequence[Observation],
        seeds: Sequence[int],
        decisions: Sequence[int],
        *,
        explore: bool,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> tuple[np.ndarray, PyTree, dict[str, np.ndarray]]:
        purpose = streams.Purpose.RANDOM_ACTION
        rngs = [streams.generator(s, purpose, t) for s, t in zip(seeds, decisions, strict=True)]
        masks = map(self._spec.mask_in, observations)
        return np.array(list(map(self._spec.action.sample, rngs, masks))), carry, {}


def require_finite(actions: np.ndarray | Sequence[np.ndarray]) -> None:
    """Keeps a broken action away from the environment and the replay."""
    if not np.isfinite(actions).all():
        raise RunError("the agent chose a non-finite action; the last checkpoint is intact")


# An agent in N copies of a JAX environment, as functions that a compiled loop can call.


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
    outcome: Stepped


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
        observation = where_envs(is_finite, observation, jax.tree.map(jnp.zeros_like, observation))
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


def where_envs(chosen: Array, these: PyTree, others: PyTree) -> PyTree:
    """`these` in the environments that are `chosen`, [N], and `others` in the rest."""
    return jax.tree.map(functools.partial(jax.vmap(jnp.where), chosen), these, others)
