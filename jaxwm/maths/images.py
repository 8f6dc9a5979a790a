"""Bit-depth reduction (Kingma and Dhariwal 2018), crops, frame stacks and smooth shrinking."""

import math

import chex
import jax
import jax.numpy as jnp
import numpy as np

# Sharpening magnifies a decoder's errors by up to 1 / (2 sqrt(this)), most of all those that
# alternate from pixel to pixel. With less, they show as a coloured checkerboard.
_RIDGE = 3e-2


def preprocess(pixels: jax.Array, bits: int, noise: jax.Array | float) -> jax.Array:
    """uint8 pixels to [-0.5, 0.5): keeps the top `bits` and adds `noise` in [0, 1) of one level."""
    chex.assert_type(pixels, jnp.uint8)
    return ((pixels >> (8 - bits)) + jnp.asarray(noise, jnp.float32)) / 2**bits - 0.5


def dither(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Uniform noise in [0, 1), from three keyed rounds of a multiplicative hash of each position.

    A batch has 30M values. `jax.random.uniform` does several times the work for each, and on a CPU
    it stores arrays of that size, where this fuses into whatever reads it.
    """
    x = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for salt in jax.random.bits(key, (3,), jnp.uint32):
        x = (x ^ x >> 15 ^ salt) * np.uint32(0x85EBCA6B)
    # Float32 holds 16 bits of noise exactly beside the 8 of a pixel.
    return (x >> 16).astype(jnp.float32) / 2**16


def postprocess(images: jax.Array, bits: int) -> jax.Array:
    """The inverse of `preprocess`, up to the dropped bits. Values out of range are clipped."""
    levels = jnp.clip(jnp.floor((images + 0.5) * 2**bits), 0, 2**bits - 1)
    return levels.astype(jnp.uint8) << (8 - bits)


def crop(images: jax.Array, size: tuple[int, ...], key: jax.Array | None) -> jax.Array:
    """Crops [B, ..., H, W, C] to [B, ..., *size, C]: at B random offsets with a key, or centred."""
    slack = np.subtract(images.shape[-3:-1], size)
    if key is None or not slack.any():
        top, left = slack // 2
        return images[..., top : top + size[0], left : left + size[1], :]
    offsets = jax.random.randint(key, (len(images), 2), 0, slack + 1)
    shape = (*images.shape[1:-3], *size, images.shape[-1])
    zeros = (0,) * (images.ndim - 4)
    crop_each = jax.vmap(lambda x, offset: jax.lax.dynamic_slice(x, (*zeros, *offset, 0), shape))
    return crop_each(images, offsets)


def stack_each(frames: jax.Array, is_first: jax.Array, count: int) -> jax.Array:
    """Stacks frames, oldest first: [B, count - 1 + T, H, W, C] to [B, T, H, W, count * C].

    The first frame of an episode, which `is_first`, [B, count - 1 + T], marks, stands in for those
    before it.
    """
    chex.assert_equal_shape_prefix([frames, is_first], 2)
    stack = [frames[:, count - 1 :]]
    has_started = is_first[:, count - 1 :]
    for back in range(1, count):
        earlier = np.s_[:, count - 1 - back : -back]
        stack.insert(0, jnp.where(has_started[..., None, None, None], stack[0], frames[earlier]))
        has_started = has_started | is_first[earlier]
    return jnp.concatenate(stack, -1)


def stack_frames(frames: jax.Array, is_first: jax.Array) -> jax.Array:
    """All of [B, T, H, W, C] as one stack, [B, H, W, T * C]."""
    return stack_each(frames, is_first, frames.shape[1])[:, 0]


def fitted(size: tuple[int, ...], side: int) -> tuple[int, int]:
    """A height and a width, scaled down until the shorter is at most `side`."""
    height, width = size
    scale = min(side / min(height, width), 1)
    return round(height * scale), round(width * scale)


def shrink(images: jax.Array, size: tuple[int, ...]) -> jax.Array:
    """Shrinks [..., H, W, C] to [..., *size, C], with a Gaussian blur of deviation one new pixel.

    A thin object that is drawn slightly out of place shares no pixel with the real one, so a
    squared error cannot say which way to move it. Blurred, the two overlap.
    """
    rows, columns = map(blur_matrix, size, images.shape[-3:-1])
    return jnp.einsum("yh,xw,...hwc->...yxc", rows, columns, images)


def enlarge(images: jax.Array, size: tuple[int, ...]) -> jax.Array:
    """Enlarges [..., h, w, C] to [..., *size, C], undoing what it safely can of `shrink`'s blur."""
    rows, columns = map(_sharpening_weights, images.shape[-3:-1], size)
    # Sharpening magnifies rounding.
    return jnp.einsum("hy,wx,...yxc->...hwc", rows, columns, images, precision="highest")


def _sharpening_weights(small: int, large: int) -> np.ndarray:
    """[large, small]: the ridge-regression inverse of the blur, scaled to keep flat colours."""
    blur = blur_matrix(small, large)
    gram = blur @ blur.T
    weights = np.linalg.solve(gram + _RIDGE * gram.sum(1).mean() * np.eye(small), blur).T
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def blur_matrix(new: int, old: int) -> np.ndarray:
    """[new, old]: how much of each old pixel goes into each new one."""
    distances = np.subtract.outer(np.arange(new) + 0.5, (np.arange(old) + 0.5) * new / old)
    # The tails are cut, since a CPU is slow to multiply subnormal numbers.
    weights = np.exp(-(distances**2) / 2) * (np.abs(distances) < 4)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)
