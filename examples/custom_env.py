"""Your own environment: push a puck to a goal, seen through a camera and a few sensors.

    jaxwm train --config planet:cpu --config.env.name=examples.custom_env:make --config.steps=9000

Any function that returns a Gymnasium or dm_env environment will do. `env.options` become its
keyword arguments.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

SIDE = 16
GOALS = np.array([[-0.5, -0.5], [-0.5, 0.5], [0.5, -0.5], [0.5, 0.5]])


class Puck(gymnasium.Env):
    """The episode terminates if the puck leaves the table."""

    observation_space = spaces.Dict(
        {
            "camera": spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8),
            "sensors": spaces.Dict(
                {"position": spaces.Box(-2, 2, (2,), np.float64), "goal": spaces.Discrete(4)}
            ),
        }
    )
    # In the environment's own units. Agents see [-1, 1], and jaxwm converts.
    action_space = spaces.Box(-0.1, 0.1, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)  # Everything random comes from np_random, so episodes repeat.
        self._position = self.np_random.uniform(-0.5, 0.5, 2)
        self._goal = int(self.np_random.integers(4))
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        self._position = self._position + action
        reward = float(np.exp(-4 * np.sum((self._position - GOALS[self._goal]) ** 2)))
        fell_off = bool(np.abs(self._position).max() > 1)
        return self._observe(), reward, fell_off, False, {"speed": action}

    def _observe(self) -> dict[str, Any]:
        grid = np.moveaxis(np.indices((SIDE, SIDE)), 0, -1) * 2 / (SIDE - 1) - 1
        camera = np.zeros((SIDE, SIDE, 3), np.uint8)
        for channel, centre in enumerate((self._position, GOALS[self._goal])):
            camera[..., channel] = 255 * np.exp(-20 * np.sum((grid - centre) ** 2, -1))
        return {"camera": camera, "sensors": {"position": self._position, "goal": self._goal}}


def make(length: int = 30) -> gymnasium.Env:
    """The puck, with a time limit."""
    return gymnasium.wrappers.TimeLimit(Puck(), length)
