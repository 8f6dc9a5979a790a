"""What an agent's world model offers to `jaxwm.load_model`."""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxwm.aliases import PyTree


class Outcome(NamedTuple):
    """What a model expects of one action in each of N states."""

    latent: PyTree
    reward: jax.Array  # [N].
    continues: jax.Array  # [N], the probability that the new state is not terminal.


class Predictor(abc.ABC):
    """Pure functions of N latent states, which are pytrees of [N, ...], in the agent's own units.

    With a `key` they sample, and without one they take the likeliest value.
    """

    #: Why it cannot `decode`, if it cannot.
    lacks_observations: str | None = None
    #: Why the rewards of `step` mean nothing, if they do not.
    lacks_rewards: str | None = None
    #: Whether `step` is trained to give the very `features` that `observe` then would.
    predicts_features = False

    @abc.abstractmethod
    def weights(self, state: PyTree) -> PyTree:
        """Selects, without computing, the part of the agent's state that the others need."""

    @abc.abstractmethod
    def observe(
        self,
        weights: PyTree,
        observation: dict[str, jax.Array],
        latent: PyTree,
        action: jax.Array | None,
        key: jax.Array | None,
    ) -> PyTree:
        """The latent at `observation`. At an episode's first, `latent` and `action` are None."""

    @abc.abstractmethod
    def step(
        self, weights: PyTree, latent: PyTree, action: jax.Array, key: jax.Array | None
    ) -> Outcome:
        """What follows `action`, [N, A], without an observation."""

    @abc.abstractmethod
    def features(self, latent: PyTree) -> jax.Array:
        """The latent as one vector, [N, F]."""

    def decode(self, weights: PyTree, latent: PyTree) -> dict[str, jax.Array]:
        """The observations, [N, ...], as the replay would hold them."""
        raise NotImplementedError(self.lacks_observations)


def normal_or_zeros(key: jax.Array | None, shape: tuple[int, ...]) -> jax.Array:
    """Standard normal noise, or without a key its mean."""
    return jnp.zeros(shape) if key is None else jax.random.normal(key, shape)


def count_of(observation: dict[str, jax.Array]) -> int:
    """N, for observations of [N, ...]."""
    return len(next(iter(observation.values())))
