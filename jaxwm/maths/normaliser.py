"""Running observation statistics."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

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
