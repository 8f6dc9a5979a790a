"""Averages that ignore padding."""

import chex
import jax
import jax.numpy as jnp


def masked_mean(values: jax.Array, mask: jax.Array) -> jax.Array:
    """The mean of `values` where `mask`, of the same shape, is set; zero if it never is."""
    chex.assert_equal_shape([values, mask])
    return jnp.sum(jnp.where(mask, values, 0)) / jnp.maximum(jnp.sum(mask), 1)
