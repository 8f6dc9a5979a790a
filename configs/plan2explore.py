"""Plan2Explore (Sekar et al. 2020), on DreamerV3's model and with its settings.

`paper` has the settings of DreamerV3's authors, and `accelerator` arranges the run for a GPU or
TPU. Without a variant, the devices choose between the two. The other variants are `cpu` and
`debug`.
"""

from typing import Any

from jaxwm import Config
from jaxwm.agents.plan2explore import Plan2ExploreConfig
from jaxwm.configs import dreamer

SPARSE = {"env.name": "dmc/cartpole-swingup_sparse"}
MOUNTAIN_CAR = "gym/MountainCarContinuous-v0"
CPU = {"env.name": MOUNTAIN_CAR, "agent.ensemble.members": 5, "agent.ensemble.hidden": (64,)}
# Only the hilltop pays, and random actions almost never reach it in so short an episode.
CPU_MOUNTAIN_CAR = {
    "env.action_repeat": 4,
    "env.time_limit": 200,
    "steps": 24_000,
    "eval_every": 6000,
}
CPU_OTHER_TASK = {"env.time_limit": None}
DEBUG = {"env.name": "gym/Pendulum-v1", "agent.ensemble.members": 2, "agent.fine_tune_steps": 20}

VARIANTS: dict[str, dict[str, Any]] = {
    "accelerator": dreamer.ACCELERATOR,
    "cpu": dreamer.CPU | CPU,
    "debug": dreamer.DEBUG | DEBUG,
}


def task_defaults(config: Config, variant: str) -> dict[str, Any]:
    """DreamerV3's, and on a CPU those of the mountain car."""
    defaults = dreamer.task_defaults(config, variant)
    if variant != "cpu":
        return defaults
    return defaults | (CPU_MOUNTAIN_CAR if config.env.name == MOUNTAIN_CAR else CPU_OTHER_TASK)


def get_config(variant: str = "") -> Config:
    """A variant lists only what it changes."""
    config = Config(Plan2ExploreConfig()).preset(dreamer.PUBLISHED | SPARSE)
    config = config.variant(variant, VARIANTS)
    return config.with_defaults(lambda config: task_defaults(config, variant))
