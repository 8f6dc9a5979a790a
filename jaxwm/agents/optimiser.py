"""Adam with clipping, warm-up and decay."""

import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp
import optax

from jaxwm.settings import Fraction, Natural, NonNegative, Range


@dataclasses.dataclass(frozen=True)
class OptimiserConfig:
    """The defaults are PlaNet's."""

    # The peak learning rate.
    learning_rate: NonNegative = 1e-3
    # Adam's epsilon.
    epsilon: Annotated[float, Range(1e-30)] = 1e-4
    # The largest global norm of a gradient.
    clip: Annotated[float, Range(1e-30)] = 1000.0
    # Updates over which the rate rises linearly to its peak.
    warmup_updates: Natural = 0
    # Updates over which the rate falls along a cosine. 0 keeps it constant.
    decay_updates: Natural = 0
    # The share of the peak that is left after the decay.
    final_fraction: Fraction = 0.1

    def rate(self, done: jax.Array | int) -> jax.Array:
        """The learning rate after `done` updates."""
        rate = self.learning_rate * jnp.minimum((done + 1) / max(self.warmup_updates, 1), 1)
        if self.decay_updates:
            rate *= optax.cosine_decay_schedule(1, self.decay_updates, self.final_fraction)(done)
        return rate

    def has_stopped(self, done: int) -> bool:
        """Whether the rate has decayed to zero after `done` updates."""
        return 0 < self.decay_updates <= done and self.final_fraction == 0

    def build(self) -> optax.GradientTransformation:
        """The optimiser."""
        return optax.chain(
            optax.clip_by_global_norm(self.clip), optax.adam(self.rate, eps=self.epsilon)
        )
