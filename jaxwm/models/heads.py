"""Actors and critics over features, and the convolutions that make features of frames.

The pixel networks are those of SAC+AE (Yarats et al. 2021). `precision` is that of the hidden
layers. Outputs are always float32: near a value of 100, bfloat16 has steps of 0.5.
"""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxwm.models.convolution import Form, choose_form, pad, pad_to_cover
from jaxwm.models.layers import Activation, Dense, Precision
from jaxwm.settings import Layers

_PROJECTION = 50


class Features(NamedTuple):
    """What a head knows of B states."""

    vector: jax.Array  # [B, D].
    maps: tuple[jax.Array, ...] = ()  # Per camera, [B, H, W, C]. Each head projects its own.
    absorbing: Any = None  # [B], 1 in DAC's absorbing state and otherwise 0.

    @property
    def is_real(self) -> Any:
        """[B], or 1 if no state can be absorbing."""
        return 1 if self.absorbing is None else 1 - self.absorbing


@dataclasses.dataclass(frozen=True)
class NetworkConfig:
    """A multilayer perceptron."""

    # Hidden layers.
    hidden: Layers = (256, 256)
    # The activation of each.
    activation: Activation = "relu"
    # Puts LayerNorm before each activation.
    layer_norm: bool = False


class Trunk(nn.Module):
    """Images in [0, 1], [B, H, W, C], through as many 3x3 convolutions as fit."""

    channels: tuple[int, ...]
    strides: tuple[int, ...]  # Of the first layers. The others have 1.
    padded: int  # How many of the first layers are.
    convolution: Form
    precision: Precision = "float32"
    keeps_edges: bool = False

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        form = choose_form(self.convolution, is_dense=2 * len(self.strides) < len(self.channels))
        dtype, inputs = self.precision, images.shape[3]
        x = form.enter(images.astype(dtype))
        layers = itertools.zip_longest(self.channels, self.strides, fillvalue=1)
        # A centre tap starts blind to the border, and to every pixel that a stride steps over.
        start = nn.initializers.orthogonal(math.sqrt(2)) if self.keeps_edges else centre_tap
        for layer, (width, stride) in enumerate(layers):
            x = pad(x, 1) if layer < self.padded else x
            if min(x.shape[1:3]) >= 3:
                x = pad_to_cover(x, 3, stride) if self.keeps_edges else x
                kernel = self.param(f"kernel{layer}", start, (3, 3, inputs, width))
                bias = self.param(f"bias{layer}", nn.initializers.zeros, (width,))
                x = nn.relu(form.convolve(x, kernel, bias, stride))
                inputs = width
        return form.leave(x)


class Join(nn.Module):
    """Features, and an action if there is one, [B, A], as one vector, [B, X].

    With an action, the absorbing state is all zeros but for a last entry of 1.
    """

    precision: Precision = "float32"

    @nn.compact
    def __call__(self, features: Features, action: jax.Array | None = None) -> jax.Array:
        parts = [features.vector]
        for index, maps in enumerate(features.maps):
            projection = _dense(_PROJECTION, 1, f"projection{index}", self.precision)
            x = projection(maps.reshape(len(maps), -1))
            parts.append(jnp.tanh(nn.LayerNorm(name=f"norm{index}")(x)))
        joined = jnp.concatenate(parts if action is None else [*parts, action], -1)
        if action is None or features.absorbing is None:
            return joined
        return jnp.concatenate(
            [joined * features.is_real[:, None], features.absorbing[:, None]], -1
        )


class Body(nn.Module):
    """Hidden layers with orthogonal weights of the given gain."""

    config: NetworkConfig
    gain: float = 1.0
    precision: Precision = "float32"

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for index, width in enumerate(self.config.hidden):
            x = _dense(width, self.gain, f"hidden{index}", self.precision)(x)
            x = nn.LayerNorm(name=f"norm{index}")(x) if self.config.layer_norm else x
            x = getattr(nn, self.config.activation)(x)
        return x


class Scalar(nn.Module):
    """[B, X] to [B]."""

    config: NetworkConfig
    gain: float = 1.0
    precision: Precision = "float32"

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        body = Body(self.config, self.gain, self.precision, name="body")
        return _dense(1, 1, "out")(body(x))[:, 0]


class Critics(nn.Module):
    """`count` values, [count, B], of features alone or with an action."""

    config: NetworkConfig
    count: int = 1
    gain: float = 1.0
    precision: Precision = "float32"

    @nn.compact
    def __call__(self, features: Features, action: jax.Array | None = None) -> jax.Array:
        x = Join(self.precision, name="join")(features, action)
        style = self.config, self.gain, self.precision
        heads = (Scalar(*style, name=f"head{i}") for i in range(self.count))
        return jnp.stack([head(x) for head in heads])


class Actor(nn.Module):
    """The mean or logits of an action, [B, size], and with `has_spread` a second such output.

    Agents share this actor, so that weights cloned by BC fit the others. The spread starts at
    zero for all inputs, whatever the weights before it.
    """

    config: NetworkConfig
    size: int
    has_spread: bool = False
    gain: float = 1.0
    precision: Precision = "float32"

    @nn.compact
    def __call__(self, features: Features) -> Any:
        x = Join(self.precision, name="join")(features)
        x = Body(self.config, self.gain, self.precision, name="body")(x)
        mean = _dense(self.size, 0.01, "mean")(x)
        if not self.has_spread:
            return mean
        return mean, Dense(self.size, "float32", nn.initializers.zeros, name="spread")(x)


@dataclasses.dataclass(frozen=True)
class Network:
    """A module as two plain functions of its parameters."""

    module: nn.Module

    def init(self, key: jax.Array, *inputs: Any) -> Any:
        """The parameters for inputs like these."""
        return self.module.init(key, *inputs).get("params", {})

    def __call__(self, params: Any, *inputs: Any) -> Any:
        return self.module.apply({"params": params}, *inputs)


def _dense(size: int, gain: float, name: str, precision: Precision = "float32") -> Dense:
    return Dense(size, precision, nn.initializers.orthogonal(gain), name=name)


def centre_tap(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The delta-orthogonal kernel of Xiao et al. 2018."""
    centre = nn.initializers.orthogonal(math.sqrt(2))(key, shape[2:])
    return jnp.zeros(shape).at[shape[0] // 2, shape[1] // 2].set(centre)
