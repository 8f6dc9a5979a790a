"""Runs a per-frame network over a batch of sequences, a few time steps at a time.

On a CPU a slice's activations stay in the cache, and the batch's never exist all at once. Slicing
along time leaves the batch axis whole, so it can still be sharded.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def count_slices(batch: int, time: int, frames_per_slice: int) -> int:
    """The fewest equal slices of `time` that hold at most `frames_per_slice`, or one step, each."""
    steps = max(1, frames_per_slice // batch)
    return next(n for n in range(1, time + 1) if time % n == 0 and time // n <= steps)


def map_slices(function: Callable[..., jax.Array], slices: int, params: Any, xs: Any) -> jax.Array:
    """`function(params, xs)` from a tree of [B, T, ...] to [B, T, ...].

    The backward pass computes each slice's activations again, which costs less than storing them.
    """
    if slices == 1:
        return function(params, xs)
    one_slice = jax.checkpoint(functools.partial(function, params), prevent_cse=False)
    return _join(jax.lax.map(one_slice, _split(xs, slices)))


def map_rows(function: Callable[[Any], jax.Array], xs: Any, size: int = 8192) -> jax.Array:
    """`function(xs)` from a tree of [B, ...] to [B], on `size` rows at a time."""
    count = len(jax.tree.leaves(xs)[0])
    if count <= size:
        return function(xs)
    pieces = jnp.arange(count + -count % size).reshape(-1, size) % count
    values = jax.lax.map(lambda rows: function(jax.tree.map(lambda x: x[rows], xs)), pieces)
    return values.reshape(-1)[:count]


def sum_slices(
    function: Callable[..., jax.Array], slices: int, params: Any, xs: jax.Array, targets: Any
) -> jax.Array:
    """The scalar `function(params, xs, targets)`, which must be a sum over [B, T].

    Each slice's gradient is taken straight after its value, so nothing is stored or repeated.
    `targets` are constants: they get no gradient.
    """
    targets = jax.lax.stop_gradient(targets)
    if slices == 1:
        return function(params, xs, targets)
    return _sum(function, params, _split(xs, slices), _split(targets, slices))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum(function: Callable[..., jax.Array], params: Any, xs: jax.Array, targets: Any) -> jax.Array:
    return jax.lax.map(lambda pair: function(params, *pair), (xs, targets)).sum()


def _sum_forward(
    function: Callable[..., jax.Array], params: Any, xs: jax.Array, targets: Any
) -> tuple[jax.Array, Any]:
    def step(total: Any, pair: Any) -> tuple[Any, Any]:
        value, (by_params, by_x) = jax.value_and_grad(function, (0, 1))(params, *pair)
        return jax.tree.map(jnp.add, total, by_params), (value, by_x)

    zeros = jax.tree.map(jnp.zeros_like, params)
    by_params, (values, by_xs) = jax.lax.scan(step, zeros, (xs, targets))
    return values.sum(), (by_params, by_xs)


def _sum_backward(_: Any, gradients: Any, scale: jax.Array) -> tuple[Any, ...]:
    return *jax.tree.map(
        lambda gradient: (scale * gradient).astype(gradient.dtype), gradients
    ), None


_sum.defvjp(_sum_forward, _sum_backward)


def _split(tree: Any, slices: int) -> Any:
    """[B, T, ...] to [slices, B, T / slices, ...]."""
    return jax.tree.map(lambda x: x.reshape(len(x), slices, -1, *x.shape[2:]).swapaxes(0, 1), tree)


def _join(x: jax.Array) -> jax.Array:
    return x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])
