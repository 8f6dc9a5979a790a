"""A convolution whose gradients are convolutions of the one kind that XLA runs fast on a CPU.

That kind has stride 1, channels last and an [H, W, in, out] kernel. Automatic differentiation makes
other layouts, which run a hundred times slower.
"""

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap


def convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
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
