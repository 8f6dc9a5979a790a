"""Short rollouts of the policy in the learned model, and the buffer that holds them."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Metrics
from jaxwm.agents.mbpo.dynamics import Dynamics
from jaxwm.agents.parts.preprocessing import Transitions
from jaxwm.agents.parts.train_state import TrainState
from jaxwm.maths.reductions import masked_mean
from jaxwm.maths.slicing import map_rows
from jaxwm.models import ensemble
from jaxwm.models.heads import Features
from jaxwm.settings import Count, NonNegative, Range, Several

# Larger values are taken for a model that has diverged. Their squares still fit in float32.
_LARGEST = 1e12

Batch = TypeVar("Batch")


@dataclasses.dataclass(frozen=True)
class ImaginationConfig:
    """The `agent.imagination` section."""

    # Real states from which one round imagines.
    starts: Annotated[int, Range(1, 10**8)] = 100_000
    # Steps imagined from each real state.
    horizon: Several = 5
    # Simulator steps, or offline updates, between rounds of imagination.
    period: Count = 250
    # The buffer of imagined steps has room for this many rounds.
    rounds_kept: Several = 1
    # Takes this times the ensemble's disagreement from imagined rewards.
    reward_penalty: NonNegative = 0.0
    # Weights an imagined step by 1 / (1 + this times the ensemble's disagreement) in the losses.
    weight_penalty: NonNegative = 0.0
    # Ends a rollout, without a terminal, before the first step with more disagreement than this.
    threshold: NonNegative | None = None

    @property
    def needs_disagreement(self) -> bool:
        """Whether any penalty is on."""
        return bool(self.reward_penalty or self.weight_penalty) or self.threshold is not None


class Imagined(NamedTuple):
    """The buffer: `used` steps, newest first, and then unused room."""

    steps: Transitions
    used: jax.Array

    @classmethod
    def empty(cls, config: ImaginationConfig, state_size: int, action_size: int) -> "Imagined":
        """A buffer with room for `rounds_kept` rounds."""
        size = config.starts * config.horizon * config.rounds_kept
        state = Features(jnp.zeros((size, state_size)))
        zeros = jnp.zeros(size)
        steps = Transitions(state, jnp.zeros((size, action_size)), zeros, state, zeros > 0, zeros)
        return cls(steps, jnp.zeros((), jnp.int32))

    def extended(self, steps: Transitions) -> "Imagined":
        """The buffer with those `steps` that have a weight, in place of the oldest."""
        joined = joined_steps(steps, self.steps)
        size = len(self.steps.weight)
        is_used = joined.weight > 0
        (kept,) = jnp.nonzero(is_used, size=size)
        count = jnp.minimum(is_used.sum(), size)
        steps = jax.tree.map(lambda x: x[kept], joined)
        return Imagined(steps._replace(weight=steps.weight * (jnp.arange(size) < count)), count)

    def sample(self, size: int, key: jax.Array) -> Transitions:
        """Draws steps uniformly, with replacement. From an empty buffer, they have no weight."""
        rows = jax.random.randint(key, (size,), 0, self.used)
        return jax.tree.map(lambda x: x[rows], self.steps)


def joined_steps(*batches: Batch) -> Batch:
    """One batch after another."""
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *batches)


def imagine(
    config: ImaginationConfig,
    dynamics: Dynamics,
    state: TrainState,
    policy: Callable[[jax.Array, jax.Array], jax.Array],
    terminates: Callable[[jax.Array], jax.Array],
    starts: jax.Array,
    key: jax.Array,
) -> tuple[Transitions, Metrics]:
    """`horizon` steps from each of `starts`, [N, S], as [horizon * N, ...].

    `policy(states, key)` samples actions, and `terminates(states)` is bool [N]. The step that
    terminates a rollout is kept, and those after it have no weight.
    """

    def disagreement(inputs: jax.Array) -> jax.Array:
        return ensemble.disagreement(dynamics.predict(state, inputs).mean)

    def step(carry: tuple[jax.Array, jax.Array], key: jax.Array) -> tuple[tuple, tuple]:
        obs, alive = carry
        action_key, model_key = jax.random.split(key)
        action = policy(obs, action_key)
        inputs = jnp.c_[obs, action]
        spread = jnp.zeros(len(obs))
        outcome = dynamics.sample(state, inputs, model_key)
        if config.needs_disagreement:
            spread = map_rows(disagreement, inputs)
        is_broken = alive & ~(jnp.abs(jnp.c_[outcome, spread]) < _LARGEST).all(-1)
        alive &= ~is_broken
        if config.threshold is not None:
            alive &= spread <= config.threshold
        outcome = jnp.where(alive[:, None], outcome, 0)
        spread = jnp.where(alive, spread, 0)

        next_obs = obs + outcome[:, :-1]
        reward = outcome[:, -1] - config.reward_penalty * spread
        ends = terminates(next_obs)
        weight = alive / (1 + config.weight_penalty * spread)
        steps = Transitions(Features(obs), action, reward, Features(next_obs), ends, weight)
        return (next_obs, alive & ~ends), (steps, spread, is_broken)

    start = starts, jnp.ones(len(starts), bool)
    _, results = jax.lax.scan(step, start, jax.random.split(key, config.horizon))
    steps, spread, is_broken = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results)
    is_used = steps.weight > 0
    metrics = {
        "imagination/length": is_used.sum() / len(starts),
        "imagination/reward": masked_mean(steps.reward, is_used),
        "imagination/diverged": is_broken.sum(),
    }
    if config.needs_disagreement:
        metrics["imagination/disagreement"] = masked_mean(spread, is_used)
    return steps, metrics
