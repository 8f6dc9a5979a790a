"""Discounted sums along consecutive steps. Index t is the step from state t to the next."""

import chex
import jax
import jax.numpy as jnp


def advantages(
    reward: jax.Array,
    value: jax.Array,
    next_value: jax.Array,
    is_terminal: jax.Array,
    is_last: jax.Array,
    discount: float,
    smoothing: float,
) -> jax.Array:
    """Generalised advantage estimates (Schulman et al. 2016). All arrays are [T].

        delta_t = r_t + discount (1 - terminal_t) V(s'_t) - V(s_t)
        A_t = delta_t + discount smoothing (1 - last_t) A_{t+1}

    A time limit ends the sum but still bootstraps, from the episode's real last observation.
    """
    chex.assert_rank(reward, 1)
    chex.assert_equal_shape([reward, value, next_value, is_terminal, is_last])
    errors = reward + discount * ~is_terminal * next_value - value
    return _accumulate(errors, discount * smoothing * ~(is_last | is_terminal), reverse=True)


def running_returns(reward: jax.Array, is_last: jax.Array, discount: float) -> jax.Array:
    """G_t = r_t + discount G_{t-1}, starting afresh after each last step. All are [T]."""
    chex.assert_equal_shape([reward, is_last])
    return _accumulate(reward, discount * ~jnp.roll(is_last, 1), reverse=False)


def _accumulate(values: jax.Array, carried: jax.Array, reverse: bool) -> jax.Array:
    def step(total: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        total = inputs[0] + inputs[1] * total
        return total, total

    return jax.lax.scan(step, jnp.zeros(()), (values, carried), reverse=reverse)[1]
