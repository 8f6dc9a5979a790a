"""PTGOOD (McInroe et al. 2024): pretrain MBPO on a dataset, and fine-tune with a planner.

`paper` has the published settings, and `accelerator` arranges the run for a GPU or TPU. Without a
variant, the devices choose between the two. The other variants are `cpu`, `sparse` and `debug`.
"""

from typing import Any

from jaxwm import Config
from jaxwm.agents.ptgood import PTGOODConfig
from jaxwm.configs import mbpo, sac

PUBLISHED = {
    "env.name": "dmc/walker-walk",
    "env.observation": "state",
    "updates": 500_000,
    "steps": 51_000,
    "eval_every": 5000,
    "checkpoint_every": 5000,
    "evaluation.episodes": 20,
    "replay.capacity": 100_000,
    "schedule.random_steps": 1000,
    "schedule.every": 1,
    "schedule.updates": 20,
    "schedule.batch_size": 768,
    "agent.actor.activation": "elu",
    "agent.actor.optimiser.learning_rate": 1e-4,
    "agent.critic.activation": "elu",
    "agent.critic.layer_norm": True,
    "agent.entropy.log_std_range": (-20, 2),
    "agent.entropy.optimiser.learning_rate": 3e-4,
    "agent.entropy.optimiser.beta1": 0.9,
    "dataset.episodes": 100,
}

CPU = {
    **mbpo.SMALL_NETWORKS,
    "env.name": "dmc/cartpole-swingup",
    "updates": 5000,
    "evaluation.episodes": 10,
    "dataset.episodes": 24,
    "schedule.updates": 50,
    "schedule.batch_size": 192,
    "agent.discount": 0.97,
    "agent.critic.target_rate": 0.02,
    "agent.novelty.hidden": (64, 32),
    "agent.novelty.size": 4,
    "agent.novelty.batch_size": 128,
    "agent.novelty.updates": 3000,
    "agent.novelty.components": 8,
    "agent.novelty.marginal_updates": 1000,
    "agent.novelty.optimiser.learning_rate": 3e-3,
    "agent.planner.width": 4,
    "agent.planner.depth": 4,
}

CPU_DECISIONS = {
    "steps": 3000,
    "eval_every": 750,
    "checkpoint_every": 750,
    "schedule.random_steps": 125,
    "schedule.every": 5,
    "agent.model.refit_period": 125,
    "agent.imagination.period": 125,
}

# Only the hilltop pays, and random actions do not reach it in so short an episode.
SPARSE = {
    **CPU,
    "env.name": "gym/MountainCarContinuous-v0",
    "env.action_repeat": 2,
    "env.time_limit": 200,
    "updates": 2000,
    "steps": 12_000,
    "eval_every": 1000,
    "checkpoint_every": 6000,
    "schedule.every": 40,
    "agent.imagination.period": 1000,
    "schedule.random_steps": 0,
    # The model smears the goal's reward over nearby states, where a policy would linger for it.
    "agent.imagination.threshold": 0.3,
    # Throttle costs reward, so the policy idles, and proposals near it could not climb the hill.
    "agent.planner.noise": 1.0,
}

DEBUG = {
    **mbpo.DEBUG,
    "updates": 12,
    "steps": 40,
    "dataset.episodes": 3,
    "agent.novelty.hidden": (8,),
    "agent.novelty.size": 2,
    "agent.novelty.batch_size": 10,
    "agent.novelty.updates": 3,
    "agent.novelty.components": 2,
    "agent.novelty.marginal_updates": 3,
    "agent.planner.width": 2,
    "agent.planner.depth": 2,
}

# The widths of the model, and of the actor and critics, where they are not 200 and 256.
WIDTHS = {
    **dict.fromkeys(("gym/Ant-v5", "gym/AntTruncatedObs-v5"), (200, 512)),
    **dict.fromkeys(mbpo.WIDE_TASKS, (400, 512)),
    **{f"dmc/humanoid-{task}": (400, 512) for task in ("stand", "walk", "run")},
    **{f"dmc/quadruped-{task}": (400, 512) for task in ("walk", "run", "fetch")},
    **{f"gym/AdroitHand{task}-v1": (400, 512) for task in ("Door", "Hammer", "Pen", "Relocate")},
    "dmc/quadruped-escape": (200, 1024),
    "gym/FrankaKitchen-v1": (400, 256),
}

VARIANTS: dict[str, dict[str, Any]] = {
    "accelerator": sac.ON_ACCELERATOR,
    "cpu": CPU,
    "sparse": SPARSE,
    "debug": DEBUG,
}


def cpu_periods(config: Config) -> dict[str, Any]:
    """The same decisions on every task. Only dm_control's steps are short enough to repeat."""
    env = config.env
    periods = {key: decisions * env.action_repeat for key, decisions in CPU_DECISIONS.items()}
    return periods | {"env.action_repeat": 8 if env.is_control_suite else 1}


def get_config(variant: str = "") -> Config:
    """Without a dataset, every variant collects one with random actions."""

    def defaults(config: Config) -> dict[str, Any]:
        model, others = WIDTHS.get(config.env.name, (200, 256))
        sizes = {
            "agent.model.hidden": (model,) * 4,
            "agent.actor.hidden": (others,) * 3,
            "agent.critic.hidden": (others,) * 3,
        }
        return {
            **mbpo.model_defaults(config),
            "dataset.collect": None if config.dataset.path else "random",
            **({} if variant in (*sac.SMALL, "sparse") else sizes),
            **(cpu_periods(config) if variant == "cpu" else {}),
        }

    config = Config(PTGOODConfig()).preset(PUBLISHED).variant(variant, VARIANTS)
    return config.with_defaults(defaults)
