"""Gymnasium's Pendulum-v1, written in JAX."""

from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp

MAX_TORQUE, MAX_SPIN, GRAVITY, SECONDS = 2.0, 8.0, 10.0, 0.05


class State(NamedTuple):
    """The angle is zero when the pendulum is upright."""

    angle: jax.Array
    obs: jax.Array  # The angle's cosine and sine, and the spin.
    reward: jax.Array
    done: bool = False


class Pendulum:
    """A uniform rod of unit mass and length. Its episodes have 200 steps."""

    action_space = gymnasium.spaces.Box(-MAX_TORQUE, MAX_TORQUE, (1,))

    def reset(self, key: jax.Array) -> State:
        angle, spin = jax.random.uniform(key, (2,), minval=-1) * jnp.array([jnp.pi, 1])
        return _state(angle, spin, jnp.zeros(()))

    def step(self, state: State, action: jax.Array) -> State:
        torque, spin = action[0], state.obs[2]
        tilt = (state.angle + jnp.pi) % (2 * jnp.pi) - jnp.pi
        cost = tilt**2 + 0.1 * spin**2 + 0.001 * torque**2
        spin += (1.5 * GRAVITY * jnp.sin(state.angle) + 3 * torque) * SECONDS
        spin = jnp.clip(spin, -MAX_SPIN, MAX_SPIN)
        return _state(state.angle + spin * SECONDS, spin, -cost)


def _state(angle: jax.Array, spin: jax.Array, reward: jax.Array) -> State:
    return State(angle, jnp.stack([jnp.cos(angle), jnp.sin(angle), spin]), reward)
