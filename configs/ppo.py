"""Proximal policy optimisation (Schulman et al. 2017).

`paper` has CleanRL's published settings, and `accelerator` arranges the run for a GPU or TPU.
Without a variant, the devices choose between the two. The other variants are `cpu`, `on_device` and
`debug`.
"""

from typing import Any

from jaxwm import Config
from jaxwm.agents.ppo import PPOConfig
from jaxwm.configs import sac
from jaxwm.envs.config import discount_for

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

# For an environment that is written in JAX.
ON_DEVICE = {
    "env.name": "playground/CartpoleBalance",
    "env.count": 64,
    "steps": 2**21,
    "eval_every": 2**19,
    "checkpoint_every": 2**19,
    "log_every": 2**16,
    "evaluation.envs": 10,
    "schedule.every": 2**12,
    "agent.epochs": 4,
    "agent.minibatch": 512,
    "agent.optimiser.learning_rate": 1e-3,
}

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


def task_defaults(config: Config) -> dict[str, Any]:
    """The rate decays over the run. Where nothing else scales observations, CleanRL's way does."""
    return {
        "agent.optimiser.decay_updates": rollouts(config),
        "agent.inputs.normalise": not config.scales_observations,
    }


def get_config(variant: str = "") -> Config:
    """A variant lists only what it changes."""

    def defaults(config: Config) -> dict[str, Any]:
        own = {"agent.discount": discount_for(config.env, 0.99)} if variant == "cpu" else {}
        return own | task_defaults(config)

    cpu = CPU | {"steps": 100_000}
    variants = {"accelerator": ACCELERATOR, "cpu": cpu, "on_device": ON_DEVICE, "debug": DEBUG}
    return Config(PPOConfig()).preset(PUBLISHED).variant(variant, variants).with_defaults(defaults)
