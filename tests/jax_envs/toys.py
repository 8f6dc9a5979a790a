"""One walk along a line, in JAX and in Gymnasium, and an agent that only remembers."""

import dataclasses
import types

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import jaxwm
from jaxwm.jax_envs.environment import reset_key

GOAL = 2.0
MOVES = spaces.Box(-0.5, 1.0, (1,))


class JaxWalk:
    """It ends at the goal. Below `abyss`, its physics fails. A reset leaves two fields as ints."""

    action_space = MOVES

    def __init__(self, abyss=-np.inf, camera=False, bad_starts=0):
        self.abyss, self.camera, self.bad_starts = abyss, camera, bad_starts

    def reset(self, key):
        position = jax.random.uniform(key)
        position = jnp.where(position < self.bad_starts, jnp.nan, position)
        extra = {"key": key, "empty": jnp.zeros((0, 3)), "position": position}
        metrics = {"success": 0, "speed_mean": 0.0}
        return {
            "obs": self.see(position),
            "reward": 0,
            "done": 0,
            "metrics": metrics,
            "info": extra,
        }

    def step(self, state, action):
        position = state["info"]["position"] + action[0]
        position = jnp.where(position < self.abyss, jnp.nan, position)
        # As in Playground, a failure also counts as done.
        done = (position > GOAL) | jnp.isnan(position)
        return {
            "obs": self.see(position),
            "reward": position / 4,
            "done": done.astype(float),
            "metrics": {"success": position > GOAL, "speed_mean": action[0]},
            "info": state["info"] | {"position": position},
        }

    def see(self, position):
        frame = jnp.zeros((3, 8, 9), np.uint8).at[1, 2].set(255 * (position > 1).astype(np.uint8))
        return {"x": position[None]} | ({"camera": frame} if self.camera else {})

    def render(self, state):
        return np.full((4, 4, 3), 255 * (state["info"]["position"] > 1), np.uint8)


class PhysicsError(Exception):
    pass


class HostWalk(gymnasium.Env):
    action_space = MOVES
    observation_space = spaces.Dict(
        {"x": spaces.Box(-np.inf, np.inf, (1,)), "camera": spaces.Box(0, 255, (3, 8, 9), np.uint8)}
    )

    def __init__(self, abyss, camera):
        self.abyss = abyss

    def reset(self, *, seed=None, options=None):
        self.position = np.float32(jax.random.uniform(reset_key(np.uint32(seed))))
        return self.see(), {}

    def step(self, action):
        self.position += action[0]
        if self.position < self.abyss:
            raise PhysicsError
        has_arrived = bool(self.position > GOAL)
        info = {"success": has_arrived, "speed_mean": action[0], "position": [self.position]}
        return self.see(), self.position / 4, has_arrived, False, info

    def see(self):
        frame = np.zeros((3, 8, 9), np.uint8)
        frame[1, 2] = 255 * (self.position > 1)
        return {"x": np.array([self.position]), "camera": frame}


class Clock:
    """Craftax's form: `done` is also true at the time limit. Action 1 ends the episode."""

    default_params = types.SimpleNamespace(max_timesteps=3)

    def action_space(self, params):
        return types.SimpleNamespace(n=2, shape=())

    def observation_space(self, params):
        return types.SimpleNamespace(low=0, high=9, shape=(2,))

    def reset_env(self, key, params):
        return jnp.zeros(2), jnp.int32(0)

    def step_env(self, key, time, action, params):
        done = (action == 1) | (time + 1 >= params.max_timesteps)
        observation = jnp.array([time + 1, jax.random.uniform(key)])
        return observation, time + 1, 1.0, done, {"discount": 1.0, "coins": 2}

    def step(self, key, state, action, params=None):
        raise AssertionError("this one resets by itself")


class GymnaxClock(Clock):
    default_params = types.SimpleNamespace(max_steps_in_episode=3, max_timesteps=100)

    def is_truncated(self, time, params):
        return time >= params.max_steps_in_episode


def gymnax_pair():
    return GymnaxClock(), GymnaxClock.default_params


@dataclasses.dataclass(frozen=True)
class DrifterConfig(jaxwm.AgentConfig):
    def build(self, spec):
        return Drifter()


class Drifter(jaxwm.Agent):
    """Acts on its key and its last action. An update counts itself, and the rows that it saw."""

    stored_extras = {"noise": (1,)}  # noqa: RUF012

    def init(self, key):
        return {"updates": jnp.zeros(()), "rows": jnp.zeros(())}

    def update(self, state, batch, key):
        rows = state["rows"] + batch.valid.sum()
        return {"updates": state["updates"] + 1, "rows": rows}, {"loss/made": state["updates"]}

    def initial_carry(self, count):
        return jnp.zeros((count, 1))

    def act(self, policy, carry, observation, key, explore):
        noise = jax.vmap(lambda key: jax.random.uniform(key, (1,), minval=-1))(key)
        # Each update changes the policy, so the rows show when it was made.
        action = jnp.clip(noise + carry / 4 + policy["updates"] % 4 / 16, -1, 1)
        return action, action, {"noise": noise, "own_reward": noise[:, 0]}
