"""The arithmetic of linear layers and normalisations, in the forms that suit the device.

On a CPU, XLA vectorises a kernel only if all its arrays have one layout, and it sums far more
slowly than it multiplies by a vector. So there, reshapes are kept out of arithmetic, and sums are
matrix products.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxwm.aliases import PyTree
from jaxwm.backend.control_flow import AXIS, device_count
from jaxwm.backend.platforms import is_for_cpu

Layer = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

# A CPU's product with no more columns than this is up to twice as fast if it is transposed.
_NARROW = 32
# One that reads rows this long across is up to twice as fast on a transposed copy.
_WIDE = 1024


def unfused(tree: PyTree) -> PyTree:
    """`tree` unchanged. On a CPU, no kernel both computes and reads it."""
    return jax.tree.map(jax.lax.optimization_barrier, tree) if is_for_cpu() else tree


def reshaped(x: jax.Array, *shape: int) -> jax.Array:
    """`x.reshape`, kept out of the arithmetic on either side."""
    return unfused(unfused(x).reshape(shape))


def affine(x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
    """`x @ kernel + bias` in the type of `x`: [..., I], [I, O] and [O] to [..., O].

    Left to automatic differentiation, a weight's gradient would be rounded to bfloat16 on each
    device and summed in that type. On a CPU it would transpose the incoming gradient first.
    """
    if x.dtype == kernel.dtype and not is_for_cpu():
        return _affine_forward(x, kernel, bias)[0]
    return _affine(x, kernel, bias)


def affine_each(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """`affine` for each of M layers: [M, ..., I], [M, I, O] and [M, O] to [M, ..., O]."""
    if x.dtype == kernel.dtype:  # A CPU's own form would make slow batches of transposed products.
        return jax.vmap(lambda x, kernel, bias: x @ kernel + bias)(x, kernel, bias)
    # Under `vmap`, a custom derivative cannot take NumPy's arrays.
    return jax.vmap(affine)(*map(jnp.asarray, (x, kernel, bias)))


def _affine_forward(x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> tuple:
    x = unfused(x)
    y = unfused(x @ kernel.astype(x.dtype))
    return y if bias is None else y + bias.astype(x.dtype), (x, kernel, bias)


def _affine_backward(inputs: tuple, grad: jax.Array) -> tuple:
    x, kernel, bias = inputs
    grad = unfused(grad)
    x_grad = unfused(jnp.inner(grad, kernel.astype(x.dtype)))
    bias_grad = None if bias is None else _sum_rows(grad, bias)
    return x_grad, _kernel_gradient(x, grad, kernel), bias_grad


def _kernel_gradient(x: jax.Array, grad: jax.Array, kernel: jax.Array) -> jax.Array:
    product = functools.partial(jnp.tensordot, preferred_element_type=kernel.dtype)
    if not is_for_cpu():
        return product(x, grad, (tuple(range(x.ndim - 1)),) * 2)
    # With more axes, XLA would copy `x` to transpose it.
    x, grad = (reshaped(y, math.prod(x.shape[:-1]), y.shape[-1]) for y in (x, grad))
    inputs, outputs = kernel.shape
    if outputs < inputs and outputs <= _NARROW:
        return unfused(product(grad, x, (0, 0))).T
    if inputs >= _WIDE and len(x) <= inputs:
        return product(unfused(x.T), grad, (1, 0))
    return product(x, grad, (0, 0))


_affine = jax.custom_vjp(lambda *inputs: _affine_forward(*inputs)[0])
_affine.defvjp(_affine_forward, _affine_backward)


def _sum_rows(x: jax.Array, like: jax.Array) -> jax.Array:
    """`x`, summed over its leading axes to the shape and the type of `like`."""
    if not is_for_cpu():
        return x.sum(range(x.ndim - like.ndim), like.dtype)
    rows = x.astype(like.dtype).reshape(x.size // like.size, like.size)
    return unfused((jnp.ones(len(rows), like.dtype) @ rows).reshape(like.shape))


def mixed_on_frames(layer: Layer, x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """`layer(x, kernel, bias)` in the type of `x`, for a layer that treats each of [N, ...] alone.

    cuDNN gives a bfloat16 convolution only a bfloat16 gradient. So each device rounds the weights
    itself, which puts the sum over devices after its gradient's way back to float32.
    """

    def rounded(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
        return layer(x, kernel.astype(x.dtype), bias.astype(x.dtype))

    if x.dtype == kernel.dtype or not 1 < device_count() <= len(x):
        return rounded(x, kernel, bias)
    by_frame = PartitionSpec(AXIS)
    in_specs = (by_frame, PartitionSpec(), PartitionSpec())
    on_each_device = jax.shard_map(
        rounded, in_specs=in_specs, out_specs=by_frame, axis_names={AXIS}, check_vma=False
    )
    padding = [(0, -len(x) % device_count())] + [(0, 0)] * (x.ndim - 1)
    return on_each_device(jnp.pad(x, padding), kernel, bias)[: len(x)]


def normalised(x: jax.Array, scale: jax.Array, bias: jax.Array | None, epsilon: float) -> jax.Array:
    """LayerNorm over the last axis, or without a `bias` RMSNorm, in float32."""
    inputs = x.astype(jnp.float32), scale, bias, epsilon
    return _norm(*inputs) if is_for_cpu() else _norm_forward(*inputs)[0]


def _norm_forward(x: jax.Array, scale: jax.Array, bias: jax.Array | None, epsilon: float) -> tuple:
    x = unfused(x)
    if bias is not None:
        x = x - _mean(x)
    factor = jax.lax.rsqrt(_mean(x * x) + epsilon)
    y = x * factor * scale  # In another order, XLA cannot fuse it into one kernel of a GPU.
    return y if bias is None else y + bias, (x, factor, scale, bias)


def _norm_backward(_: float, saved: tuple, grad: jax.Array) -> tuple:
    x, factor, scale, bias = saved
    grad = unfused(grad)
    along = unfused(grad * x * factor)
    x_grad = grad * scale - x * (factor * _mean(along, scale))
    if bias is None:
        return factor * x_grad, _sum_rows(along, scale), None
    return factor * (x_grad - _mean(grad, scale)), _sum_rows(along, scale), _sum_rows(grad, bias)


_norm = jax.custom_vjp(lambda *inputs: _norm_forward(*inputs)[0], nondiff_argnums=(3,))
_norm.defvjp(_norm_forward, _norm_backward)


def _mean(x: jax.Array, weights: jax.Array | None = None) -> jax.Array:
    """The mean of `x * weights` along the last axis, which it keeps."""
    if weights is not None and weights.ndim > 1:
        x, weights = x * weights, None
    if not is_for_cpu():
        return (x if weights is None else x * weights).mean(-1, keepdims=True)
    size = x.shape[-1]
    weights = jnp.ones(size) if weights is None else weights
    return unfused(jnp.dot(unfused(x), weights[:, None], precision="highest")) / size
