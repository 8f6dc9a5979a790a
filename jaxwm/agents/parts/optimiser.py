"""Adam with clipping, warm-up and decay."""

import dataclasses
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import optax

from jaxwm.key_rules import RESUMABLE, Needs
from jaxwm.settings import Fraction, NonNegative, Range, Updates

_IF_DECAYING = Needs("decay_updates")


@dataclasses.dataclass(frozen=True)
class OptimiserConfig:
    """An optimiser's settings. Periods count the agent's updates, even those that skip it."""

    # The peak learning rate.
    learning_rate: Annotated[NonNegative, RESUMABLE] = 3e-4
    # Adam's decay of the mean gradient.
    beta1: Annotated[float, Range(0, 0.9999)] = 0.9
    # Adam's epsilon.
    epsilon: Annotated[float, Range(1e-30)] = 1e-8
    # The largest global norm of a gradient.
    clip: Annotated[Annotated[float, Range(1e-30)] | None, RESUMABLE] = None
    # Updates over which the learning rate rises linearly to its peak.
    warmup_updates: Updates = 0
    # The curve along which the learning rate falls.
    decay: Annotated[Literal["cosine", "linear", "halving"], RESUMABLE, _IF_DECAYING] = "cosine"
    # Updates over which the learning rate falls, or between its halvings. 0 keeps it constant.
    decay_updates: Annotated[Updates, RESUMABLE] = 0
    # The share of its peak below which the learning rate never falls.
    final_fraction: Annotated[Fraction, RESUMABLE, _IF_DECAYING] = 0.0

    def rate(self, done: jax.Array | int) -> jax.Array:
        """The learning rate after `done` updates."""
        rate = self.learning_rate * jnp.minimum((done + 1) / max(self.warmup_updates, 1), 1)
        period = self.decay_updates
        final = self.final_fraction
        if not period:
            return rate
        if self.decay == "halving":
            return rate * jnp.maximum(0.5 ** (done // period), final)
        if self.decay == "linear":
            return rate * optax.linear_schedule(1, final, period)(done)
        return rate * optax.cosine_decay_schedule(1, period, final)(done)

    def has_stopped(self, done: int) -> bool:
        """Whether the rate has decayed to zero after `done` updates."""
        reaches_zero = self.decay != "halving" and self.final_fraction == 0
        return reaches_zero and 0 < self.decay_updates <= done

    def direction(self) -> optax.GradientTransformation:
        """Clipping and Adam, before the learning rate."""
        clip = optax.clip_by_global_norm(self.clip) if self.clip else optax.identity()
        return optax.chain(clip, optax.scale_by_adam(self.beta1, eps=self.epsilon))
