"""LeWorldModel's networks: an encoder, a causal transformer over latents, and their projectors."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Literal

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.backend import layers
from jaxwm.nn.heads import Features
from jaxwm.nn.layers import NORM_EPSILON, Dense, LayerNorm, Precision
from jaxwm.nn.normalisers import Normaliser
from jaxwm.nn.observation import dither
from jaxwm.settings import FOR_IMAGES, Needs, Range, Several, Width

# PyTorch's default, and that of Hugging Face's ViT.
_USUAL_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
_VIT_INIT = nn.initializers.normal(0.02)
_RELU_INIT = nn.initializers.he_normal()
_VIT_EPSILON = 1e-12
_IMAGENET = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
_ACTION_BOTTLENECK = 10

_IF_VIT = Needs("kind", one_of=("vit",))
_IF_CONVOLUTIONAL = Needs("kind", one_of=("convolutional",))

gelu = functools.partial(nn.gelu, approximate=False)


@dataclasses.dataclass(frozen=True)
class EncoderConfig:
    """What reads each camera. The defaults are ViT-tiny's."""

    # A vision transformer, or convolutions that do not overlap: one of patches, then 2x2 ones.
    kind: Literal["vit", "convolutional"] = "vit"
    # The side of a patch, in pixels.
    patch: Width = 14
    # The transformer's blocks.
    depth: Annotated[Several, _IF_VIT] = 12
    # Its heads, each of 64 units.
    heads: Annotated[Several, _IF_VIT] = 3
    # The channels of each convolution.
    channels: Annotated[tuple[Width, ...], Range(1, 6), _IF_CONVOLUTIONAL] = (32, 64)


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """Sizes of the networks. The defaults are the paper's."""

    encoder: Annotated[EncoderConfig, FOR_IMAGES] = EncoderConfig()
    # The size of a latent, and the width of the predictor.
    latent: Width = 192
    # The hidden width of both projectors, and of the predictor's MLPs.
    hidden: Width = 2048
    # The most latents from which the next is predicted.
    history: Annotated[int, Range(1, 16)] = 3
    # The predictor's blocks.
    depth: Several = 6
    # The predictor's heads.
    heads: Several = 16
    # The units of each of those heads.
    head_size: Width = 64
    # The share of the predictor's activations that is dropped in training.
    dropout: Annotated[float, Range(0, 0.99)] = 0.1


class VisionTransformer(nn.Module):
    """Frames, uint8 [N, H, W, C], to their class tokens, [N, 64 heads]."""

    config: EncoderConfig
    precision: Precision

    @nn.compact
    def __call__(self, frames: jax.Array) -> jax.Array:
        width = 64 * self.config.heads
        dense = functools.partial(Dense, kernel_init=_VIT_INIT, precision=self.precision)
        norm = functools.partial(LayerNorm, _VIT_EPSILON)
        x = dense(width, name="patches")(_patches(frames, self.config.patch, levels=0))
        token = jnp.broadcast_to(self.param("token", _VIT_INIT, (width,)), (len(x), 1, width))
        x = jnp.concatenate([token, x], 1)
        x += self.param("positions", _VIT_INIT, x.shape[1:])
        for i in range(self.config.depth):
            seen = asking = norm(name=f"attention_norm{i}")(x)
            if i == self.config.depth - 1:  # Nothing reads what it would make of the patches.
                x, asking = x[:, :1], seen[:, :1]
            inputs = {"query": asking, "key": seen, "value": seen}
            parts = [dense(width, name=f"{name}{i}")(own) for name, own in inputs.items()]
            x += dense(width, name=f"mix{i}")(_attend(parts, self.config.heads))
            hidden = gelu(dense(4 * width, name=f"hidden{i}")(norm(name=f"mlp_norm{i}")(x)))
            x += dense(width, name=f"out{i}")(hidden)
        return norm(name="norm")(x[:, 0])


class Convolutions(nn.Module):
    """Frames, uint8 [N, H, W, C], to [N, F]. In the patches' order, each layer is one product."""

    config: EncoderConfig
    precision: Precision

    @nn.compact
    def __call__(self, frames: jax.Array) -> jax.Array:
        channels = self.config.channels
        x = _patches(frames, self.config.patch, levels=len(channels) - 1)
        for i, width in enumerate(channels):
            x = layers.reshaped(x, len(x), -1, 4 * x.shape[-1]) if i else x
            x = nn.relu(Dense(width, _RELU_INIT, self.precision, name=f"layer{i}")(x))
        return layers.reshaped(x, len(x), -1)


def _patches(frames: jax.Array, side: int, levels: int) -> jax.Array:
    """Standardised patches, [N, P, side * side * C], row by row.

    With `levels`, each run of four is a square, and so is each run of four squares, that often.
    """
    tile, channels = side << levels, frames.shape[-1]
    frames = jnp.pad(frames, [(0, 0), *((0, -x % tile) for x in frames.shape[1:3]), (0, 0)])
    rows, columns = ((x // tile, *[2] * levels, side) for x in frames.shape[1:3])
    split = frames.reshape(len(frames), *rows, *columns[:-1], side * channels)
    in_turns = np.arange(2 * len(rows)).reshape(2, -1).T.ravel()
    patches = layers.reshaped(
        split.transpose(0, *(1 + in_turns)), len(frames), -1, side**2 * channels
    )
    mean, std = (np.resize(x if channels == 3 else x.mean(), patches.shape[-1]) for x in _IMAGENET)
    return (patches - 255 * mean) / (255 * std)


class Encoder(nn.Module):
    """Raw features, [N, ...], to one vector, [N, F]: each camera's features, and the readings."""

    config: EncoderConfig
    precision: Precision

    @nn.compact
    def __call__(self, raw: Features) -> jax.Array:
        kind = VisionTransformer if self.config.kind == "vit" else Convolutions
        cameras = (
            kind(self.config, self.precision, name=f"image{i}")(x) for i, x in enumerate(raw.maps)
        )
        return jnp.concatenate([raw.vector, *cameras], -1)


class Projector(nn.Module):
    """[..., F] to latents, [..., L], through BatchNorm. It also returns the statistics used.

    It is given those, or else the rows, [...], over which to take them.
    """

    config: ModelConfig
    precision: Precision

    @nn.compact
    def __call__(
        self, x: jax.Array, moments: Normaliser | jax.Array
    ) -> tuple[jax.Array, Normaliser]:
        dense = functools.partial(Dense, kernel_init=_USUAL_INIT, precision=self.precision)
        x = dense(self.config.hidden, name="hidden")(x).astype(jnp.float32)
        if not isinstance(moments, Normaliser):
            moments = Normaliser.create(x.shape[-1:]).update(x, moments)
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        x = (x - moments.mean) * (scale * jax.lax.rsqrt(moments.variance + NORM_EPSILON)) + bias
        return dense(self.config.latent, name="out")(gelu(x)).astype(jnp.float32), moments


class Transformer(nn.Module):
    """Features of what follows each of T latents, under the blocks of actions taken there."""

    config: ModelConfig
    precision: Precision

    def setup(self) -> None:
        config, width = self.config, self.config.latent
        dense = functools.partial(Dense, kernel_init=_USUAL_INIT, precision=self.precision)
        self.embedding = [dense(size) for size in (_ACTION_BOTTLENECK, 4 * width, width)]
        self.positions = self.param("positions", nn.initializers.normal(1), (config.history, width))
        zeros = nn.initializers.zeros
        self.modulation = [dense(6 * width, kernel_init=zeros) for _ in range(config.depth)]
        self.block = [Block(config, self.precision) for _ in range(config.depth)]
        self.norm = LayerNorm(NORM_EPSILON)

    def __call__(self, latents: jax.Array, actions: jax.Array, key: jax.Array | None) -> jax.Array:
        """[N, T, L] and [N, T, X] to [N, T, L]. A `key` turns dropout on."""
        return self.transform(latents, self.conditions(actions), key)

    def conditions(self, actions: jax.Array) -> list[jax.Array]:
        """What each block is told of the actions, [..., X]: [..., 6 L]."""
        narrow, wide, out = self.embedding
        embedded = nn.silu(out(nn.silu(wide(narrow(actions)))))
        return [layer(embedded) for layer in self.modulation]

    def transform(
        self, latents: jax.Array, conditions: list, key: jax.Array | None, only_last: bool = False
    ) -> jax.Array:
        """The same as a call, from its `conditions`. With `only_last`, the result is [N, 1, L]."""
        chex.assert_shape(latents, (None, None, self.config.latent))
        x = latents + self.positions[: latents.shape[1]]
        for i, (block, condition) in enumerate(zip(self.block, conditions, strict=True)):
            own = None if key is None else jax.random.fold_in(key, i)
            x = block(x, condition, own, only_last and i == len(conditions) - 1)
        return self.norm(x)


class Block(nn.Module):
    """Causal attention and an MLP, each shifted, scaled and gated by the actions (AdaLN-zero)."""

    config: ModelConfig
    precision: Precision

    @nn.compact
    def __call__(
        self, x: jax.Array, condition: jax.Array, key: jax.Array | None, only_last: bool
    ) -> jax.Array:
        config, inner = self.config, self.config.heads * self.config.head_size
        dense = functools.partial(Dense, kernel_init=_USUAL_INIT, precision=self.precision)
        kept = slice(-1 if only_last else 0, None)
        keys = iter(() if key is None else jax.random.split(key, 4))

        def dropped(x: jax.Array) -> jax.Array:
            if key is None or not config.dropout:
                return x
            is_kept = dither(next(keys), x.shape) >= config.dropout
            return x * (is_kept / (1 - config.dropout)).astype(x.dtype)

        def modulated(x: jax.Array, shift: jax.Array, scale: jax.Array, name: str) -> jax.Array:
            plain = layers.normalised(x, jnp.ones(config.latent), jnp.zeros(config.latent), 1e-6)
            return LayerNorm(NORM_EPSILON, name=name)(plain * (1 + scale) + shift)

        shift, scale, gate, *of_mlp = jnp.split(condition, 6, -1)
        seen = modulated(x, shift, scale, "attention_norm")
        inputs = {"query": seen[:, kept], "key": seen, "value": seen}
        parts = [dense(inner, use_bias=False, name=name)(own) for name, own in inputs.items()]
        mixed = _attend_to_past(parts, config.heads, dropped)
        x = x[:, kept] + gate[:, kept] * dropped(dense(config.latent, name="mix")(mixed))
        shift, scale, gate = (part[:, kept] for part in of_mlp)
        hidden = gelu(dense(config.hidden, name="hidden")(modulated(x, shift, scale, "mlp_norm")))
        return x + gate * dropped(dense(config.latent, name="out")(dropped(hidden)))


def _attend(parts: list[jax.Array], heads: int) -> jax.Array:
    """Attention of queries, [N, Q, D], to all keys and values, [N, T, D]: [N, Q, D]."""
    by_head = [x.reshape(*x.shape[:2], heads, -1) for x in parts]
    # The weights, [N, heads, Q, T], take more memory than all else, so they are computed again.
    return jax.checkpoint(jax.nn.dot_product_attention)(*by_head).reshape(parts[0].shape)


def _attend_to_past(parts: list[jax.Array], heads: int, dropped: Callable) -> jax.Array:
    """`_attend` for the last Q of the T steps, each of which sees itself and those before.

    With so few steps, products of entries are quicker than many tiny matrix products.
    """
    query, key, value = (x.reshape(*x.shape[:2], heads, -1) for x in parts)
    asked, steps = query.shape[1], key.shape[1]
    logits = jnp.sum(query[:, :, None] * key[:, None], -1, jnp.float32) * key.shape[-1] ** -0.5
    is_past = np.tri(asked, steps, steps - asked, bool)[..., None]
    weights = dropped(nn.softmax(jnp.where(is_past, logits, -jnp.inf), 2)).astype(value.dtype)
    mixed = sum(weights[:, :, t, :, None] * value[:, t, None] for t in range(steps))
    return jnp.reshape(mixed, (len(query), asked, -1))
