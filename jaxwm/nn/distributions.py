"""Diagonal Gaussians, their tanh, blocks of categorical variables, and two-hot bins."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.backend.layers import reshaped, unfused

_INSIDE = 0.999
# Leaves no probability, and unlike minus infinity gives no NaN in an entropy.
_MASKED = -1e9


class Gaussian(NamedTuple):
    """Independent normal variables along the last axis."""

    mean: jax.Array
    std: jax.Array

    def sample(self, noise: jax.Array) -> jax.Array:
        """The reparameterised sample for standard normal `noise` of the same shape."""
        chex.assert_equal_shape([self.mean, noise])
        return self.mean + self.std * noise

    def log_probability(self, x: jax.Array) -> jax.Array:
        """The log-density of `x`, [..., D], summed to [...]."""
        return jax.scipy.stats.norm.logpdf(x, self.mean, self.std).sum(-1)

    def entropy(self) -> jax.Array:
        """The entropy, summed over the last axis: [..., D] to [...]."""
        return jnp.sum(jnp.log(self.std) + 0.5 * np.log(2 * np.pi * np.e), -1)

    def mode(self) -> jax.Array:
        """The likeliest value."""
        return self.mean

    def kl(self, other: "Gaussian") -> jax.Array:
        """KL(self || other), summed over the last axis: [..., D] to [...]."""
        chex.assert_equal_shape([*self, *other])
        spread = (self.std**2 + (self.mean - other.mean) ** 2) / (2 * other.std**2)
        return jnp.sum(jnp.log(other.std / self.std) + spread - 0.5, axis=-1)

    def squashed_sample(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The tanh of `sample(noise)`, [..., D], and its log-density, [...].

        Both terms are written so that they stay exact when the deviation is tiny or the tanh
        saturates: log(1 - tanh(u)^2) = 2 (log 2 - u - softplus(-2u)).
        """
        u = self.sample(noise)
        normal = jax.scipy.stats.norm.logpdf(noise) - jnp.log(self.std)
        squash = 2 * (np.log(2) - u - jax.nn.softplus(-2 * u))
        return jnp.tanh(u), jnp.sum(normal - squash, -1)

    def squashed_log_probability(self, x: jax.Array) -> jax.Array:
        """The log-density, [...], of a tanh `x`, [..., D]. Its bounds count as just inside."""
        x = jnp.clip(x, -_INSIDE, _INSIDE)
        return self.log_probability(jnp.arctanh(x)) - jnp.log1p(-(x**2)).sum(-1)


class Categoricals(NamedTuple):
    """Independent choices, whose values are one-hot blocks side by side, [..., sum(counts)]."""

    log_probabilities: tuple[jax.Array, ...]

    @classmethod
    def from_logits(
        cls,
        logits: jax.Array,
        counts: tuple[int, ...],
        uniform: float = 0.0,
        mask: jax.Array | None = None,
    ) -> "Categoricals":
        """Splits `logits`, [..., sum(counts)], into a block per choice, mixed with `uniform`.

        A value whose flag in `mask`, [..., sum(counts)], is zero has no probability.
        """
        chex.assert_axis_dimension(logits, -1, sum(counts))
        if mask is not None:
            mixed = cls.from_logits(masked(logits, mask), counts, uniform)._joined()
            return cls.from_logits(masked(mixed, mask), counts)
        blocks = jnp.split(logits, np.cumsum(counts)[:-1], axis=-1)
        return cls(tuple(with_uniform(block, uniform) for block in blocks))

    def sample(self, noise: jax.Array) -> jax.Array:
        """The sample for standard Gumbel `noise`, [..., sum(counts)]."""
        counts = tuple(block.shape[-1] for block in self.log_probabilities)
        return Categoricals.from_logits(self._joined() + noise, counts).mode()

    def log_probability(self, x: jax.Array) -> jax.Array:
        """The log-probability of `x`, [..., sum(counts)], summed to [...]."""
        return jnp.sum(self._joined() * x, -1)

    def entropy(self) -> jax.Array:
        """The entropy, summed over the choices, [...]."""
        return -self.log_probability(jnp.exp(self._joined()))

    def mode(self) -> jax.Array:
        """The likeliest value."""
        blocks = [jax.nn.one_hot(x.argmax(-1), x.shape[-1]) for x in self.log_probabilities]
        return jnp.concatenate(blocks, -1)

    def _joined(self) -> jax.Array:
        return jnp.concatenate(self.log_probabilities, -1)


class OneHots(NamedTuple):
    """A discrete latent state: blocks of equal size, with flat values, [..., blocks * size]."""

    log_probabilities: jax.Array  # [..., blocks, size].

    @property
    def mean(self) -> jax.Array:
        """The probabilities."""
        return reshaped(jnp.exp(self.log_probabilities), *self.log_probabilities.shape[:-2], -1)

    def sample(self, noise: jax.Array) -> jax.Array:
        """The sample for standard normal `noise`. It has the gradient of the mean."""
        gumbel = reshaped(self._gumbel(noise), *self.log_probabilities.shape)
        scores = self.log_probabilities + gumbel
        chosen = reshaped(jax.nn.one_hot(scores.argmax(-1), scores.shape[-1]), *noise.shape)
        return chosen + (self.mean - jax.lax.stop_gradient(self.mean))

    def _gumbel(self, noise: jax.Array) -> jax.Array:
        return as_gumbel(noise)

    def entropy(self) -> jax.Array:
        """The entropy, summed over the blocks, [...]."""
        return -jnp.sum(jnp.exp(self.log_probabilities) * self.log_probabilities, (-2, -1))

    def kl(self, other: "OneHots") -> jax.Array:
        """KL(self || other), summed over the blocks, [...]."""
        log_p = self.log_probabilities
        return jnp.sum(jnp.exp(log_p) * (log_p - other.log_probabilities), (-2, -1))


class GumbelOneHots(OneHots):
    """`OneHots` whose noise is standard Gumbel already, which costs less. Zeros give the mode."""

    def _gumbel(self, noise: jax.Array) -> jax.Array:
        return noise


def masked(scores: jax.Array, mask: jax.Array | None) -> jax.Array:
    """`scores`, [..., A], of which those with a zero in `mask` lose to all the others."""
    return scores if mask is None else jnp.where(mask > 0, scores, _MASKED)


def with_uniform(logits: jax.Array, share: float) -> jax.Array:
    """The log-probabilities, [..., C], of a softmax that is mixed with a uniform `share`."""
    if not share:
        return jax.nn.log_softmax(logits)
    return jnp.log((1 - share) * unfused(jax.nn.softmax(logits)) + share / logits.shape[-1])


def as_gumbel(noise: jax.Array) -> jax.Array:
    """Standard Gumbel noise with the same ranks as standard normal `noise`."""
    return -jnp.log(-jax.scipy.special.log_ndtr(jnp.clip(noise, -5, 5)))


def draw_each(draw: Callable[..., jax.Array], keys: jax.Array, size: int) -> jax.Array:
    """Noise, [N, size], from a function of `jax.random` and one key per row, [N]."""
    return jax.vmap(lambda key: draw(key, (size,)))(keys)


# Regression as classification over bins that are evenly spaced in symlog (Hafner et al. 2023).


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
