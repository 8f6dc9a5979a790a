"""From a context, a few episodes of one task, to that task's embedding."""

from typing import NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxwm.models.layers import MLP, Dense, Precision, Style

_VARIANCE_RANGE = (0.1, 10.0)


class Context(NamedTuple):
    """T steps of each of B tasks."""

    obs: jax.Array  # [B, T, S].
    action: jax.Array  # [B, T, A].
    reward: jax.Array  # [B, T, 1].
    next_obs: jax.Array  # [B, T, S].
    is_terminal: jax.Array  # [B, T, 1].
    valid: jax.Array  # [B, T] bool: false for padding, wherever it lies.


class PooledEncoder(nn.Module):
    """The mean of each step's code, [B, size], in (-1, 1). The order of steps does not matter."""

    hidden: int
    size: int
    is_stochastic: bool
    precision: Precision = "float32"

    @nn.compact
    def __call__(self, context: Context, noise: jax.Array) -> jax.Array:
        """`noise`, [B, T, size], is standard normal, or zero."""
        steps = jnp.concatenate(context[:-1], -1)
        body = MLP((self.hidden,), self.hidden, Style(precision=self.precision), name="body")
        hidden = nn.relu(body(steps))
        # Observations are not normalised, and a usual last layer would start with the tanh flat.
        codes = Dense(self.size, nn.initializers.normal(2e-3), name="codes")(hidden)
        chex.assert_equal_shape([codes, noise])
        if self.is_stochastic:
            log_variance = self.param("log_variance", nn.initializers.zeros, (self.size,))
            codes += jnp.sqrt(jnp.clip(jnp.exp(log_variance), *_VARIANCE_RANGE)) * noise
        valid = context.valid[..., None]
        return jnp.sum(valid * jnp.tanh(codes), 1) / jnp.maximum(valid.sum(1), 1)


class RecurrentEncoder(nn.Module):
    """A GRU's summary, [B, size], after it has read the episodes back to back."""

    hidden: int
    size: int
    input_size: int

    @nn.compact
    def __call__(self, context: Context, noise: jax.Array) -> jax.Array:
        """Ignores `noise`, which only the pooled encoder adds."""
        inputs = {"now": context.obs, "action": context.action, "reward": context.reward}
        parts = [nn.relu(Dense(self.input_size, name=name)(x)) for name, x in inputs.items()]

        def step(cell: nn.GRUCell, memory: jax.Array, x: jax.Array, valid: jax.Array) -> tuple:
            return jnp.where(valid[:, None], cell(memory, x)[0], memory), None

        scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False}, in_axes=1)
        cell = nn.GRUCell(self.hidden, name="cell")
        start = jnp.zeros((len(noise), self.hidden))
        memory, _ = scan(cell, start, jnp.concatenate(parts, -1), context.valid)
        return Dense(self.size, name="out")(memory)
