"""Your own environment in JAX: CartPole, with the equations of Barto et al. 1983.

    jaxwm train --config ppo:on_device --config.env.name=examples.jax_env:CartPole \\
        --config.env.time_limit=500

Write it for one copy. jaxwm batches it, resets it, and ends its episodes at `env.time_limit`.
"""

from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp

GRAVITY, CART_MASS, POLE_MASS, HALF_LENGTH, FORCE, SECONDS = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
MAX_POSITION, MAX_ANGLE = 2.4, jnp.pi / 15


class State(NamedTuple):
    """Any pytree with these three fields will do. A random environment also keeps a key in it."""

    obs: jax.Array  # The cart's position and speed, and the pole's angle and spin.
    reward: jax.Array
    done: jax.Array  # Termination alone, and never a time limit.


class CartPole:
    """Push the cart left or right, to keep the pole up."""

    action_space = gymnasium.spaces.Discrete(2)  # Or `action_size = N`, for actions in [-1, 1].

    def reset(self, key: jax.Array) -> State:
        obs = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
        return State(obs, jnp.zeros(()), jnp.array(False))

    def step(self, state: State, action: jax.Array) -> State:
        _, speed, angle, spin = state.obs
        sin, cos, mass = jnp.sin(angle), jnp.cos(angle), CART_MASS + POLE_MASS
        push = (FORCE * (2 * action - 1) + POLE_MASS * HALF_LENGTH * spin**2 * sin) / mass
        turn = (GRAVITY * sin - cos * push) / (HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / mass))
        acceleration = push - POLE_MASS * HALF_LENGTH * turn * cos / mass
        obs = state.obs + SECONDS * jnp.stack([speed, acceleration, spin, turn])
        has_fallen = (jnp.abs(obs[0]) > MAX_POSITION) | (jnp.abs(obs[2]) > MAX_ANGLE)
        return State(obs, jnp.ones(()), has_fallen)
