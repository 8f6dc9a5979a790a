"""Makes the tasks of the optional gymnasium-robotics work with current MuJoCo."""

import importlib
import sys
from typing import Any

import gymnasium
import numpy as np


def mend_if_loaded() -> None:
    """Replaces its four accessors of joints.

    As of 1.4.2 they assert that one of two MuJoCo enums equals a NumPy integer, which none does.
    """
    if "gymnasium_robotics" in sys.modules:
        vars(importlib.import_module("gymnasium_robotics.utils.mujoco_utils")).update(
            get_joint_qpos=_get_position,
            get_joint_qvel=_get_velocity,
            set_joint_qpos=_set_position,
            set_joint_qvel=_set_velocity,
        )


def _get_position(_: Any, data: Any, name: str) -> np.ndarray:
    return data.joint(name).qpos.copy()


def _get_velocity(_: Any, data: Any, name: str) -> np.ndarray:
    return data.joint(name).qvel.copy()


def _set_position(_: Any, data: Any, name: str, value: Any) -> None:
    data.joint(name).qpos[:] = value


def _set_velocity(_: Any, data: Any, name: str, value: Any) -> None:
    data.joint(name).qvel[:] = value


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
