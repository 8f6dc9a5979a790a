"""The packages that add tasks to Gymnasium when they are imported, and repairs to them."""

import functools
import importlib
import importlib.util
import inspect
import re
import sys
from typing import Any, NamedTuple, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from jaxwm.errors import UserError
from jaxwm.imports import import_object


class Plugin(NamedTuple):
    """A package that adds tasks to Gymnasium."""

    module: str
    extra: str  # Of jaxwm, which installs it.
    ids: str  # A regular expression for the start of its usual ids.


_ROBOTICS_IDS = r"Fetch|Hand(Reach|Manipulate)|AdroitHand|FrankaKitchen|(Point|Ant)Maze"
_PLUGINS = (
    Plugin("ale_py", "atari", r"ALE/|\w+NoFrameskip-"),
    Plugin("minigrid", "minigrid", r"MiniGrid-|BabyAI-"),
    Plugin("gymnasium_robotics", "robotics", _ROBOTICS_IDS),
)


gymnasium.register("TwoRooms-v0", "jaxwm.envs.two_rooms:TwoRooms", max_episode_steps=100)


def usual_for(task_id: str) -> list[Plugin]:
    """The plug-in whose ids look like this one, if there is one."""
    return [plugin for plugin in _PLUGINS if re.match(plugin.ids, task_id, re.IGNORECASE)]


def register(task_id: str) -> None:
    """Makes Gymnasium know the id, if a plug-in has it."""
    usual = usual_for(task_id)
    for plugin in usual or _PLUGINS:
        if task_id in gymnasium.registry:
            break
        if importlib.util.find_spec(plugin.module):
            importlib.import_module(plugin.module)
        elif usual:
            extra = plugin.extra
            raise UserError(f'gym/{task_id} needs the {extra} extra: pip install ".[{extra}]"')
    mend_robotics_if_loaded()


def registered(task: str) -> EnvSpec | None:
    """Gymnasium's record of "ID" or "module:ID". An id without a version means the newest."""
    module, _, task_id = task.rpartition(":")
    if module:
        import_object(f"{module}:__name__")
    register(task_id)
    known = gymnasium.registry.values()
    found = [spec for spec in known if task_id in (spec.id, spec.id.rpartition("-v")[0])]
    return max(found, key=lambda spec: spec.version or 0, default=None)


def registered_limit(task: str) -> int | None:
    """The time limit of a task, if Gymnasium knows one."""
    spec = registered(task)
    return spec.max_episode_steps if spec else None


def usual_options(task: str) -> dict[str, Any]:
    """The keyword arguments that a task has unless it is given others."""
    if not ((spec := registered(task)) and spec.entry_point):
        return {}
    entry = spec.entry_point
    parameters = inspect.signature(entry if callable(entry) else load_env_creator(entry)).parameters
    return {k: x.default for k, x in parameters.items() if x.default is not x.empty} | spec.kwargs


# Makes the tasks of the optional gymnasium-robotics work with current MuJoCo.


def mend_robotics_if_loaded() -> None:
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
