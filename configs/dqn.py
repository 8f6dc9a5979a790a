"""DQN (Mnih et al. 2015), as CORRO uses it to collect on the grid (Yuan and Lu 2022).

`paper` has CORRO's settings, and `accelerator` arranges the run for a GPU or TPU. Without a
variant, the devices choose between the two. The other variants are `cpu` and `debug`.
"""

from typing import Any

from jaxwm import Config
from jaxwm.agents.dqn import DQNConfig
from jaxwm.configs import sac

PUBLISHED = {
    "env.name": "meta/grid",
    "env.observation": "state",
    "steps": 12_750,
    "eval_every": 12_750,
    "replay.capacity": 100_000,
    "schedule.random_steps": 250,
    "schedule.every": 125,
    "schedule.updates": 200,
    "schedule.batch_size": 256,
    "agent.exploration": 0.0,
    "agent.critic.hidden": (16, 16),
    "agent.critic.target_period": 1,
}

CPU = {
    "steps": 3000,
    "eval_every": 3000,
    "schedule.updates": 60,
    "schedule.batch_size": 64,
    "agent.discount": 0.9,
    "agent.exploration": 0.1,
    "agent.exploration_updates": 1300,
    "agent.critic.hidden": (32, 32),
    "agent.critic.target_rate": 0.05,
    "agent.critic.optimiser.learning_rate": 5e-3,
}

DEBUG = {**sac.DEBUG, "env.name": "meta/grid", "agent.exploration_updates": 20}

VARIANTS: dict[str, dict[str, Any]] = {"accelerator": sac.ACCELERATOR, "cpu": CPU, "debug": DEBUG}


def get_config(variant: str = "") -> Config:
    """A variant lists only what it changes."""
    return Config(DQNConfig()).preset(PUBLISHED).variant(variant, VARIANTS).with_defaults()
