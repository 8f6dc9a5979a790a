"""Actors and critics over features, and the convolutions that make features of frames.

The pixel networks are those of SAC+AE (Yarats et al. 2021).
"""

import dataclasses
import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxwm.models.convolution import Form, choose_form
from jaxwm.models.layers import Activation
from jaxwm.settings import Count

_STRIDES = (2, 1, 1, 1)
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
    hidden: tuple[Count, ...] = (256, 256)
    # The activation of each.
    activation: Activation = "relu"
    # Puts LayerNorm before each activation.
    layer_norm: bool = False


class Trunk(nn.Module):
    """Images in [0, 1], [B, H, W, C], through as many of four 3x3 convolutions as fit."""

    channels: int
    convolution: Form

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        form = choose_form(self.convolution)
        x, side, inputs = form.enter(images), min(images.shape[1:3]), images.shape[3]
        for layer, stride in enumerate(_STRIDES):
            if side >= 3:
                kernel = self.param(f"kernel{layer}", _centre_tap, (3, 3, inputs, self.channels))
                bias = self.param(f"bias{layer}", nn.initializers.zeros, (self.channels,))
                x = nn.relu(form.convolve(x, kernel, bias, stride))
                side, inputs = (side - 3) // stride + 1, self.channels
        return form.leave(x)


class Join(nn.Module):
    """Features, and an action if there is one, [B, A], as one vector, [B, X].

    With an action, the absorbing state is all zeros but for a last entry of 1.
    """

    @nn.compact
    def __call__(self, features: Features, action: jax.Array | None = None) -> jax.Array:
        parts = [features.vector]
        for index, maps in enumerate(features.maps):
            x = _dense(_PROJECTION, 1, f"projection{index}")(maps.reshape(len(maps), -1))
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

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for index, width in enumerate(self.config.hidden):
            x = _dense(width, self.gain, f"hidden{index}")(x)
            x = nn.LayerNorm(name=f"norm{index}")(x) if self.config.layer_norm else x
            x = getattr(nn, self.config.activation)(x)
        return x


class Scalar(nn.Module):
    """[B, X] to [B]."""

    config: NetworkConfig
    gain: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return _dense(1, 1, "out")(Body(self.config, self.gain, name="body")(x))[:, 0]


class Critics(nn.Module):
    """`count` values, [count, B], of features alone or with an action."""

    config: NetworkConfig
    count: int = 1
    gain: float = 1.0

    @nn.compact
    def __call__(self, features: Features, action: jax.Array | None = None) -> jax.Array:
        x = Join(name="join")(features, action)
        heads = (Scalar(self.config, self.gain, name=f"head{i}") for i in range(self.count))
        return jnp.stack([head(x) for head in heads])


class Actor(nn.Module):
    """The mean or logits of an action, [B, size], and with `has_spread` a second such output.

    Every agent's actor is this one, so that weights cloned by BC fit any of them. The spread starts
    at zero for all inputs, whatever the weights before it.
    """

    config: NetworkConfig
    size: int
    has_spread: bool = False
    gain: float = 1.0

    @nn.compact
    def __call__(self, features: Features) -> Any:
        x = Body(self.config, self.gain, name="body")(Join(name="join")(features))
        mean = _dense(self.size, 0.01, "mean")(x)
        if not self.has_spread:
            return mean
        return mean, nn.Dense(self.size, kernel_init=nn.initializers.zeros, name="spread")(x)


@dataclasses.dataclass(frozen=True)
class Network:
    """A module as two plain functions of its parameters."""

    module: nn.Module

    def init(self, key: jax.Array, *inputs: Any) -> Any:
        """The parameters for inputs like these."""
        return self.module.init(key, *inputs).get("params", {})

    def __call__(self, params: Any, *inputs: Any) -> Any:
        return self.module.apply({"params": params}, *inputs)


def _dense(size: int, gain: float, name: str) -> nn.Dense:
    return nn.Dense(size, kernel_init=nn.initializers.orthogonal(gain), name=name)


def _centre_tap(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The delta-orthogonal kernel of Xiao et al. 2018."""
    return jnp.zeros(shape).at[1, 1].set(nn.initializers.orthogonal(math.sqrt(2))(key, shape[2:]))
