"""Encoders and decoders for a dict of images and vectors.

At 64x64 with the default sizes these are the networks of Ha and Schmidhuber 2018, which PlaNet
uses. Other sizes get as many layers as fit.
"""

import dataclasses
import math
from typing import Annotated, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.key_rules import FOR_IMAGES, Needs
from jaxwm.models.convolution import Form, choose_form, pad_to_cover
from jaxwm.models.layers import MLP, Style, glorot
from jaxwm.settings import Layers, Width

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
        form = choose_form(self.config.convolution)
        x = form.enter(images.reshape(-1, height, width, channels).astype(self.style.precision))
        layer = 0
        while min(x.shape[1:3]) >= 4:
            x = x if self.config.keep_edges is False else pad_to_cover(x, 4, 2)
            shape = (4, 4, channels, self.config.channels(layer))
            channels = shape[3]
            x = self.style.activate(form.convolve(x, *_weights(self, layer, shape, channels)))
            layer += 1
        x = form.leave(x).reshape(*batch, -1)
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
        form = choose_form(self.config.convolution)
        # Working back from the image, a kernel of 6 reaches an even side and one of 5 an odd side.
        grid = self.shape[:2]
        kernels = []
        while min(grid) >= 5:
            kernels.append(tuple(6 - side % 2 for side in grid))
            grid = tuple((side - 5) // 2 + 1 for side in grid)
        channels = [self.shape[2], *(self.config.channels(i) for i in range(len(kernels) - 1))]
        width = max(self.config.embedding // math.prod(grid), self.config.depth)

        x = self.style.dense(math.prod(grid) * width, "in")(features)
        x = form.enter(x.reshape(-1, *grid, width))
        for layer, (kernel, size) in enumerate(zip(kernels[::-1], channels[::-1], strict=True)):
            # The paper's first layer is linear, but a lone one would leave the whole decoder so.
            x = self.style.activate(x) if layer or len(kernels) == 1 else x
            x = form.transpose(x, *_weights(self, layer, (*kernel, size, width), size))
            width = size
        return form.leave(x).reshape(*features.shape[:-1], *self.shape).astype(jnp.float32)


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
