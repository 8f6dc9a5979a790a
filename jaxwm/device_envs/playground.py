"""The control suite of MuJoCo Playground (Zakka et al. 2025)."""

import contextlib
import importlib.util
import io
from typing import Any

from jaxwm.envs.config import EnvConfig
from jaxwm.errors import UserError, unknown

# Playground's own wrappers read these, and its environments do not.
_OWN_KEYS = {"episode_length": "env.time_limit", "action_repeat": "env.action_repeat"}


def load(config: EnvConfig) -> Any:
    """The task that `config` names, on MuJoCo's JAX back end."""
    if not importlib.util.find_spec("mujoco_playground"):
        raise UserError('it needs the playground extra: pip install ".[playground]"')
    for option in sorted(config.options.keys() & _OWN_KEYS.keys()):
        raise UserError(f"env.options.{option} would do nothing; set {_OWN_KEYS[option]}")
    if config.options.get("impl", "jax") != "jax" or config.options.get("vision"):
        raise UserError("jaxwm runs Playground with impl=jax, and so without vision")
    # It prints notes on Warp, which would spoil the output of --json.
    with contextlib.redirect_stdout(io.StringIO()):
        suite = importlib.import_module("mujoco_playground").dm_control_suite
    if config.task not in suite.ALL_ENVS:
        raise unknown("env.name", config.name, [f"playground/{x}" for x in suite.ALL_ENVS])
    return suite.load(config.task, config_overrides={"impl": "jax", **config.options})
