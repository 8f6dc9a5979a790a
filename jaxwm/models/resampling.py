"""5x5 convolutions with zero padding, joined to the pooling or upsampling beside them.

Images are [N, H, W, C], and kernels [5, 5, C, D].
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.models.convolution import Form, Native, choose_form, pad

KERNEL = (5, 5)
# [2, 5]: for each of two neighbouring outputs, the place of each tap among the inputs of both.
_TAPS = np.arange(2)[:, None] + np.arange(5)


def convolve_and_pool(x: jax.Array, kernel: jax.Array, bias: jax.Array, form: Form) -> jax.Array:
    """Convolves, and takes the maximum of each 2x2 square: to [N, H / 2, W / 2, D]."""
    count, height, width, _ = x.shape
    if choose_form(form) == Native():
        y = Native().convolve(pad(x, 2), kernel, bias, stride=1)
        return y.reshape(count, height // 2, 2, width // 2, 2, -1).max((2, 4))
    # One step of stride 2 gives a whole square, and copies a third as many pixels.
    return _squares(pad(x, 2), kernel, bias, _TAPS, form, stride=2).max((3, 4))


def upsample_and_convolve(
    x: jax.Array, kernel: jax.Array, bias: jax.Array, form: Form
) -> jax.Array:
    """Repeats each pixel 2x2 times, and convolves: to [N, 2 H, 2 W, D].

    Taps that would read copies of one pixel are added up first, which leaves 9 of 25.
    """
    count, height, width, _ = x.shape
    squares = _squares(pad(x, 1), kernel, bias, _TAPS // 2, form, stride=1)
    return squares.swapaxes(2, 3).reshape(count, 2 * height, 2 * width, -1)


def _squares(
    x: jax.Array, kernel: jax.Array, bias: jax.Array, taps: np.ndarray, form: Form, stride: int
) -> jax.Array:
    """The outputs, [N, h, w, 2, 2, D], of four kernels whose taps are moved to `taps`, [2, 5]."""
    moves = np.eye(taps.max() + 1, dtype=np.float32)[taps]
    moved = jnp.einsum("iay,jbx,abcd->yxcijd", moves, moves, kernel, precision="highest")
    layer = choose_form(form, is_dense=True)
    joined = moved.reshape(*moved.shape[:3], -1), jnp.tile(bias, 4)
    y = layer.leave(layer.convolve(layer.enter(x), *joined, stride))
    return y.reshape(*y.shape[:3], 2, 2, -1)
