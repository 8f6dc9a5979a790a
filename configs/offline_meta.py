"""Offline meta-RL with a delayed task encoder (Zhang et al. 2025).

`paper` has the settings of the paper's code, and `accelerator` arranges the run for a GPU or TPU.
Without a variant, the devices choose between the two. The other variants are `cpu` and `debug`.
"""

from typing import Any

from jaxwm import Config
from jaxwm.agents.offline_meta import OfflineMetaConfig
from jaxwm.configs import sac

PUBLISHED = {
    "env.name": "meta/ant-dir",
    "env.observation": "state",
    "steps": 0,
    "updates": 200_000,
    "eval_every": 5000,
    "checkpoint_every": 20_000,
    "evaluation.episodes": 1,
    "schedule.batch_size": 256,
}

CPU = {
    "env.name": "meta/point-robot",
    "schedule.batch_size": 32,
    "agent.actor.optimiser.learning_rate": 1e-3,
    "agent.critic.optimiser.learning_rate": 1e-3,
    "agent.critic.target_rate": 0.02,
    # Near the goal, the rewards of a context can be predicted without knowing where the goal is.
    "agent.encoder.objective": "classifier",
    "agent.brac.weight": 0.1,
    "agent.brac.steps": 1,
    "agent.brac.optimiser.learning_rate": 1e-3,
    "agent.cql.weight": 0.1,
    "agent.cql.samples": 2,
}

CPU_AS_LOGGED = {
    "updates": 8000,
    "eval_every": 2000,
    "agent.encoder.period": 2,
    "agent.encoder.optimiser.learning_rate": 1e-3,
}
# Rewards alone tell tasks apart more slowly than behaviour does.
CPU_RELABELLED = {
    "updates": 16_000,
    "eval_every": 4000,
    "agent.encoder.period": 1,
    "agent.encoder.optimiser.learning_rate": 3e-3,
}

# One network must hold a maze for each of 60 tasks.
CPU_GRID = {
    "updates": 16_000,
    "eval_every": 4000,
    "agent.critic.hidden": (128, 128),
    "agent.encoder.size": 16,
}

DEBUG = {
    "quick_compile": True,
    "report.diagnose": False,
    "env.name": "meta/point-robot",
    "updates": 100,
    "eval_every": 60,
    "checkpoint_every": 40,
    "log_every": 20,
    "dataset.tasks": 4,
    "evaluation.episodes": 2,
    "report.episodes": 2,
    "schedule.batch_size": 6,
    "agent.tasks": 3,
    "agent.encoder.size": 2,
}

VARIANTS: dict[str, dict[str, Any]] = {
    "accelerator": sac.ON_ACCELERATOR,
    "cpu": CPU,
    "debug": DEBUG,
}

# Where a family's settings are not the ant's.
FAMILIES: dict[str, dict[str, Any]] = {
    "grid": {"agent.encoder.kind": "recurrent", "agent.encoder.episodes": 4},
    "point-robot-sparse": {"agent.encoder.episodes": 4},
    "hopper-param": {"agent.encoder.size": 40, "agent.encoder.hidden": 128},
    "walker-param": {"agent.encoder.size": 32, "agent.encoder.hidden": 128},
}


def task_defaults(config: Config, variant: str) -> dict[str, Any]:
    """Sizes, a learner and a way to collect that suit the family."""
    variant = variant if variant in sac.SMALL else ""
    family, dataset, agent = config.env.task_family, config.dataset, config.agent
    assert isinstance(agent, OfflineMetaConfig)
    is_planar, is_grid = family.startswith(("point-robot", "grid")), family == "grid"
    width = 8 if variant == "debug" else 64 if is_planar else 128 if variant else 256
    # In so few updates, only a learner that imitates the logs gets a body to run.
    learner = ("brac" if is_planar else "iql") if variant == "cpu" else "unregularised"
    behaviour = "dqn" if agent.learner == "dqn" else "sac"
    has_policies = dataset.collect not in (None, "random")
    temperature = 1.0 if agent.learner == "unregularised" else 0.2
    defaults: dict[str, Any] = {
        "dataset.collect": "replay" if variant and not dataset.path else None,
        "dataset.behaviour": f"{behaviour}:{variant}" if variant else behaviour,
        "agent.learner": "dqn" if is_grid else learner,
        "agent.actor.hidden": (width, width),
        "agent.critic.hidden": (width, width),
        "agent.entropy.temperature": temperature,
        "agent.relabel.share": 0.0 if config.is_as_in_paper else 0.9,
        "agent.samples_tasks": not config.is_as_in_paper,
        "agent.encoder.kind": "stochastic",
        "agent.encoder.episodes": 1,
        "agent.encoder.classes": max(
            dataset.tasks - (dataset.held_out_tasks or dataset.tasks // 2), 1
        ),
    }
    if variant != "debug":
        defaults |= {"agent.encoder.size": 5, "agent.encoder.hidden": 64} | FAMILIES.get(family, {})
    if variant:
        contexts = ("offline", *["policy"] * has_policies, "random", "mismatched")
        defaults["evaluation.contexts"] = contexts
    if variant == "cpu":
        defaults |= {
            # Of the grid's 21 goals, 20 training tasks would miss a third.
            "dataset.tasks": 80 if is_grid else 40 if is_planar else 4,
            "dataset.held_out_tasks": 20
            if is_grid and dataset.tasks > 40 and not dataset.path
            else None,
            "evaluation.episodes": 5,
            "agent.discount": 0.9 if is_planar else 0.99,
            "agent.entropy.temperature": 0.01 if is_planar else 0.2,
            "agent.iql.temperature": 0.05 if is_planar else 1.0,
            "agent.encoder.kind": "deterministic",
            "agent.encoder.episodes": 4 if is_planar else 1,
        }
        defaults |= CPU_RELABELLED if agent.relabel.share else CPU_AS_LOGGED
        if agent.relabel.share:
            defaults["agent.encoder.size"] = max(defaults["agent.encoder.size"], 16)
        # The policy settles once the embeddings do.
        settling = config.updates if agent.relabel.share else 0
        for part in ("encoder", "actor", "critic"):
            defaults[f"agent.{part}.optimiser.decay_updates"] = settling
        defaults |= CPU_GRID if is_grid else {}
    return defaults


def get_config(variant: str = "") -> Config:
    """A variant lists only what it changes."""
    config = Config(OfflineMetaConfig()).preset(PUBLISHED).variant(variant, VARIANTS)
    return config.with_defaults(lambda config: task_defaults(config, variant))
