"""Dense building blocks, and the choices that all of an agent's networks share."""

import dataclasses
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer

from jaxwm.maths import mixed

Activation = Literal["relu", "elu", "silu", "tanh"]
Precision = Literal["float32", "bfloat16"]

# TensorFlow's default, and so the official PlaNet's.
glorot = nn.initializers.glorot_uniform()
# PyTorch's for LayerNorm. Flax's is ten times smaller.
NORM_EPSILON = 1e-5


class Dense(nn.Module):
    """A linear layer with float32 parameters: [..., D] to [..., size] in `precision`."""

    size: int
    precision: Precision
    kernel_init: Initializer
    bias_init: Initializer = nn.initializers.zeros
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.size))
        bias = self.param("bias", self.bias_init, (self.size,)) if self.use_bias else None
        return mixed.affine(x.astype(self.precision), kernel, bias)


@dataclasses.dataclass(frozen=True)
class Style:
    """The activation, and the type in which layers compute. Parameters are always float32."""

    activation: Activation = "relu"
    precision: Precision = "float32"
    is_orthogonal: bool = False  # How dense kernels start.

    def activate(self, x: jax.Array) -> jax.Array:
        """Applies the activation."""
        return getattr(nn, self.activation)(x)

    def dense(self, size: int, name: str | None, **options: Any) -> Dense:
        """A linear layer."""
        start = nn.initializers.orthogonal() if self.is_orthogonal else glorot
        return Dense(size, self.precision, start, name=name, **options)


def standardise(x: jax.Array) -> jax.Array:
    """LayerNorm with no scale or bias, in float32."""
    return nn.standardize(x.astype(jnp.float32), epsilon=NORM_EPSILON)


class MLP(nn.Module):
    """Activated hidden layers, then a linear one: [..., D] to float32 [..., size]."""

    hidden: tuple[int, ...]
    size: int
    style: Style

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for index, width in enumerate(self.hidden):
            x = self.style.activate(self.style.dense(width, f"hidden{index}")(x))
        return self.style.dense(self.size, "out")(x).astype(jnp.float32)
