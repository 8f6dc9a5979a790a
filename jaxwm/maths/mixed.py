"""Layers that compute in bfloat16, and whose float32 weights get float32 gradients.

Left to automatic differentiation, a weight's gradient would be rounded to bfloat16 on each device
and summed over the devices in that type.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxwm.maths.spreading import AXIS, device_count

Layer = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def affine(x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
    """`x @ kernel + bias` in the type of `x`: [..., I], [I, O] and [O] to [..., O]."""
    if x.dtype == kernel.dtype:
        return _affine(x, kernel, bias)
    return _mixed_affine(x, kernel, bias)


def _affine(x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
    y = x @ kernel.astype(x.dtype)
    return y if bias is None else y + bias.astype(x.dtype)


def _backward(inputs: tuple, grad: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    x, kernel, bias = inputs
    rows = tuple(range(x.ndim - 1))
    kernel_grad = jnp.tensordot(x, grad, (rows, rows), preferred_element_type=kernel.dtype)
    bias_grad = None if bias is None else grad.sum(rows, bias.dtype)
    return jnp.inner(grad, kernel.astype(x.dtype)), kernel_grad, bias_grad


_mixed_affine = jax.custom_vjp(_affine)
_mixed_affine.defvjp(lambda *inputs: (_affine(*inputs), inputs), _backward)


def on_frames(layer: Layer, x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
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
