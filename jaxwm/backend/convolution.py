"""Unpadded convolutions and their stride-2 transposes, in several forms with one set of parameters.

Accelerators want XLA's native convolution. On a CPU its gradient is over ten times slower than the
arithmetic needs, so there each layer is one matrix product and one gather. That form keeps images
as [C, H, W, N]: with the frames innermost, the gathers copy whole vectors even when C is 3. With
a stride of 1 the gathers would copy every pixel nine times, so such networks use `Sliding`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import ClassVar, Literal

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap

from jaxwm.aliases import Params, PyTree
from jaxwm.backend import arrays, control_flow
from jaxwm.backend.platforms import is_for_cpu
from jaxwm.integers import ceil_div

# Unpadded convolutions on [N, H, W, C], written so that cuDNN has a kernel for each gradient.
#
# Left to itself, XLA turns some gradients into forward convolutions with a dilated or reversed
# window, which can do many times the arithmetic that is needed. It does so for every transposed
# convolution, and for a layer whose smaller feature map has no more pixels than its kernel.

_LAYOUT = ("NHWC", "HWIO", "NHWC")


def cudnn_convolve(x: jax.Array, kernel: jax.Array, bias: jax.Array, stride: int) -> jax.Array:
    """[N, H, W, C] to [N, h, w, D] in the type of `x`. `kernel` is [kh, kw, C, D]."""
    kh, kw, channels, outputs = kernel.shape
    chex.assert_shape(x, (None, None, None, channels))
    tops = range(0, x.shape[1] - kh + 1, stride)
    lefts = range(0, x.shape[2] - kw + 1, stride)
    if len(tops) * len(lefts) > kh * kw:
        return arrays.mixed_on_frames(lambda x, w, b: _strided(x, w, stride) + b, x, kernel, bias)
    # So few patches are cheap to copy, which leaves one matrix product.
    patches = [x[:, i : i + kh, j : j + kw] for i, j in itertools.product(tops, lefts)]
    rows = jnp.stack(patches, 1).reshape(len(x), len(tops), len(lefts), -1)
    return arrays.mixed_affine(rows, kernel.reshape(-1, outputs), bias)


def cudnn_transpose(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """The stride-2 transpose: [N, h, w, D] to [N, H, W, C]. `kernel` is [kh, kw, C, D]."""
    kh, kw, channels, inputs = kernel.shape
    chex.assert_shape(x, (None, None, None, inputs))
    count, height, width, _ = x.shape
    if height * width >= kh * kw:
        return arrays.mixed_on_frames(lambda x, w, b: _transposed(x, w) + b, x, kernel, bias)
    # One matrix product gives each input pixel's patch, and the patches overlap in the result.
    # Without the barrier, XLA's CPU back end has no kernel for this matrix's gradient in bfloat16.
    matrix = jax.lax.optimization_barrier(kernel.reshape(-1, inputs).T)
    patches = arrays.mixed_affine(x, matrix, None).reshape(count, height, width, kh, kw, channels)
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


# A convolution whose gradients are convolutions of the one kind that XLA runs fast on a CPU.
#
# That kind has stride 1, channels last and an [H, W, in, out] kernel. Automatic differentiation
# makes other layouts, which run a hundred times slower.


def sliding_convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Convolves [N, H, W, C] to [N, h, w, D], unpadded. `kernel` is [kh, kw, C, D]."""
    kh, kw, _, outputs = kernel.shape
    rows = (x.shape[1] - kh) // stride + 1
    columns = (x.shape[2] - kw) // stride + 1
    # A stride over pixels is a step over blocks of them.
    blocked = _blocks(kernel.reshape(1, kh, kw, -1), stride)
    blocked = blocked.reshape(*blocked.shape[1:3], -1, outputs)
    return _slide(_blocks(x, stride), blocked)[:, :rows, :columns]


def _blocks(x: jax.Array, side: int) -> jax.Array:
    """[N, H, W, C] to [N, H / side, W / side, side * side * C], padded with zeros to divide."""
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % side), (0, -x.shape[2] % side), (0, 0)))
    count, height, width, _ = x.shape
    x = x.reshape(count, height // side, side, width // side, -1)
    return x.swapaxes(2, 3).reshape(count, height // side, width // side, -1)


def _plain(
    x: jax.Array, kernel: jax.Array, padding: str | list[tuple[int, int]] = "VALID"
) -> jax.Array:
    # The barriers keep transposes from being folded in, and a batch of kernels would be grouped.
    @sequential_vmap
    def call(*operands: jax.Array) -> jax.Array:
        x, kernel = jax.lax.optimization_barrier(operands)
        layout = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=layout)
        return jax.lax.optimization_barrier(y)

    return call(x, kernel)


@jax.custom_vjp
def _slide(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return _plain(x, kernel)


def _slide_backward(inputs: tuple[jax.Array, jax.Array], grad: jax.Array) -> tuple[jax.Array, ...]:
    x, kernel = inputs
    kh, kw, channels, outputs = kernel.shape
    x_grad = _plain(grad, kernel[::-1, ::-1].swapaxes(2, 3), [(kh - 1, kh - 1), (kw - 1, kw - 1)])
    # Each channel becomes one tall image of all frames, and the gradient slides over it.
    tall = x.reshape(-1, channels).T.reshape(channels, -1, x.shape[2], 1)
    spaced = jnp.pad(grad, ((0, 0), (0, kh - 1), (0, 0), (0, 0)))
    spaced = spaced.reshape(-1, grad.shape[2], 1, outputs)[: tall.shape[1] - kh + 1]
    return x_grad, _plain(tall, spaced).transpose(1, 2, 0, 3)


_slide.defvjp(lambda x, kernel: (_plain(x, kernel), (x, kernel)), _slide_backward)


Form = Literal["auto", "native", "matmul"]
Size = tuple[int, int]
Images = jax.Array  # In the layout of a form.


@dataclasses.dataclass(frozen=True)
class Native:
    """XLA's convolutions, on [N, H, W, C]. The weights are rounded to the type of the images."""

    channel_axis: ClassVar[int] = -1

    def enter(self, images: jax.Array) -> Images:
        """[N, H, W, C] to this form's layout."""
        return images

    def leave(self, images: Images) -> jax.Array:
        """This form's layout to [N, H, W, C]."""
        return images

    def convolve(self, x: Images, kernel: jax.Array, bias: jax.Array, stride: int = 2) -> Images:
        """Shrinks each side to (side - k) // stride + 1. `kernel` is [kh, kw, in, out]."""
        return cudnn_convolve(x, kernel, bias, stride)

    def transpose(self, x: Images, kernel: jax.Array, bias: jax.Array) -> Images:
        """Grows each side to 2 (side - 1) + k. `kernel` is [kh, kw, out, in]."""
        return cudnn_transpose(x, kernel, bias)


@dataclasses.dataclass(frozen=True)
class Matmul:
    """`Native`'s functions as matrix products and gathers, on [C, H, W, N]."""

    channel_axis: ClassVar[int] = 0

    def enter(self, images: jax.Array) -> Images:
        return images.transpose(3, 1, 2, 0)

    def leave(self, images: Images) -> jax.Array:
        return images.transpose(3, 1, 2, 0)

    def convolve(self, x: Images, kernel: jax.Array, bias: jax.Array, stride: int = 2) -> Images:
        chex.assert_axis_dimension(x, 0, kernel.shape[2])
        kernel = kernel.astype(x.dtype)
        patches = _unfold(x, kernel.shape[:2], x.shape[1:3], stride)
        matrix = kernel.reshape(-1, kernel.shape[3])
        y = _product(matrix.T, patches.reshape(len(matrix), -1)) + bias.astype(x.dtype)[:, None]
        return y.reshape(-1, *patches.shape[3:])

    def transpose(self, x: Images, kernel: jax.Array, bias: jax.Array) -> Images:
        chex.assert_axis_dimension(x, 0, kernel.shape[3])
        kernel = kernel.astype(x.dtype)
        patches = _product(kernel.reshape(-1, len(x)), x.reshape(len(x), -1))
        size = tuple(2 * (x.shape[1 + axis] - 1) + kernel.shape[axis] for axis in (0, 1))
        y = _fold(patches.reshape(*kernel.shape[:3], *x.shape[1:]), kernel.shape[:2], size, 2)
        return y + bias.astype(x.dtype)[:, None, None, None]


@dataclasses.dataclass(frozen=True)
class Sliding(Native):
    """`Native`, with a `convolve` whose gradient is fast on a CPU."""

    def convolve(self, x: Images, kernel: jax.Array, bias: jax.Array, stride: int = 2) -> Images:
        return sliding_convolve(x, kernel.astype(x.dtype), stride) + bias.astype(x.dtype)


def choose_form(form: Form, is_dense: bool = False) -> Native | Matmul:
    """The named form, or for "auto" the fastest here. A dense network's strides are mostly 1."""
    if form == "native" or (form == "auto" and not is_for_cpu()):
        return Native()
    # Older versions of XLA are slow at the forward pass too.
    is_sliding = form == "auto" and is_dense and jax.__version_info__ >= (0, 12)
    return Sliding() if is_sliding else Matmul()


# The pixels that each kind of network takes at once on a CPU: the fastest with a 32 MB cache.
# Slices set the order of sums, so a change here changes the rounding of every gradient.
PIXELS_PER_SLICE = {"planet": 50 * 64 * 64, "dreamer": 2**16, "tdmpc2": 2**15, "core": 2**19}


def count_slices(form: Form, network: str, batch: int, time: int, pixels: int) -> int:
    """In how many slices of `time` to convolve [batch, time] frames of `pixels` each."""
    if choose_form(form) == Native() or not pixels:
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
    if choose_form(form) == Native() or not pixels:
        return function(params, xs)
    count = len(jax.tree.leaves(xs)[0])
    slices = count_slices(form, network, 1, count, pixels)

    def one_slice(params: Params, xs: PyTree) -> jax.Array:
        return function(params, jax.tree.map(lambda x: x[:, 0], xs))[:, None]

    sliced = jax.tree.map(lambda x: x.reshape(count // slices, slices, *x.shape[1:]), xs)
    return control_flow.map_slices(one_slice, slices, params, sliced).reshape(count, -1)


def pad(x: Images, pixels: int) -> Images:
    """Surrounds images with zeros, in the layout of either form."""
    return jnp.pad(x, ((0, 0), (pixels, pixels), (pixels, pixels), (0, 0)))


def pad_to_cover(x: Images, kernel: int, stride: int) -> Images:
    """Adds zeros below and to the right, so that a convolution reads the last pixels."""
    below, right = ((kernel - side) % stride for side in x.shape[1:3])
    return jnp.pad(x, ((0, 0), (0, below), (0, right), (0, 0)))


# Unfolding and folding are each other's transpose. Saying so replaces the scatters that automatic
# differentiation would use, which are six times slower than the gathers.
@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _unfold(images: jax.Array, kernel: Size, size: Size, stride: int) -> jax.Array:
    """[C, H, W, N] to every patch, [kh, kw, C, h, w, N]."""
    height, width = size
    kh, kw = kernel
    rows = (height - kh) // stride + 1
    columns = (width - kw) // stride + 1
    a, b, c, i, j = np.ogrid[:kh, :kw, : len(images), :rows, :columns]
    return _take(images, (c * height + stride * i + a) * width + stride * j + b)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _fold(patches: jax.Array, kernel: Size, size: Size, stride: int) -> jax.Array:
    """Sums overlapping patches, [kh, kw, C, h, w, N], into [C, H, W, N]."""
    kh, kw, channels, rows, columns, frames = patches.shape
    c, y, x = np.ogrid[:channels, : size[0], : size[1]]
    images = jnp.zeros((channels, *size, frames), patches.dtype)
    # Pixel (y, x) lies in the patches that start less than a kernel above it and to its left.
    for up, left in itertools.product(range(ceil_div(kh, stride)), range(ceil_div(kw, stride))):
        i = y // stride - up
        j = x // stride - left
        a = y - stride * i
        b = x - stride * j
        exists = (i >= 0) & (i < rows) & (j >= 0) & (j < columns) & (a < kh) & (b < kw)
        index = (((a * kw + b) * channels + c) * rows + i) * columns + j
        images += _take(patches, index * exists) * exists[..., None].astype(patches.dtype)
    return jax.lax.optimization_barrier(images)  # Or XLA repeats these sums in each reader.


_unfold.defvjp(
    lambda images, *geometry: (_unfold(images, *geometry), None),
    lambda kernel, size, stride, _, grad: (_fold(grad, kernel, size, stride),),
)
_fold.defvjp(
    lambda patches, *geometry: (_fold(patches, *geometry), None),
    lambda kernel, size, stride, _, grad: (_unfold(grad, kernel, size, stride),),
)


def _take(x: jax.Array, index: np.ndarray) -> jax.Array:
    """Picks from all axes of `x` but the last, flattened: [..., N] to [*index.shape, N]."""
    # Without the barrier, XLA fuses a transpose into the gather, which then copies single numbers.
    vectors = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]))
    chosen = vectors.at[index.astype(np.int32)]
    return chosen.get(mode="promise_in_bounds", wrap_negative_indices=False)


@jax.custom_vjp
def _product(weights: jax.Array, x: jax.Array) -> jax.Array:
    """`weights @ x`. The automatic gradient for `x` comes out transposed, and has to be copied."""
    return weights @ x


def _product_backward(inputs: tuple[jax.Array, ...], grad: jax.Array) -> tuple[jax.Array, ...]:
    weights, x = inputs
    return jnp.inner(grad, x), jax.lax.optimization_barrier(weights.T) @ grad


_product.defvjp(lambda weights, x: (weights @ x, (weights, x)), _product_backward)
