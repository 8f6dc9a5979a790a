"""Makes the tasks of the optional gymnasium-robotics work with current MuJoCo."""

import functools
import importlib
import sys
from typing import Any, SupportsFloat

import gymnasium
import numpy as np


def mend_if_loaded() -> None:
    """Replaces gymnasium-robotics' four accessors of joints, if it has been imported.

    As of 1.4.2 they assert that one of two MuJoCo enums equals a NumPy integer, which none does.
    """
    if "gymnasium_robotics" in sys.modules:
        utils = importlib.import_module("gymnasium_robotics.utils.mujoco_utils")
        for field in ("qpos", "qvel"):
            setattr(utils, f"get_joint_{field}", functools.partial(_get, field))
            setattr(utils, f"set_joint_{field}", functools.partial(_set, field))


def _get(field: str, _model: object, data: Any, name: str) -> np.ndarray:
    return getattr(data.joint(name), field).copy()


def _set(field: str, _model: object, data: Any, name: str, value: np.ndarray) -> None:
    getattr(data.joint(name), field)[:] = value


class Kitchen(gymnasium.Wrapper):
    """Franka Kitchen with the state alone, as in D4RL's files. It succeeds once no task is left."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space = env.observation_space["observation"]

    def reset(self, **options: Any) -> tuple[np.ndarray, dict]:
        observation, info = self.env.reset(**options)
        return observation["observation"], info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        success = len(info["episode_task_completions"]) == len(observation["desired_goal"])
        return observation["observation"], reward, terminated, truncated, {"success": success}
