"""Discriminator-actor-critic (Kostrikov et al. 2019), over TD3 or SAC.

`paper` has the published settings, and `accelerator` arranges the run for a GPU or TPU. Without a
variant, the devices choose between the two. The other variants are `cpu` and `debug`.
"""

from typing import Any

from jaxwm import Config
from jaxwm.agents.dac import DACConfig
from jaxwm.configs import bc, sac, td3

PUBLISHED = {
    **td3.PUBLISHED,
    "schedule.batch_size": 100,
    "agent.actor.delay": 1000,
    "agent.actor.optimiser.learning_rate": 1e-3,
}

CPU = {
    **td3.CPU,
    "agent.discriminator.hidden": (64, 64),
    "agent.discriminator.gradient_penalty": 1.0,
    "agent.discriminator.optimiser.learning_rate": 1e-3,
}

DEBUG = {**td3.DEBUG, "agent.discriminator.hidden": (8,), "agent.discriminator.batch_size": 5}

VARIANTS: dict[str, dict[str, Any]] = {"accelerator": sac.ACCELERATOR, "cpu": CPU, "debug": DEBUG}


def get_config(variant: str = "") -> Config:
    """A variant lists only what it changes."""

    def defaults(config: Config) -> dict[str, Any]:
        keys = (f"agent.{part}.optimiser.decay_updates" for part in ("actor", "discriminator"))
        halving = dict.fromkeys(keys, td3.a_fifth_of_the_updates(config))
        usual = sac.off_policy_defaults(config, variant) | td3.saturation(config)
        return usual | bc.demonstrations(config, variant) | halving

    config = Config(DACConfig()).preset(PUBLISHED).variant(variant, VARIANTS)
    return config.with_defaults(defaults)
