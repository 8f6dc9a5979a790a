"""Implicit Q-learning (Kostrikov et al. 2022), on a dataset of one task.

`paper` has the published settings, and `accelerator` arranges the run for a GPU or TPU. Without a
variant, the devices choose between the two. The other variants are `cpu` and `debug`.
"""

from typing import Any

from jaxwm import Config
from jaxwm.agents.iql import IQLConfig
from jaxwm.configs import cql

PUBLISHED = {"agent.iql.expectile": 0.7, "agent.iql.temperature": 1 / 3}
CPU = {
    "updates": 20_000,
    "eval_every": 5000,
    "agent.discount": 0.95,
    "agent.critic.target_rate": 0.05,
    "agent.iql.expectile": 0.9,
    "agent.iql.temperature": 0.1,
}


def get_config(variant: str = "") -> Config:
    """A variant lists only what it changes."""

    def defaults(config: Config) -> dict[str, Any]:
        # A short run on a CPU needs nearly the full rate to its end.
        period = max(config.updates, 1_000_000) if variant == "cpu" else config.updates
        # A rate that had decayed to zero would leave nothing to fine-tune.
        decay = {"agent.actor.optimiser.decay_updates": 0 if config.steps else period}
        return cql.data_defaults(variant, config) | decay

    own = {"": PUBLISHED, "cpu": CPU}
    return cql.offline(IQLConfig(), variant, own).with_defaults(defaults)
