"""The dense layer and the MLP from which the networks are built."""

import dataclasses
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer

from jaxwm.aliases import Params, PyTree
from jaxwm.maths import mixed

Activation = Literal["relu", "elu", "silu", "tanh"]
Precision = Literal["float32", "bfloat16"]

# TensorFlow's default, and so the official PlaNet's.
glorot = nn.initializers.glorot_uniform()
# PyTorch's for LayerNorm. Flax's is ten times smaller.
NORM_EPSILON = 1e-5


@dataclasses.dataclass(frozen=True)
class Network:
    """A module as two plain functions of its parameters."""

    module: nn.Module

    def init(self, key: jax.Array, *inputs: PyTree) -> Params:
        """The parameters for inputs like these."""
        return self.module.init(key, *inputs).get("params", {})

    def __call__(self, params: Params, *inputs: PyTree, method: str | None = None) -> PyTree:
        return self.module.apply({"params": params}, *inputs, method=method)


class Dense(nn.Module):
    """A linear layer with float32 parameters: [..., D] to [..., size] in `precision`."""

    size: int
    kernel_init: Initializer = nn.initializers.lecun_normal()
    precision: Precision = "float32"
    bias_init: Initializer = nn.initializers.zeros
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.size))
        bias = self.param("bias", self.bias_init, (self.size,)) if self.use_bias else None
        return mixed.affine(x.astype(self.precision), kernel, bias)


@dataclasses.dataclass(frozen=True)
class Style:
    """The choices that the layers of a network share. Parameters are always float32."""

    activation: Activation = "relu"
    precision: Precision = "float32"
    gain: float | None = None  # Kernels start orthogonal with this gain, or else as Glorot's.
    layer_norm: bool = False  # Before each activation of `hidden_layers`.

    def activate(self, x: jax.Array) -> jax.Array:
        """Applies the activation."""
        return getattr(nn, self.activation)(x)

    def dense(self, size: int, name: str | None, **options: Any) -> Dense:
        """A linear layer."""
        start = glorot if self.gain is None else nn.initializers.orthogonal(self.gain)
        return Dense(size, start, self.precision, name=name, **options)

    def hidden_layers(self, x: jax.Array, widths: tuple[int, ...]) -> jax.Array:
        """Applies activated layers, whose parameters belong to the calling module."""
        for index, width in enumerate(widths):
            x = self.dense(width, f"hidden{index}")(x)
            if self.layer_norm:
                x = nn.LayerNorm(name=f"norm{index}")(x)
            x = self.activate(x)
        return x


class MLP(nn.Module):
    """Activated hidden layers, then if there is a `size` a linear one to float32 [..., size]."""

    hidden: tuple[int, ...]
    size: int | None
    style: Style

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.style.hidden_layers(x, self.hidden)
        if self.size is None:
            return x
        return self.style.dense(self.size, "out")(x).astype(jnp.float32)


def standardise(x: jax.Array) -> jax.Array:
    """LayerNorm with no scale or bias, in float32."""
    return nn.standardize(x.astype(jnp.float32), epsilon=NORM_EPSILON)
