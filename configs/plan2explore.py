"""Plan2Explore (Sekar et al. 2020), on DreamerV3's model and with its settings.

Variants: none for those of DreamerV3's authors, `accelerator`, `cpu` and `debug`.
"""

from typing import Any

from jaxwm import Config
from jaxwm.agents.plan2explore import Plan2ExploreConfig
from jaxwm.configs import dreamer

SPARSE = {"env.name": "dmc/cartpole-swingup_sparse"}
CPU = {"agent.ensemble.members": 5, "agent.ensemble.hidden": (64,)}
DEBUG = {"env.name": "gym/Pendulum-v1", "agent.ensemble.members": 2, "agent.fine_tune_steps": 20}

VARIANTS: dict[str, dict[str, Any]] = {
    "accelerator": dreamer.ACCELERATOR,
    "cpu": dreamer.CPU | SPARSE | CPU,
    "debug": dreamer.DEBUG | DEBUG,
}


def get_config(variant: str = "") -> Config:
    """A variant lists only what it changes."""
    config = Config(Plan2ExploreConfig()).preset(dreamer.PUBLISHED | SPARSE)
    config = config.variant(variant, VARIANTS)
    return config.with_defaults(lambda config: dreamer.task_defaults(config, variant))
