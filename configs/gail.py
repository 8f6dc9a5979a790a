"""Generative adversarial imitation learning (Ho and Ermon 2016), over PPO.

`paper` has the published settings, and `accelerator` arranges the run for a GPU or TPU. Without a
variant, the devices choose between the two. The other variants are `cpu` and `debug`.
"""

from typing import Any

from jaxwm import Config
from jaxwm.agents.gail import GAILConfig
from jaxwm.configs import bc, ppo

# BC acts through a tanh, so its weights can start this policy.
PUBLISHED = {**ppo.PUBLISHED, "agent.squash": True}

CPU = {
    "env.name": "gym/Pendulum-v1",
    "env.count": 8,
    "env.workers": False,
    "steps": 400_000,
    "checkpoint_every": 100_000,
    "agent.discount": 0.95,
    "agent.minibatch": 128,
    "agent.optimiser.learning_rate": 1e-3,
    "agent.discriminator.hidden": (64, 64),
    "agent.discriminator.steps": 16,
    "agent.discriminator.gradient_penalty": 1.0,
    "agent.discriminator.optimiser.learning_rate": 1e-3,
}

DEBUG = {**ppo.DEBUG, "agent.discriminator.hidden": (8,), "agent.discriminator.batch_size": 5}

VARIANTS: dict[str, dict[str, Any]] = {"accelerator": ppo.ACCELERATOR, "cpu": CPU, "debug": DEBUG}


def get_config(variant: str = "") -> Config:
    """A variant lists only what it changes."""

    def defaults(config: Config) -> dict[str, Any]:
        halving = {"agent.discriminator.optimiser.decay_updates": max(ppo.rollouts(config) // 5, 1)}
        return bc.demonstrations(config, variant) | ppo.task_defaults(config) | halving

    config = Config(GAILConfig()).preset(PUBLISHED).variant(variant, VARIANTS)
    return config.with_defaults(defaults)
