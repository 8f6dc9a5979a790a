"""Model-based policy optimisation (Janner et al. 2019): online, offline, or one after the other.

`paper` has the published settings, and `accelerator` arranges the run for a GPU or TPU. Without a
variant, the devices choose between the two. The other variants are `cpu` and `debug`.
"""

from typing import Any

from jaxwm import Config
from jaxwm.agents.mbpo import MBPOConfig
from jaxwm.configs import sac
from jaxwm.envs import tasks
from jaxwm.envs.config import discount_for

PUBLISHED = {
    "env.name": "gym/HalfCheetah-v5",
    "env.observation": "state",
    "steps": 400_000,
    "eval_every": 5000,
    "checkpoint_every": 5000,
    "schedule.every": 1,
    "schedule.batch_size": 256,
    "agent.actor.period": 1,
    "agent.critic.target_period": 1,
    "agent.entropy.optimiser.learning_rate": 3e-4,
    "agent.entropy.optimiser.beta1": 0.9,
    "agent.model.activation": "silu",
    "agent.model.batch_size": 256,
    "agent.model.refit_period": 250,
    "agent.imagination.horizon": 1,
    "agent.imagination.rounds_kept": 4,
}

SMALL_NETWORKS = {
    "agent.actor.hidden": (64, 64),
    "agent.actor.period": 2,
    "agent.actor.optimiser.learning_rate": 1e-3,
    "agent.critic.hidden": (64, 64),
    "agent.critic.optimiser.learning_rate": 1e-3,
    "agent.entropy.optimiser.learning_rate": 1e-3,
    "agent.model.members": 5,
    "agent.model.elites": 3,
    "agent.model.hidden": (64, 64),
    "agent.model.batch_size": 128,
    "agent.model.epoch_batches": 32,
    "agent.model.epochs": 60,
    "agent.model.patience": 3,
    "agent.model.holdout_size": 500,
    "agent.model.optimiser.learning_rate": 3e-3,
    "agent.imagination.starts": 2000,
    "agent.imagination.horizon": 3,
}

CPU = {
    **SMALL_NETWORKS,
    "env.name": "gym/Pendulum-v1",
    "steps": 4000,
    "eval_every": 1000,
    "checkpoint_every": 1000,
    "log_every": 200,
    "replay.capacity": 100_000,
    "schedule.random_steps": 400,
    "schedule.every": 10,
    "schedule.updates": 80,
    "schedule.batch_size": 128,
    "agent.model.refit_period": 200,
    "agent.imagination.period": 100,
}

DEBUG = {
    "quick_compile": True,
    "report.diagnose": False,
    "env.name": "gym/Pendulum-v1",
    "env.time_limit": 20,
    "steps": 60,
    "eval_every": 40,
    "checkpoint_every": 30,
    "log_every": 20,
    "evaluation.episodes": 2,
    "replay.capacity": 1000,
    "schedule.random_steps": 20,
    "schedule.every": 4,
    "schedule.updates": 2,
    "schedule.batch_size": 21,
    "agent.actor.hidden": (8,),
    "agent.critic.hidden": (8,),
    "agent.model.members": 3,
    "agent.model.elites": 2,
    "agent.model.hidden": (8,),
    "agent.model.batch_size": 5,
    "agent.model.epoch_batches": 2,
    "agent.model.epochs": 3,
    "agent.model.holdout_size": 7,
    "agent.model.refit_period": 20,
    "agent.imagination.starts": 11,
    "agent.imagination.horizon": 2,
    "agent.imagination.period": 10,
    "agent.imagination.rounds_kept": 2,
}

# The paper gives these tasks a wider model.
WIDE_TASKS = ("gym/Humanoid-v5", "gym/HumanoidTruncatedObs-v5")

VARIANTS: dict[str, dict[str, Any]] = {
    "accelerator": sac.ON_ACCELERATOR,
    "cpu": CPU,
    "debug": DEBUG,
}


def model_defaults(config: Config) -> dict[str, Any]:
    """The task's rule for terminal states, and off the paper's benchmark a more even loss."""
    return {
        "agent.termination": tasks.termination(config.env),
        "agent.model.variance_power": 0.0 if config.is_as_in_paper else 0.5,
    }


def get_config(variant: str = "") -> Config:
    """A variant lists only what it changes."""

    def defaults(config: Config) -> dict[str, Any]:
        width = 400 if config.env.name in WIDE_TASKS else 200
        updates = 40 if config.env.name == "gym/HalfCheetah-v5" else 20
        published = {"agent.model.hidden": (width,) * 4, "schedule.updates": updates}
        small = {"agent.discount": discount_for(config.env, 0.99)} if variant == "cpu" else {}
        sizes = small if variant in sac.SMALL else published
        return model_defaults(config) | sizes

    config = Config(MBPOConfig()).preset(PUBLISHED).variant(variant, VARIANTS)
    return config.with_defaults(defaults)
