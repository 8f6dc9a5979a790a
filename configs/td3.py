"""TD3 (Fujimoto et al. 2018).

`paper` has the published settings, and `accelerator` arranges the run for a GPU or TPU. Without a
variant, the devices choose between the two. The other variants are `cpu` and `debug`.
"""

from typing import Any

from jaxwm import Config
from jaxwm.agents.td3 import TD3Config
from jaxwm.configs import sac

PUBLISHED = {
    **sac.PUBLISHED,
    "agent.actor.delay": 2000,
    "agent.actor.optimiser.clip": 40,
    "agent.actor.optimiser.decay": "halving",
}
CPU: dict[str, Any] = {
    **sac.CPU,
    "agent.actor.delay": 200,
    "agent.discount": 0.98,
    "agent.noise.exploration": 0.3,
}
DEBUG = {**sac.DEBUG, "agent.actor.delay": 4}

VARIANTS: dict[str, dict[str, Any]] = {"accelerator": sac.ACCELERATOR, "cpu": CPU, "debug": DEBUG}


def a_fifth_of_the_updates(config: Config) -> int:
    """The period after which learning rates halve."""
    online = config.steps // config.schedule.every * config.schedule.updates
    return max((config.updates + online) // 5, 1)


def saturation(config: Config) -> dict[str, Any]:
    """Off the paper's benchmark, a penalty keeps the actor from getting stuck at a bound."""
    return {"agent.saturation_penalty": 0.0 if config.is_as_in_paper else 0.1}


def get_config(variant: str = "") -> Config:
    """A variant lists only what it changes."""

    def defaults(config: Config) -> dict[str, Any]:
        halving = {"agent.actor.optimiser.decay_updates": a_fifth_of_the_updates(config)}
        usual = sac.off_policy_defaults(config, variant, CPU["agent.discount"])
        return usual | halving | saturation(config)

    config = Config(TD3Config()).preset(PUBLISHED)
    return config.variant(variant, VARIANTS).with_defaults(defaults)
