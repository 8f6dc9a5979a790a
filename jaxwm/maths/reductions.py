"""Averages that ignore padding, a minimum with a safe gradient, and a test of finiteness."""

import chex
import jax
import jax.numpy as jnp

from jaxwm.aliases import PyTree


def masked_mean(values: jax.Array, mask: jax.Array) -> jax.Array:
    """The mean of `values` where `mask`, of the same shape, is set; zero if it never is.

    A mask of numbers weights the values.
    """
    chex.assert_equal_shape([values, mask])
    total = jnp.sum(mask)
    return jnp.sum(jnp.where(mask, mask * values, 0)) / jnp.where(total > 0, total, 1)


def standardised(values: jax.Array, mask: jax.Array) -> jax.Array:
    """`values`, with zero mean and unit variance where `mask` is set."""
    centred = values - masked_mean(values, mask)
    return centred / (jnp.sqrt(masked_mean(centred**2, mask)) + 1e-8)


def least(values: jax.Array) -> jax.Array:
    """`values.min(0)` of [C, B], for where its gradient is needed.

    That of `min` divides by how many values equal the result. XLA may compute them twice with
    different rounding, and then none does.
    """
    return jnp.where(jnp.arange(len(values))[:, None] == values.argmin(0), values, 0).sum(0)


def all_finite(tree: PyTree) -> jax.Array:
    """Whether no array of a tree holds an infinity or a NaN."""
    # Arrays of one shape, such as a weight and Adam's moments of it, share a reduction.
    by_shape: dict[tuple[int, ...], jax.Array] = {}
    for x in map(jnp.asarray, jax.tree.leaves(tree)):
        if jnp.issubdtype(x.dtype, jnp.inexact):
            by_shape[x.shape] = jnp.isfinite(x) & by_shape.get(x.shape, True)
    return jnp.array([is_finite.all() for is_finite in by_shape.values()], bool).all()
