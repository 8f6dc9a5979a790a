"""The dense layer and the MLP from which the networks are built, and ensembles of them."""

import dataclasses
import math
from typing import Any, Literal

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer

from jaxwm.aliases import Params, PyTree
from jaxwm.backend import layers
from jaxwm.nn.distributions import Gaussian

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
        return layers.affine(x.astype(self.precision), kernel, bias)


class LayerNorm(nn.Module):
    """Flax's layer and parameters, in the form that suits the device. The result is float32."""

    epsilon: float = 1e-6

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return layers.normalised(x, scale, bias, self.epsilon)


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
                x = LayerNorm(name=f"norm{index}")(x)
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


# Gaussian networks that run as one batched computation (Chua et al. 2018).

_LOG_VARIANCE_BOUNDS = {"low": -10.0, "high": 0.5}


class GaussianEnsemble(nn.Module):
    """Each member's own inputs, [M, B, D], to its Gaussians, [M, B, size].

    Every parameter has the members on its first axis, so indexing them all picks members. The
    log-variance is held softly between two bounds, which are learned too.
    """

    hidden: tuple[int, ...]
    size: int
    activation: Activation
    precision: Precision = "float32"  # Of the hidden layers.

    @nn.compact
    def __call__(self, x: jax.Array) -> Gaussian:
        chex.assert_rank(x, 3)
        for index, width in enumerate(self.hidden):
            x = self._linear(x.astype(self.precision), width, f"hidden{index}")
            x = getattr(nn, self.activation)(x)
        mean, raw = jnp.split(self._linear(x.astype(jnp.float32), 2 * self.size, "out"), 2, -1)
        low, high = (
            self.param(name, nn.initializers.constant(bound), (len(x), 1, self.size))
            for name, bound in _LOG_VARIANCE_BOUNDS.items()
        )
        # The paper's exp(low + softplus(high - softplus(high - raw) - low)), without logarithms.
        return Gaussian(mean, jnp.sqrt(jnp.exp(low) + jnp.exp(high) * nn.sigmoid(raw - high)))

    def _linear(self, x: jax.Array, size: int, name: str) -> jax.Array:
        members, _, inputs = x.shape
        initialiser = nn.initializers.truncated_normal(1 / math.sqrt(inputs))
        kernel = self.param(f"{name}_kernel", initialiser, (members, inputs, size))
        bias = self.param(f"{name}_bias", nn.initializers.zeros, (members, 1, size))
        return layers.affine_each(x, kernel, bias[:, 0])


def ensemble_members(params: Params, indices: jax.Array) -> Params:
    """The parameters of a smaller ensemble."""
    return jax.tree.map(lambda x: x[indices], params)


def reset_outputs(params: Params, mask: jax.Array) -> Params:
    """The parameters, with the outputs that `mask`, [size], marks back at a wide zero."""
    both = jnp.tile(mask, 2)  # Each output has a mean and a log-variance.
    last = {name: jnp.where(both, 0, params[name]) for name in ("out_kernel", "out_bias")}
    bounds = {name: jnp.where(mask, x, params[name]) for name, x in _LOG_VARIANCE_BOUNDS.items()}
    return params | last | bounds


def twice_nll(predicted: Gaussian, targets: jax.Array) -> jax.Array:
    """Twice the negative log-density of each entry, less a constant."""
    return ((predicted.mean - targets) / predicted.std) ** 2 + 2 * jnp.log(predicted.std)


def bound_penalty(params: Params) -> jax.Array:
    """The loss that draws the log-variance's bounds together, summed over members and outputs."""
    return 0.01 * jnp.sum(params["high"] - params["low"])


def disagreement(means: jax.Array) -> jax.Array:
    """The members' mean distance from their average prediction: [M, B, size] to [B]."""
    return jnp.linalg.norm(means - means.mean(0), axis=-1).mean(0)
