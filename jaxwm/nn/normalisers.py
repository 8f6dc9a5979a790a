"""Running statistics that standardise inputs, and that take data out of its units."""

from collections.abc import Mapping
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxwm.envs.spec import as_goal
from jaxwm.nn.losses import masked_mean

# Keeps an entry that has hardly varied so far from being magnified without limit.
_MIN_STD = 0.01
_ROUNDING = 1e-5


class Normaliser(NamedTuple):
    """Each element's mean and variance over all rows seen, merged as by Chan et al. 1979."""

    rows: jax.Array
    mean: jax.Array
    variance: jax.Array

    @classmethod
    def create(cls, shape: tuple[int, ...]) -> "Normaliser":
        """The identity, for rows of `shape`."""
        return cls(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))

    def update(self, values: jax.Array, valid: jax.Array) -> "Normaliser":
        """Takes in the rows of `values`, [..., *shape], that `valid`, [...], marks."""
        chex.assert_shape(values, (*valid.shape, *self.mean.shape))
        added = jnp.sum(valid, dtype=jnp.float32)
        weights = valid / jnp.maximum(added, 1)

        def average(x: jax.Array) -> jax.Array:
            return jnp.tensordot(weights, x, valid.ndim, precision="highest")

        mean = average(values)
        share = added / jnp.maximum(self.rows + added, 1)
        shift = mean - self.mean
        within = (1 - share) * self.variance + share * average((values - mean) ** 2)
        between = share * (1 - share) * shift**2
        return Normaliser(self.rows + added, self.mean + share * shift, within + between)

    def split(self, size: int) -> tuple["Normaliser", "Normaliser"]:
        """The statistics of the first `size` entries of a vector, and those of the others."""
        first = self._replace(mean=self.mean[:size], variance=self.variance[:size])
        return first, self._replace(mean=self.mean[size:], variance=self.variance[size:])

    def normalise(self, values: jax.Array, min_std: float = _MIN_STD) -> jax.Array:
        """Brings [..., *shape] to zero mean and unit variance."""
        return (values - self.mean) / self.scale(min_std)

    def normalise_varying(self, values: jax.Array) -> jax.Array:
        """`normalise` with no floor. An entry that has varied only by rounding is just centred."""
        std = jnp.sqrt(self.variance)
        is_constant = std < _ROUNDING * (1 + jnp.abs(self.mean))
        return (values - self.mean) / jnp.where(is_constant, 1, std)

    def restore(self, values: jax.Array) -> jax.Array:
        """The inverse of `normalise`."""
        return values * self.scale() + self.mean

    def scale(self, min_std: float = _MIN_STD) -> jax.Array:
        """The standard deviation by which `normalise` divides, at least `min_std`."""
        # An image's pixels share one scale, so that the still background stays quiet.
        variance = self.variance.mean() if self.variance.ndim == 3 else self.variance
        return jnp.maximum(jnp.sqrt(variance), min_std)


# Running statistics that take observations and rewards out of their units, and back.
#
# Nothing here has a constant in the environment's units. Multiplying the data by a power of two
# therefore leaves every scaled value exactly as it was.

# No value that has been learned from is further out than this, however rare it is.
_FURTHEST = 10.0
# A value that has not been learned from yet is cut off here.
_LIMIT = 100.0
# Rewards beyond this many times their root mean square count as rare.
_USUAL_REWARDS = 3.0


class VectorScale(NamedTuple):
    """The centre and the spread of each entry of a vector. All arrays are [D]."""

    origin: jax.Array  # An early value. Moments about zero would lose a small spread to rounding.
    moments: Normaliser  # Of the values less the origin.
    reach: jax.Array  # The largest distance from the mean so far.

    @classmethod
    def create(cls, size: int) -> "VectorScale":
        """The scale before any data, under which every entry is constant."""
        zeros = jnp.zeros(size)
        return cls(zeros, Normaliser(jnp.zeros(()), zeros, zeros), zeros)

    def update(self, values: jax.Array, valid: jax.Array) -> "VectorScale":
        """Takes in the rows of `values`, [..., D], that `valid`, [...], marks."""
        chex.assert_shape(values, (*valid.shape, *self.origin.shape))
        values, valid = values.reshape(valid.size, -1), valid.ravel()
        highest = values.max(0, where=valid[:, None], initial=-jnp.inf)
        origin = jnp.where((self.moments.rows == 0) & valid.any(), highest, self.origin)
        values = jnp.where(valid[:, None], values - origin, 0)
        moments = self.moments.update(values, valid)
        reach = jnp.abs(valid[:, None] * (values - moments.mean)).max(0)
        return VectorScale(origin, moments, jnp.maximum(self.reach, reach))

    @property
    def unit(self) -> jax.Array:
        """What a scaled 1 stands for: the standard deviation, or more for a rare outlier."""
        return jnp.maximum(jnp.sqrt(self.moments.variance), self.reach / _FURTHEST)

    def apply(self, values: jax.Array) -> jax.Array:
        """Standardises [..., D]. An entry that has never varied becomes 0."""
        return _divided(values - self.origin - self.moments.mean, self.unit).clip(-_LIMIT, _LIMIT)

    def restore(self, scaled: jax.Array) -> jax.Array:
        """The inverse of `apply`."""
        return self.origin + (self.moments.mean + scaled * self.unit)


class RewardScale(NamedTuple):
    """The size of rewards, as scalars. They are never shifted, which would reward an ending."""

    steps: jax.Array
    mean_square: jax.Array
    largest: jax.Array
    unit: jax.Array  # What a scaled 1 stands for. It is 0 while every reward has been.

    @classmethod
    def create(cls) -> "RewardScale":
        """The scale before any data."""
        return cls._make(jnp.zeros(()) for _ in cls._fields)

    def update(
        self, rewards: jax.Array, valid: jax.Array, usual: float, limit: float
    ) -> "RewardScale":
        """Takes in the `rewards` that `valid` marks, both [...].

        The largest reward is scaled to `usual`, or to more if it is rare, so that one crash does
        not drown out all other steps. No reward is scaled to more than `limit`.
        """
        chex.assert_equal_shape([rewards, valid])
        rewards = jnp.where(valid, rewards, 0)
        steps = self.steps + valid.sum()
        share = valid.sum() / jnp.maximum(steps, 1)
        mean_square = self.mean_square + share * (masked_mean(rewards**2, valid) - self.mean_square)
        largest = jnp.maximum(self.largest, jnp.abs(rewards).max())
        size = jnp.clip(_USUAL_REWARDS * jnp.sqrt(mean_square), largest / _FURTHEST, largest)
        return RewardScale(steps, mean_square, largest, jnp.maximum(size / usual, largest / limit))


class Scales(NamedTuple):
    """How an agent's observations and rewards are scaled. What has no scale stays as it is."""

    vectors: Mapping[str, VectorScale] = {}
    reward: RewardScale | None = None

    @property
    def reward_unit(self) -> jax.Array | float:
        """Multiplies a scaled reward or value back into the environment's units."""
        return self.reward.unit if self.reward else 1.0

    def apply_to_reward(self, reward: jax.Array) -> jax.Array:
        """A reward in the environment's units, as the agent sees it."""
        return _divided(reward, self.reward.unit) if self.reward else reward

    def apply(self, observation: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """An observation, each [..., *shape], as the agent sees it."""
        scales = {**self.vectors, **as_goal(self.vectors)}
        return {k: scales[k].apply(x) if k in scales else x for k, x in observation.items()}

    def restore(self, observation: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """The inverse of `apply`."""
        scales = self.vectors
        return {k: scales[k].restore(x) if k in scales else x for k, x in observation.items()}


def _divided(values: jax.Array, unit: jax.Array) -> jax.Array:
    """`values / unit`, or 0 where the unit is 0."""
    return values / jnp.where(unit > 0, unit, jnp.inf)
