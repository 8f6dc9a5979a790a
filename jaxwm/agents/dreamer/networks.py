"""DreamerV3's layers, its cell and heads for the RSSM, and its encoder and decoder."""

import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.nn.initializers import Initializer

from jaxwm.backend import layers
from jaxwm.backend.convolution import Form, convolve, is_native
from jaxwm.backend.layers import reshaped, unfused
from jaxwm.integers import ceil_div
from jaxwm.nn.distributions import GumbelOneHots, symlog, with_uniform
from jaxwm.nn.layers import Dense, Precision
from jaxwm.nn.rssm import Latent

_NORM_EPSILON = 1e-4


def fan_in_normal(scale: float = 1.0, inputs: int | None = None) -> Initializer:
    """A truncated normal of variance scale² / inputs. By default, all axes but the last are inputs.

    A layer that is computed in parts passes the `inputs` of the whole.
    """

    def start(key: jax.Array, shape: tuple[int, ...], dtype: type = jnp.float32) -> jax.Array:
        own = math.prod(shape[:-1])
        variance = scale**2 * own / (inputs or own)
        draw = nn.initializers.variance_scaling(variance, "fan_in", "truncated_normal")
        return draw(key, (own, shape[-1]), dtype).reshape(shape)

    return start  # type: ignore[return-value]


def activate(x: jax.Array, name: str, scaled_axes: int = 1) -> jax.Array:
    """RMSNorm over the last axis, with a scale that belongs to the calling module, and SiLU."""
    return nn.silu(_RMSNorm(scaled_axes, name=name)(x))


class _RMSNorm(nn.Module):
    scaled_axes: int  # How many of the last axes have a scale.

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-self.scaled_axes :])
        return layers.normalised(x, scale, None, _NORM_EPSILON).astype(x.dtype)


class BlockDense(nn.Module):
    """A linear layer with a matrix for each of G blocks: [..., G, I] to [..., G, size]."""

    size: int
    kernel_init: Initializer = fan_in_normal()

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", self.kernel_init, (*x.shape[-2:], self.size))
        bias = self.param("bias", nn.initializers.zeros, (len(kernel), self.size))
        blocks = layers.affine_each(jnp.moveaxis(unfused(x), -2, 0), kernel, bias)
        return unfused(jnp.moveaxis(unfused(blocks), 0, -2))


class RMSNetwork(nn.Module):
    """Hidden layers, then if there is a `size` a linear one to float32 [..., size]."""

    hidden: tuple[int, ...]
    size: int | None
    precision: Precision
    output_scale: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for index, width in enumerate(self.hidden):
            x = Dense(width, fan_in_normal(), self.precision, name=f"hidden{index}")(x)
            x = activate(x, f"norm{index}")
        if self.size is None:
            return x
        out = Dense(self.size, fan_in_normal(self.output_scale), self.precision, name="out")
        return out(x).astype(jnp.float32)


# DreamerV3's cell and heads for the RSSM: a GRU in blocks, and categorical states.


class BlockCell(nn.Module):
    """A GRU whose belief is in blocks. They hear of each other only through one narrow layer."""

    hidden: int
    blocks: int
    precision: Precision

    @nn.compact
    def __call__(self, latent: Latent, action: jax.Array) -> jax.Array:
        *batch, size = latent.belief.shape
        block = size // self.blocks
        sources = {"belief": latent.belief, "state": latent.state, "action": action.clip(-1, 1)}
        inputs = [
            Dense(self.hidden, fan_in_normal(), self.precision, name=name)(source)
            for name, source in sources.items()
        ]
        shared = activate(jnp.stack(unfused(inputs), -2), "input_norm", scaled_axes=2)
        shared = reshaped(shared, *batch, -1)

        # Each block reads its own part of the belief, and all of `shared`.
        own = reshaped(latent.belief, *batch, self.blocks, block)
        start = fan_in_normal(inputs=size + self.blocks * shared.shape[-1])
        x = BlockDense(block, start, name="own")(own.astype(self.precision))
        x = reshaped(x, *batch, size)
        x += Dense(size, start, self.precision, use_bias=False, name="shared")(shared)
        x = reshaped(activate(x, "norm"), *own.shape)

        gates = BlockDense(3 * block, name="gates")(x).astype(jnp.float32)
        # The belief stays flat: XLA's GPU compiler stalls on reshapes that are chained over steps.
        reset, candidate, update = (reshaped(x, *batch, size) for x in jnp.split(gates, 3, -1))
        share = nn.sigmoid(update - 1)
        return share * jnp.tanh(nn.sigmoid(reset) * candidate) + (1 - share) * latent.belief


class CategoricalHead(nn.Module):
    """[..., D] to `count` choices among `classes`, each mixed with a `uniform` share."""

    hidden: tuple[int, ...]
    count: int
    classes: int
    uniform: float
    precision: Precision

    @nn.compact
    def __call__(self, x: jax.Array) -> GumbelOneHots:
        size = self.count * self.classes
        logits = RMSNetwork(self.hidden, size, self.precision, name="network")(x)
        logits = reshaped(logits, *x.shape[:-1], self.count, self.classes)
        return GumbelOneHots(with_uniform(logits, self.uniform))


class CategoricalPosterior(nn.Module):
    """One layer on [belief, embedding], which have `inputs` entries, split as in `Posterior`."""

    hidden: int
    inputs: int
    head: CategoricalHead

    @nn.compact
    def project(self, embedding: jax.Array) -> jax.Array:
        """The part that does not depend on the recurrence: [..., E] to [..., hidden]."""
        return self._dense(name="embedding")(embedding)

    @nn.compact
    def __call__(self, belief: jax.Array, projected: jax.Array) -> GumbelOneHots:
        x = self._dense(name="belief", use_bias=False)(belief) + projected
        return self.head(activate(x, "norm"))

    @nn.nowrap
    def _dense(self, name: str, use_bias: bool = True) -> Dense:
        start = fan_in_normal(inputs=self.inputs)
        return Dense(self.hidden, start, self.head.precision, use_bias=use_bias, name=name)


# 5x5 convolutions with zero padding, joined to the pooling or upsampling beside them.
#
# Images are [N, H, W, C], and kernels [5, 5, C, D].

KERNEL = (5, 5)
# [2, 5]: for each of two neighbouring outputs, the place of each tap among the inputs of both.
_TAPS = np.arange(2)[:, None] + np.arange(5)


def convolve_and_pool(x: jax.Array, kernel: jax.Array, bias: jax.Array, form: Form) -> jax.Array:
    """Convolves, and takes the maximum of each 2x2 square, which halves the sides."""
    count, height, width, _ = x.shape
    if is_native(form):
        y = convolve(form, x, kernel, bias, stride=1, padding=2)
        return y.reshape(count, height // 2, 2, width // 2, 2, -1).max((2, 4))
    # One step of stride 2 gives a whole square, and copies a third as many pixels.
    squares = convolve(form, x, *_for_squares(kernel, bias, _TAPS), stride=2, padding=2)
    a, b, c, d = jnp.split(squares, 4, -1)
    return jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))


def upsample_and_convolve(
    x: jax.Array, kernel: jax.Array, bias: jax.Array, form: Form
) -> jax.Array:
    """Repeats each pixel 2x2 times, which doubles the sides, and convolves.

    Taps that would read copies of one pixel are added up first, which leaves 9 of 25.
    """
    count, height, width, _ = x.shape
    squares = convolve(form, x, *_for_squares(kernel, bias, _TAPS // 2), stride=1, padding=1)
    y = squares.reshape(count, height, width, 2, -1).swapaxes(2, 3)
    return y.reshape(count, 2 * height, 2 * width, -1)


def _for_squares(
    kernel: jax.Array, bias: jax.Array, taps: np.ndarray
) -> tuple[jax.Array, jax.Array]:
    """Four layers as one, with 2 x 2 x D outputs. Their taps are moved to `taps`, [2, 5]."""
    moves = np.eye(taps.max() + 1, dtype=np.float32)[taps]
    moved = jnp.einsum("iay,jbx,abcd->yxcijd", moves, moves, kernel, precision="highest")
    return moved.reshape(*moved.shape[:3], -1), jnp.tile(bias, 4)


# DreamerV3's encoder and decoder, for a dict of images and vectors.
#
# At 64x64 these are the published networks. A smaller image goes through fewer stages, and one that
# they do not divide is padded.

Arrays = dict[str, jax.Array]
Shape = tuple[int, ...]

# The channels of each stage, from the image inwards, as multiples of the depth.
_MULTIPLES = (2, 3, 4, 4)
_SMALLEST_GRID = 4
_DECODER_BLOCKS = 8


@dataclasses.dataclass(frozen=True)
class Coding:
    """What the encoder and the decoder agree on."""

    images: tuple[tuple[str, Shape], ...]  # Each key, with [H, W, C].
    vectors: tuple[tuple[str, int], ...]  # Each key, with its length.
    hidden: tuple[int, ...]
    depth: int
    convolution: Form
    precision: Precision

    def channels(self, image: Shape) -> list[int]:
        """The channels of each stage, which halves the sides."""
        stages = max((min(image[:2]) // _SMALLEST_GRID).bit_length() - 1, 1)
        return [self.depth * multiple for multiple in _MULTIPLES[:stages]]

    def grid(self, image: Shape) -> Shape:
        """The shape, [h, w, c], that the last stage leaves."""
        channels = self.channels(image)
        return *(ceil_div(side, 2 ** len(channels)) for side in image[:2]), channels[-1]

    @property
    def embedding_size(self) -> int:
        """The length of the encoder's output."""
        of_images = sum(math.prod(self.grid(shape)) for _, shape in self.images)
        return of_images + (self.hidden[-1] if self.vectors else 0)


class ImageEncoder(nn.Module):
    """uint8 [..., H, W, C] to [..., E]."""

    coding: Coding

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        shape = images.shape[-3:]
        stages = self.coding.channels(shape)
        x = images.reshape(-1, *shape).astype(self.coding.precision) / 255 - 0.5
        below, right = (-side % 2 ** len(stages) for side in shape[:2])
        x = jnp.pad(x, ((0, 0), (0, below), (0, right), (0, 0)))
        for stage, channels in enumerate(stages):
            weights = _weights(self, stage, x.shape[-1], channels)
            x = convolve_and_pool(x, *weights, self.coding.convolution)
            x = activate(x, f"norm{stage}")
        return x.reshape(*images.shape[:-3], -1)


class ImageDecoder(nn.Module):
    """A latent, [..., *], to float32 [..., H, W, C] from 0 to 1."""

    shape: Shape
    coding: Coding

    @nn.compact
    def __call__(self, latent: Latent) -> jax.Array:
        coding = self.coding
        rows, columns, channels = grid = coding.grid(self.shape)
        blocks = math.gcd(_DECODER_BLOCKS, channels, latent.belief.shape[-1])
        belief = latent.belief.reshape(-1, blocks, latent.belief.shape[-1] // blocks)
        x = BlockDense(math.prod(grid) // blocks, name="belief")(belief.astype(coding.precision))
        x = x.reshape(-1, blocks, rows * columns, channels // blocks).swapaxes(1, 2)
        hidden = RMSNetwork((2 * coding.hidden[-1],), None, coding.precision, name="state")
        spread = Dense(math.prod(grid), fan_in_normal(), coding.precision, name="spread")
        x = x.reshape(-1, *grid) + spread(hidden(latent.state)).reshape(-1, *grid)

        stages = [self.shape[2], *coding.channels(self.shape)[:-1]]
        for stage, channels in reversed(list(enumerate(stages))):
            x = activate(x, f"norm{stage}")
            weights = _weights(self, stage, x.shape[-1], channels)
            x = upsample_and_convolve(x, *weights, coding.convolution)
        x = x[:, : self.shape[0], : self.shape[1]].astype(jnp.float32)
        return nn.sigmoid(x).reshape(*latent.belief.shape[:-1], *self.shape)


class Encoder(nn.Module):
    """Raw observations to [..., E]: one network for all vectors, and one for each image."""

    coding: Coding

    @nn.compact
    def __call__(self, observation: Arrays) -> jax.Array:
        coding = self.coding
        parts = []
        if coding.vectors:
            joined = jnp.concatenate([observation[key] for key, _ in coding.vectors], -1)
            network = RMSNetwork(coding.hidden, None, coding.precision, name="vectors")
            parts.append(network(symlog(joined)))
        for index, (key, _) in enumerate(coding.images):
            parts.append(ImageEncoder(coding, name=f"image{index}")(observation[key]))
        return jnp.concatenate(parts, -1)


class Decoder(nn.Module):
    """A latent to observations: images from 0 to 1, and the symlog of vectors."""

    coding: Coding

    @nn.compact
    def __call__(self, latent: Latent) -> Arrays:
        coding = self.coding
        observation = {
            key: ImageDecoder(shape, coding, name=f"image{index}")(latent)
            for index, (key, shape) in enumerate(coding.images)
        }
        if coding.vectors:
            keys, sizes = zip(*coding.vectors, strict=True)
            network = RMSNetwork(coding.hidden, sum(sizes), coding.precision, name="vectors")
            parts = jnp.split(network(latent.features), np.cumsum(sizes)[:-1], axis=-1)
            observation |= dict(zip(keys, parts, strict=True))
        return observation


def _weights(
    module: ImageEncoder | ImageDecoder, stage: int, inputs: int, outputs: int
) -> tuple[jax.Array, jax.Array]:
    kernel = module.param(f"kernel{stage}", fan_in_normal(), (*KERNEL, inputs, outputs))
    return kernel, module.param(f"bias{stage}", nn.initializers.zeros, (outputs,))
