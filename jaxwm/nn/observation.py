"""Encoders and decoders for a dict of images and vectors, and what is done to frames first."""

import dataclasses
import math
from typing import Annotated, Literal

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.aliases import Params
from jaxwm.backend.convolution import Form, convolve, pad_to_cover, transpose
from jaxwm.backend.layers import unfused
from jaxwm.nn.layers import MLP, Style, glorot
from jaxwm.settings import FOR_IMAGES, Layers, Needs, Width

# Sharpening magnifies a decoder's errors by up to 1 / (2 sqrt(this)), most of all those that
# alternate from pixel to pixel. With less, they show as a coloured checkerboard.
_RIDGE = 3e-2
_FOLDED = "folded"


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
    return unfused(crop_each(images, offsets))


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


# Encoders and decoders for a dict of images and vectors.
#
# At 64x64 with the default sizes these are the networks of Ha and Schmidhuber 2018, which PlaNet
# uses. Other sizes get as many layers as fit.

# Each key, with [H, W, C] for an image or [D] for a vector.
Shapes = tuple[tuple[str, tuple[int, ...]], ...]
_IF_CONVOLUTIONAL = Needs("images", one_of=("convolutional",))


@dataclasses.dataclass(frozen=True)
class CoderConfig:
    """Sizes of the encoder and decoder."""

    # Size of each image's embedding, and of the one that all vectors share.
    embedding: Width = 1024
    # Channels next to the image. They double with each layer, up to 8 times this.
    depth: Annotated[Width, _IF_CONVOLUTIONAL, FOR_IMAGES] = 32
    # Hidden layers for vectors, and for dense images.
    hidden: Layers = (1024, 1024)
    # The layers that read and draw images. Dense ones suit a few hundred pixels.
    images: Annotated[Literal["convolutional", "dense"], FOR_IMAGES] = "convolutional"
    # Pads where a stride would miss the last row or column, so that the encoder reads every pixel.
    # By default, except for dm_control, where it is the paper's encoder.
    keep_edges: Annotated[bool | None, _IF_CONVOLUTIONAL, FOR_IMAGES] = None
    # How convolutions are computed. Every form gives the same values.
    convolution: Annotated[Form, _IF_CONVOLUTIONAL, FOR_IMAGES] = "auto"

    def channels(self, layer: int) -> int:
        """Channels of the hidden layer that is `layer` away from the one next to the image."""
        return self.depth * min(2**layer, 8)


class ImageEncoder(nn.Module):
    """Strided convolutions or an MLP: [..., H, W, C] to [..., embedding]."""

    config: CoderConfig
    style: Style

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        *batch, height, width, channels = images.shape
        if self.config.images == "dense":
            network = MLP(self.config.hidden, self.config.embedding, self.style, name="dense")
            return network(images.reshape(*batch, -1))
        form = self.config.convolution
        x = images.reshape(-1, height, width, channels).astype(self.style.precision)
        layer = 0
        while min(x.shape[1:3]) >= 4:
            x = x if self.config.keep_edges is False else pad_to_cover(x, 4, 2)
            shape = (4, 4, channels, self.config.channels(layer))
            channels = shape[3]
            x = self.style.activate(convolve(form, x, *_weights(self, layer, shape, channels)))
            layer += 1
        x = x.reshape(*batch, -1)
        if x.shape[-1] != self.config.embedding:
            x = self.style.dense(self.config.embedding, "out")(x)
        return x


class ImageDecoder(nn.Module):
    """Transposed convolutions or an MLP: [..., F] to float32 [..., H, W, C]."""

    shape: tuple[int, ...]
    config: CoderConfig
    style: Style

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        if self.config.images == "dense":
            network = MLP(self.config.hidden, math.prod(self.shape), self.style, name="dense")
            return network(features).reshape(*features.shape[:-1], *self.shape)
        form = self.config.convolution
        # Working back from the image, a kernel of 6 reaches an even side and one of 5 an odd side.
        grid = self.shape[:2]
        kernels = []
        while min(grid) >= 5:
            kernels.append(tuple(6 - side % 2 for side in grid))
            grid = tuple((side - 5) // 2 + 1 for side in grid)
        channels = [self.shape[2], *(self.config.channels(i) for i in range(len(kernels) - 1))]
        width = max(self.config.embedding // math.prod(grid), self.config.depth)

        layers = list(enumerate(zip(kernels[::-1], channels[::-1], strict=True)))
        first = "in"
        if self.has_variable("params", _FOLDED):
            first, (_, (grid, width)) = _FOLDED, layers.pop(0)

        x = self.style.dense(math.prod(grid) * width, first)(features)
        x = x.reshape(-1, *grid, width)
        for layer, (kernel, size) in layers:
            # The paper's first layer is linear, but a lone one would leave the whole decoder so.
            x = self.style.activate(x) if layer or len(kernels) == 1 else x
            x = transpose(form, x, *_weights(self, layer, (*kernel, size, width), size))
            width = size
        return x.reshape(*features.shape[:-1], *self.shape).astype(jnp.float32)


def folded(params: Params) -> Params:
    """An `ImageDecoder`'s parameters for the same function, with its two linear layers as one.

    That pays for a large batch, if the first layer widens its input into a map of one pixel. Any
    other parameters are returned as they are.
    """
    if "kernel1" not in params:
        return params
    *grid, _, width = params["kernel0"].shape
    inputs, outputs = params["in"]["kernel"].shape
    if not inputs < outputs == width:
        return params
    second = params["kernel0"].reshape(-1, width)
    both = {name: jnp.inner(x, second) for name, x in params["in"].items()}
    both["bias"] += jnp.tile(params["bias0"], math.prod(grid))
    later = {name: x for name, x in params.items() if name not in ("in", "kernel0", "bias0")}
    return later | {_FOLDED: both}


class Encoder(nn.Module):
    """A dict of preprocessed observations to [..., E]: a network per image, and one for vectors."""

    shapes: Shapes
    config: CoderConfig
    style: Style

    @nn.compact
    def __call__(self, observation: dict[str, jax.Array]) -> jax.Array:
        images, vectors = _by_kind(self.shapes)
        parts = [
            ImageEncoder(self.config, self.style, name=f"image{index}")(observation[key])
            for index, key in enumerate(images)
        ]
        if vectors:
            network = MLP(self.config.hidden, self.config.embedding, self.style, name="vectors")
            parts.append(network(jnp.concatenate([observation[key] for key in vectors], -1)))
        return jnp.concatenate(parts, -1)


class Decoder(nn.Module):
    """The mirror of `Encoder`: [..., F] to a dict of preprocessed observations."""

    shapes: Shapes
    config: CoderConfig
    style: Style

    @nn.compact
    def __call__(self, features: jax.Array) -> dict[str, jax.Array]:
        images, vectors = _by_kind(self.shapes)
        observation = {
            key: ImageDecoder(shape, self.config, self.style, name=f"image{index}")(features)
            for index, (key, shape) in enumerate(images.items())
        }
        if vectors:
            ends = np.cumsum(list(vectors.values()))
            joined = MLP(self.config.hidden, int(ends[-1]), self.style, name="vectors")(features)
            parts = jnp.split(joined, ends[:-1], axis=-1)
            observation |= dict(zip(vectors, parts, strict=True))
        return observation


def _by_kind(shapes: Shapes) -> tuple[dict[str, tuple[int, ...]], dict[str, int]]:
    """The shape of each image, and the size of each vector."""
    images: dict[str, tuple] = {key: shape for key, shape in shapes if len(shape) == 3}
    return images, {key: shape[0] for key, shape in shapes if key not in images}


def _weights(
    module: ImageEncoder | ImageDecoder, layer: int, shape: tuple[int, ...], outputs: int
) -> tuple[jax.Array, jax.Array]:
    kernel = module.param(f"kernel{layer}", glorot, shape)
    bias = module.param(f"bias{layer}", nn.initializers.zeros, (outputs,))
    return kernel, bias
