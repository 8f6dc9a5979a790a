"""Gaussian networks that run as one batched computation (Chua et al. 2018)."""

import math

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxwm.aliases import Params
from jaxwm.maths import mixed
from jaxwm.maths.distributions import Gaussian
from jaxwm.models.layers import Activation, Precision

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
        return jax.vmap(mixed.affine)(x, kernel, bias[:, 0])


def members(params: Params, indices: jax.Array) -> Params:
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
