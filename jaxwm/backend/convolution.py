"""Convolutions of [N, H, W, C] and their stride-2 transposes, in two equivalent forms.

Left to automatic differentiation, some gradients become convolutions with a dilated or reversed
window, or with another layout. Those are up to a hundred times slower, on a CPU as on a GPU.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Literal

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap

from jaxwm.aliases import Params, PyTree
from jaxwm.backend import control_flow, layers
from jaxwm.backend.platforms import is_for_cpu
from jaxwm.integers import ceil_div

Form = Literal["auto", "native", "matmul"]
Size = tuple[int, ...]

_LAYOUT = ("NHWC", "HWIO", "NHWC")


def convolve(
    form: Form, x: jax.Array, kernel: jax.Array, bias: jax.Array, stride: int = 2, padding: int = 0
) -> jax.Array:
    """Makes each side (side + 2 padding - k) // stride + 1. `kernel` is [kh, kw, in, out]."""
    chex.assert_shape(x, (None, None, None, kernel.shape[2]))
    pixels = math.prod(_output_size(x, kernel, stride, padding))
    if is_native(form) or pixels <= _FEW_PIXELS:
        return cudnn_convolve(_padded(x, padding), kernel, bias, stride)
    if stride > 1 and max(kernel.shape[:2]) <= 3:  # Its patches hardly overlap.
        patches = _patches(_padded(x, padding), kernel.shape[:2], stride)
        return layers.affine(patches, kernel.reshape(-1, len(bias)), bias)
    y = _cpu_convolve(x, kernel.astype(x.dtype), stride, padding)
    return control_flow.costly(y) + bias.astype(x.dtype)


def transpose(form: Form, x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """Grows each side to 2 (side - 1) + k. `kernel` is [kh, kw, out, in]."""
    chex.assert_shape(x, (None, None, None, kernel.shape[3]))
    if is_native(form) or math.prod(x.shape[1:3]) <= _FEW_PIXELS:
        return cudnn_transpose(x, kernel, bias)
    return control_flow.costly(_cpu_transpose(x, kernel.astype(x.dtype))) + bias.astype(x.dtype)


def is_native(form: Form) -> bool:
    """Whether it stands for an accelerator's form here."""
    return form == "native" or (form == "auto" and not is_for_cpu())


def _output_size(x: jax.Array, kernel: jax.Array, stride: int, padding: int) -> Size:
    return tuple((x.shape[1 + i] + 2 * padding - kernel.shape[i]) // stride + 1 for i in (0, 1))


# The native form, in which cuDNN has a kernel for each gradient. XLA would miss it for every
# transposed convolution, and for a layer whose smaller map has no more pixels than its kernel.


def cudnn_convolve(x: jax.Array, kernel: jax.Array, bias: jax.Array, stride: int) -> jax.Array:
    """[N, H, W, C] to [N, h, w, D] in the type of `x`. `kernel` is [kh, kw, C, D]."""
    kh, kw, _, outputs = kernel.shape
    tops = range(0, x.shape[1] - kh + 1, stride)
    lefts = range(0, x.shape[2] - kw + 1, stride)
    if len(tops) * len(lefts) > kh * kw:
        return layers.mixed_on_frames(lambda x, w, b: _strided(x, w, stride) + b, x, kernel, bias)
    # So few patches are cheap to copy, which leaves one matrix product.
    patches = [x[:, i : i + kh, j : j + kw] for i, j in itertools.product(tops, lefts)]
    rows = jnp.stack(patches, 1).reshape(len(x), len(tops), len(lefts), -1)
    return layers.affine(rows, kernel.reshape(-1, outputs), bias)


def cudnn_transpose(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """The stride-2 transpose: [N, h, w, D] to [N, H, W, C]. `kernel` is [kh, kw, C, D]."""
    kh, kw, channels, inputs = kernel.shape
    count, height, width, _ = x.shape
    if height * width >= kh * kw:
        return layers.mixed_on_frames(lambda x, w, b: _transposed(x, w) + b, x, kernel, bias)
    # One matrix product gives each input pixel's patch, and the patches overlap in the result.
    # Without the barrier, XLA's CPU back end has no kernel for this matrix's gradient in bfloat16.
    matrix = jax.lax.optimization_barrier(kernel.reshape(-1, inputs).T)
    patches = layers.affine(x, matrix, None).reshape(count, height, width, kh, kw, channels)
    y = bias
    for i, j in itertools.product(range(height), range(width)):
        margins = (0, 0), (2 * i, 2 * (height - 1 - i)), (2 * j, 2 * (width - 1 - j)), (0, 0)
        y += jnp.pad(patches[:, i, j], margins)
    return y.astype(x.dtype)


def _strided(x: jax.Array, kernel: jax.Array, stride: int = 2) -> jax.Array:
    strides = (stride, stride)
    return jax.lax.conv_general_dilated(x, kernel, strides, "VALID", dimension_numbers=_LAYOUT)


@jax.custom_vjp
def _transposed(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return jax.lax.conv_transpose(x, kernel, (2, 2), "VALID", transpose_kernel=True)


def _transposed_backward(inputs: tuple[jax.Array, ...], grad: jax.Array) -> tuple[jax.Array, ...]:
    """Both gradients are those of the strided convolution, with its input and output exchanged."""
    x, kernel = inputs
    x_grad = _strided(grad, kernel)
    if x.shape[1:3] == kernel.shape[:2]:
        # A column of zeros makes the map larger than the kernel, as in PlaNet's 5x5 layer.
        x = jnp.pad(x, ((0, 0), (0, 0), (0, 1), (0, 0)))
        grad = jnp.pad(grad, ((0, 0), (0, 0), (0, 2), (0, 0)))
    return x_grad, *jax.linear_transpose(lambda kernel: _strided(grad, kernel), kernel)(x)


_transposed.defvjp(lambda *inputs: (_transposed(*inputs), inputs), _transposed_backward)


# A CPU's form. XLA runs one kind of convolution as a matrix product over patches: that with
# channels last and an [H, W, in, out] kernel. The layer and both its gradients are of that kind.

# A map this small is one plain matrix product, as in the native form.
_FEW_PIXELS = 4
# Patches are copied in runs of one pixel's channels. Fewer than these are joined into blocks first.
_FEW_CHANNELS = 16


def _plain(
    x: jax.Array,
    kernel: jax.Array,
    stride: int = 1,
    padding: Sequence[tuple[int, int]] = ((0, 0), (0, 0)),
) -> jax.Array:
    @sequential_vmap  # A batch of kernels would make a grouped convolution.
    def call(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, _LAYOUT)

    return call(x, kernel)


def _shrunk(x: jax.Array, kernel: jax.Array, stride: int, padding: int = 0) -> jax.Array:
    """The convolution itself."""
    if x.shape[3] >= _FEW_CHANNELS:
        return _plain(x, kernel, stride, [(padding, padding)] * 2)
    rows, columns = _output_size(x, kernel, stride, padding)
    blocks = _blocks(layers.unfused(_padded(x, padding)), stride)
    return _plain(blocks, _kernel_blocks(kernel, stride))[:, :rows, :columns]


def _grown(y: jax.Array, kernel: jax.Array, stride: int, size: Size, padding: int = 0) -> jax.Array:
    """The transpose of `_shrunk` by its images, which have this `size`."""
    blocked = _kernel_blocks(kernel, stride)[::-1, ::-1].swapaxes(2, 3)
    # Blocks that hold only padding are not computed.
    spared, start = divmod(padding, stride)
    margins = [
        (taps - 1 - spared, ceil_div(start + side, stride) + spared - length)
        for taps, side, length in zip(blocked.shape, size, y.shape[1:], strict=False)
    ]
    x = _plain(y, blocked, 1, margins)
    count, rows, columns, _ = x.shape
    x = x.reshape(count, rows, columns, stride, -1).swapaxes(2, 3)
    x = x.reshape(count, rows * stride, columns * stride, -1)
    return x[:, start : start + size[0], start : start + size[1]]


def _kernel_gradient(x: jax.Array, y: jax.Array, stride: int, size: Size) -> jax.Array:
    """The transpose of `_shrunk` by its kernel, which has this `size`."""
    read = [stride * (y.shape[1 + axis] - 1) + size[axis] for axis in (0, 1)]
    # Each channel becomes an image, each frame a channel, and `y` the kernel. Moving whole pixels
    # first leaves the transpose of a matrix, which is three times as fast as any other.
    x = _blocks(_resized(x, read), stride).transpose(1, 2, 0, 3)
    images = layers.reshaped(x, -1, x.shape[3]).T
    images = layers.reshaped(images, -1, *x.shape[:3])
    grad = _plain(images, layers.unfused(y).transpose(1, 2, 0, 3))
    _, rows, columns, outputs = grad.shape
    grad = grad.reshape(stride, stride, -1, rows, columns, outputs).transpose(3, 0, 4, 1, 2, 5)
    return grad.reshape(rows * stride, columns * stride, -1, outputs)[: size[0], : size[1]]


def _resized(x: jax.Array, size: Sequence[int]) -> jax.Array:
    """Cuts off or adds zeros, below and to the right."""
    changes = [(0, new - old, 0) for new, old in zip(size, x.shape[1:3], strict=True)]
    return jax.lax.pad(x, x.dtype.type(0), [(0, 0, 0), *changes, (0, 0, 0)])


def _blocks(x: jax.Array, side: int) -> jax.Array:
    """[N, H, W, C] to [N, H / side, W / side, side * side * C], padded with zeros to divide.

    A stride over pixels is a step over such blocks.
    """
    rows, columns = (ceil_div(length, side) for length in x.shape[1:3])
    x = _resized(x, (rows * side, columns * side)).reshape(len(x), rows, side, columns, -1)
    return x.swapaxes(2, 3).reshape(len(x), rows, columns, -1)


def _kernel_blocks(kernel: jax.Array, side: int) -> jax.Array:
    """The kernel that reads `_blocks` as this one reads pixels."""
    blocked = _blocks(kernel.reshape(1, *kernel.shape[:2], -1), side)
    return blocked.reshape(*blocked.shape[1:3], -1, kernel.shape[3])


def _convolve_backward(
    stride: int, padding: int, inputs: tuple, grad: jax.Array
) -> tuple[jax.Array, ...]:
    x, kernel = inputs
    x_grad = _grown(grad, kernel, stride, x.shape[1:3], padding)
    return x_grad, _kernel_gradient(_padded(x, padding), grad, stride, kernel.shape[:2])


_cpu_convolve = jax.custom_vjp(_shrunk, nondiff_argnums=(2, 3))
_cpu_convolve.defvjp(lambda x, w, *geometry: (_shrunk(x, w, *geometry), (x, w)), _convolve_backward)


@jax.custom_vjp
def _cpu_transpose(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return _grown(x, kernel, 2, tuple(2 * (x.shape[1 + i] - 1) + kernel.shape[i] for i in (0, 1)))


def _transpose_backward(inputs: tuple, grad: jax.Array) -> tuple[jax.Array, ...]:
    x, kernel = inputs
    return _shrunk(grad, kernel, 2), _kernel_gradient(grad, x, 2, kernel.shape[:2])


_cpu_transpose.defvjp(lambda *inputs: (_cpu_transpose(*inputs), inputs), _transpose_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _patches(x: jax.Array, kernel: Size, stride: int) -> jax.Array:
    """[N, H, W, C] to every patch, [N, h, w, kh * kw * C]."""
    count, height, width, channels = x.shape
    kh, kw = kernel
    top, left, row = np.ogrid[: height - kh + 1 : stride, : width - kw + 1 : stride, :kh]
    starts = (((top + row) * width + left) * channels).astype(np.int32).reshape(-1, 1)
    axes, sizes = jax.lax.GatherDimensionNumbers((0, 2), (), (1,)), (count, kw * channels)
    flat = layers.reshaped(x, count, -1)
    runs = jax.lax.gather(flat, starts, axes, sizes, mode="promise_in_bounds")
    return layers.reshaped(runs, count, top.size, left.size, -1)


def _patches_backward(kernel: Size, stride: int, x: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    """Adds up shifted copies, where automatic differentiation would scatter."""
    taps = layers.reshaped(grad, *grad.shape[:3], *kernel, -1)
    total, zero = jnp.zeros((len(grad), *x.shape[1:]), grad.dtype), grad.dtype.type(0)
    for a, b in np.ndindex(kernel):
        edges = zip((a, b), x.shape[1:], grad.shape[1:], strict=False)
        spread = [(at, side - at - stride * (n - 1) - 1, stride - 1) for at, side, n in edges]
        total += jax.lax.pad(taps[:, :, :, a, b], zero, [(0, 0, 0), *spread, (0, 0, 0)])
    return (layers.unfused(total),)


# The backward pass needs only the shape of a frame.
_patches.defvjp(lambda x, *geometry: (_patches(x, *geometry), x[:0]), _patches_backward)


# The pixels that each kind of network takes at once on a CPU: the fastest with a 32 MB cache.
# Slices set the order of sums, so a change here changes the rounding of every gradient.
PIXELS_PER_SLICE = {
    "planet": 100 * 64 * 64,
    "dreamer": 2**16,
    "tdmpc2": 2**15,
    "core": 2**17,
    "lewm": 2**17,
}


def count_slices(form: Form, network: str, batch: int, time: int, pixels: int) -> int:
    """In how many slices of `time` to convolve [batch, time] frames of `pixels` each."""
    if is_native(form) or not pixels:
        return 1
    return control_flow.count_slices(batch, time, PIXELS_PER_SLICE[network] // pixels)


def count_camera_slices(form: Form, network: str, frames: Sequence[jax.Array]) -> int:
    """`count_slices` for the largest of several cameras' `frames`, [B, T, H, W, C]."""
    shapes = (x.shape[:4] for x in frames)
    return max((count_slices(form, network, b, t, h * w) for b, t, h, w in shapes), default=1)


def map_frames(
    form: Form,
    network: str,
    function: control_flow.Network,
    params: Params,
    xs: PyTree,
    pixels: int,
) -> jax.Array:
    """`function(params, xs)` from a tree of [N, ...], with `pixels` in each row, to [N, F]."""
    if is_native(form) or not pixels:
        return function(params, xs)
    count = len(jax.tree.leaves(xs)[0])
    slices = count_slices(form, network, 1, count, pixels)

    def one_slice(params: Params, xs: PyTree) -> jax.Array:
        return function(params, jax.tree.map(lambda x: x[:, 0], xs))[:, None]

    sliced = jax.tree.map(lambda x: x.reshape(count // slices, slices, *x.shape[1:]), xs)
    return control_flow.map_slices(one_slice, slices, params, sliced).reshape(count, -1)


def _padded(x: jax.Array, pixels: int) -> jax.Array:
    return jnp.pad(x, ((0, 0), (pixels, pixels), (pixels, pixels), (0, 0)))


def pad_to_cover(x: jax.Array, kernel: int, stride: int) -> jax.Array:
    """Adds zeros below and to the right, so that a convolution reads the last pixels."""
    below, right = ((kernel - side) % stride for side in x.shape[1:3])
    if not (is_for_cpu() and (below or right)):
        return jnp.pad(x, ((0, 0), (0, below), (0, right), (0, 0)))
    # A CPU vectorises along the last axis, and three channels are too few for that.
    count, height, _, channels = x.shape
    rows = layers.reshaped(x, count, height, -1)
    rows = jnp.pad(rows, ((0, 0), (0, below), (0, right * channels)))
    return layers.reshaped(rows, count, height + below, -1, channels)
