"""Regression as classification over bins that are evenly spaced in symlog (Hafner et al. 2023)."""

import dataclasses

import chex
import jax
import jax.numpy as jnp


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
