"""Diagonal Gaussians."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp


class Gaussian(NamedTuple):
    """Independent normal variables along the last axis."""

    mean: jax.Array
    std: jax.Array

    def sample(self, noise: jax.Array) -> jax.Array:
        """The reparameterised sample for standard normal `noise` of the same shape."""
        chex.assert_equal_shape([self.mean, noise])
        return self.mean + self.std * noise


def kl_divergence(q: Gaussian, p: Gaussian) -> jax.Array:
    """KL(q || p), summed over the last axis: [..., D] to [...]."""
    chex.assert_equal_shape([*q, *p])
    spread = (q.std**2 + (q.mean - p.mean) ** 2) / (2 * p.std**2)
    return jnp.sum(jnp.log(p.std / q.std) + spread - 0.5, axis=-1)
