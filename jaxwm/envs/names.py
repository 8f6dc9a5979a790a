"""The names of the built-in environments, for telling a user which one was meant."""

import importlib

import gymnasium

from jaxwm import suggestions
from jaxwm.envs import plugins, rendering
from jaxwm.envs.families import FAMILIES
from jaxwm.errors import UserError, unknown


def dm_control_tasks() -> dict[str, tuple[str, str]]:
    """The domain and task of each dmc/ name. MuJoCo's back end must have been chosen."""
    suite = importlib.import_module("dm_control.suite")
    return {f"dmc/{domain}-{task}": (domain, task) for domain, task in suite.ALL_TASKS}


def of_no_form(name: str) -> UserError:
    """The error for an `env.name` that starts with no family, and names no factory."""
    rendering.choose_backend(required=False)
    known = [*dm_control_tasks(), *(f"meta/{family}" for family in FAMILIES)]
    known += [f"gym/{task_id}" for task_id in gymnasium.registry]
    if plugins.usual_for(name):
        known.append(f"gym/{name}")
    if suggestions.nearest(name, known):
        return unknown("env.name", name, known)
    return UserError(
        f"env.name {name!r} must look like 'dmc/cartpole-swingup', 'gym/Pendulum-v1', "
        "'atari/pong', 'meta/point-robot' or 'package.module:factory'"
    )
