"""Runs a per-frame network over a batch of sequences, a few time steps at a time.

On a CPU a slice's activations stay in the cache, and the batch's never exist all at once. Slicing
along time leaves the batch axis whole, so it can still be sharded.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxwm.aliases import Params, PyTree
from jaxwm.integers import round_up

# From parameters and trees of [B, T, ...] to an array.
Network = Callable[..., jax.Array]


def count_slices(batch: int, time: int, frames_per_slice: int) -> int:
    """The fewest equal slices of `time` that hold at most `frames_per_slice`, or one step, each."""
    steps = max(1, frames_per_slice // batch)
    return next(n for n in range(1, time + 1) if time % n == 0 and time // n <= steps)


def map_slices(function: Network, slices: int, params: Params, xs: PyTree) -> jax.Array:
    """`function(params, xs)` from a tree of [B, T, ...] to [B, T, ...].

    The backward pass computes each slice's activations again, which costs less than storing them.
    """
    if slices == 1:
        return function(params, xs)
    one_slice = jax.checkpoint(functools.partial(function, params), prevent_cse=False)
    ys = jax.lax.map(one_slice, _split(xs, slices))
    return ys.swapaxes(0, 1).reshape(ys.shape[1], -1, *ys.shape[3:])


def map_rows(function: Callable[[PyTree], jax.Array], xs: PyTree, size: int = 8192) -> jax.Array:
    """`function(xs)` from a tree of [B, ...] to [B], on `size` rows at a time."""
    count = len(jax.tree.leaves(xs)[0])
    if count <= size:
        return function(xs)
    pieces = jnp.arange(round_up(count, size)).reshape(-1, size) % count
    values = jax.lax.map(lambda rows: function(jax.tree.map(lambda x: x[rows], xs)), pieces)
    return values.reshape(-1)[:count]


def sum_slices(
    function: Network, slices: int, params: Params, xs: PyTree, targets: PyTree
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
def _sum(function: Network, params: Params, xs: PyTree, targets: PyTree) -> jax.Array:
    return jax.lax.map(lambda pair: function(params, *pair), (xs, targets)).sum()


def _sum_forward(function: Network, params: Params, xs: PyTree, targets: PyTree) -> tuple:
    def step(total: Params, pair: PyTree) -> tuple[Params, PyTree]:
        value, (param_grads, x_grad) = jax.value_and_grad(function, (0, 1))(params, *pair)
        return jax.tree.map(jnp.add, total, param_grads), (value, x_grad)

    zeros = jax.tree.map(jnp.zeros_like, params)
    param_grads, (values, x_grads) = jax.lax.scan(step, zeros, (xs, targets))
    return values.sum(), (param_grads, x_grads)


def _sum_backward(_: Network, grads: PyTree, scale: jax.Array) -> tuple[Params, PyTree, None]:
    param_grads, x_grads = jax.tree.map(lambda grad: (scale * grad).astype(grad.dtype), grads)
    return param_grads, x_grads, None


_sum.defvjp(_sum_forward, _sum_backward)


def _split(tree: PyTree, slices: int) -> PyTree:
    """Splits [B, T, ...] into [slices, B, T / slices, ...]."""

    def split(x: jax.Array) -> jax.Array:
        return x.reshape(len(x), slices, x.shape[1] // slices, *x.shape[2:]).swapaxes(0, 1)

    return jax.tree.map(split, tree)
