"""Proximal policy optimisation (Schulman et al. 2017).

Variants: none for CleanRL's published settings, `accelerator`, `cpu` and `debug`.
"""

from typing import Any

from jaxwm import Config
from jaxwm.agents.ppo import PPOConfig
from jaxwm.configs import sac

PUBLISHED = {
    "env.name": "gym/Hopper-v5",
    "env.observation": "state",
    "env.image_size": 100,
    "schedule.random_steps": 0,
    "schedule.every": 2048,
    "checkpoint_every": 50_000,
    "log_every": 2048,
    "agent.inputs.normalise": True,
}

ACCELERATOR = {**sac.ON_ACCELERATOR, "env.count": 8}

CPU = {"env.name": "gym/CartPole-v1", "eval_every": 25_000, "checkpoint_every": 25_000}

DEBUG = {
    **sac.TINY,
    "steps": 100,
    "schedule.every": 18,
    "agent.epochs": 2,
    "agent.minibatch": 6,
    "agent.critic.hidden": (8,),
}


def rollouts(config: Config) -> int:
    """About how many updates the run makes."""
    return max(config.steps // config.schedule.every, 1)


def get_config(variant: str = "") -> Config:
    """A variant lists only what it changes."""

    def defaults(config: Config) -> dict[str, Any]:
        return {"agent.optimiser.decay_updates": rollouts(config)}

    variants = {"accelerator": ACCELERATOR, "cpu": CPU | {"steps": 100_000}, "debug": DEBUG}
    return Config(PPOConfig()).preset(PUBLISHED).variant(variant, variants).with_defaults(defaults)
