"""Regression as classification over bins that are evenly spaced in symlog (Hafner et al. 2023)."""

import dataclasses
import functools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np


def symlog(x: jax.Array) -> jax.Array:
    """Like the identity near zero, and like a logarithm far from it on either side."""
    return jnp.sign(x) * jnp.log1p(jnp.abs(x))


def symexp(x: jax.Array) -> jax.Array:
    """The inverse of `symlog`. Its gradient at zero is one, where `sign` would give zero."""
    sign = jnp.where(x < 0, -1, 1)
    return sign * jnp.expm1(sign * x)


@dataclasses.dataclass(frozen=True)
class TwoHot:
    """`count` bins from `-limit` to `limit`. Targets are split, and means taken, in symlog."""

    count: int
    limit: float

    def largest_reward(self, discount: float) -> float:
        """The reward whose return reaches the outermost bin. With no discount, in 10,000 steps."""
        return math.expm1(self.limit) * max(1 - discount, 1e-4)

    def encode(self, values: jax.Array) -> jax.Array:
        """Splits each of `values`, [...], between its two nearest bins: [..., count]."""
        clipped = jnp.clip(symlog(values), -self.limit, self.limit)
        place = (clipped / self.limit + 1) * (self.count - 1) / 2
        return jnp.maximum(1 - jnp.abs(place[..., None] - jnp.arange(self.count)), 0)

    def decode(self, logits: jax.Array) -> jax.Array:
        """The value, [...], that `logits`, [..., count], predict."""
        chex.assert_axis_dimension(logits, -1, self.count)
        centres = jnp.linspace(-self.limit, self.limit, self.count)
        return symexp(jnp.sum(jax.nn.softmax(logits) * centres, -1))

    def cross_entropy(self, logits: jax.Array, values: jax.Array) -> jax.Array:
        """The loss, [...], of `logits`, [..., count], for `values` that broadcast to [...]."""
        return -jnp.sum(self.encode(values) * jax.nn.log_softmax(logits), -1)


@dataclasses.dataclass(frozen=True)
class LinearTwoHot(TwoHot):
    """The same bins, but targets are split, and means taken, in their own units.

    Its prediction is therefore the expected value, and not the symexp of the expected symlog.
    """

    @functools.cached_property
    def centres(self) -> np.ndarray:
        """The value of each bin, [count]. They mirror each other exactly."""
        places = self.limit * np.arange(1 - self.count, self.count, 2) / (self.count - 1)
        return (np.sign(places) * np.expm1(np.abs(places))).astype(np.float32)

    def encode(self, values: jax.Array) -> jax.Array:
        centres = self.centres
        gaps = np.pad(np.diff(centres), 1, "edge")
        beyond = jnp.clip(values, centres[0], centres[-1])[..., None] - centres
        return jnp.maximum(1 + jnp.minimum(beyond / gaps[:-1], -beyond / gaps[1:]), 0)

    def decode(self, logits: jax.Array) -> jax.Array:
        chex.assert_axis_dimension(logits, -1, self.count)
        # The outer bins are huge, so each is set against its mirror image before anything is added.
        half = self.count // 2
        weights = jnp.exp(logits - logits.max(-1, keepdims=True))
        excess = weights[..., -half:] - weights[..., half - 1 :: -1]
        return jnp.sum(excess * self.centres[-half:], -1) / weights.sum(-1)
