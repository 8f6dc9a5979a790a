"""Adroit and Kitchen, from the optional gymnasium-robotics."""

import importlib
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from jaxwm.errors import UserError


def register(name: str) -> None:
    """Makes its tasks known to Gymnasium, for the sake of the one that is named."""
    try:
        franka = importlib.import_module("gymnasium_robotics.envs.franka_kitchen.franka_env")
    except ImportError:
        raise UserError(f'{name} needs the robotics extra: pip install ".[robotics]"') from None
    # Its own reader, as of 1.4.2, asserts that a MuJoCo enum equals a NumPy integer. None does.
    vars(franka)["robot_get_obs"] = _arm_state


def _arm_state(_: Any, data: Any, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The positions and the velocities of the arm's joints, both [9]."""
    joints = [data.joint(name) for name in names if name.startswith("robot")]
    return np.concatenate([x.qpos for x in joints]), np.concatenate([x.qvel for x in joints])


class Kitchen(gymnasium.Wrapper):
    """Observes the state alone, as D4RL's files do, and succeeds once no task is left."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space = env.observation_space["observation"]

    def reset(self, **options: Any) -> tuple[Any, Any]:
        observation, info = self.env.reset(**options)
        return observation["observation"], info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Any]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        success = len(info["episode_task_completions"]) == len(observation["desired_goal"])
        return observation["observation"], reward, terminated, truncated, {"success": success}
