"""A small simulator from a log, with no environment. `jaxwm fit` trains it.

Its sizes and its budget follow from the log. So `cpu` and `paper` change nothing, `accelerator`
only asks for a GPU or TPU, and `debug` compiles sooner.
"""

from typing import Any

from jaxwm import Config
from jaxwm.agents.sysid import SysIDConfig

USUAL = {
    "env.name": "none",
    "eval_every": 1_000_000,  # So only the finished model is scored.
    "checkpoint_every": 200,
    "log_every": 20,
    "schedule.updates_per_call": 1,
}

VARIANTS: dict[str, dict[str, Any]] = {
    "accelerator": {"device": "accelerator"},
    "cpu": {},
    "debug": {"quick_compile": True},
}


def get_config(variant: str = "") -> Config:
    """A variant lists only what it changes."""
    return Config(SysIDConfig()).preset(USUAL).variant(variant, VARIANTS).with_defaults()
