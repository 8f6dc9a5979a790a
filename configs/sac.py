"""Soft actor-critic (Haarnoja et al. 2018).

`paper` has the published settings, and `accelerator` arranges the run for a GPU or TPU. Without a
variant, the devices choose between the two. The other variants are `cpu` and `debug`.
"""

from typing import Any

from jaxwm import Config
from jaxwm.agents.sac import SACConfig
from jaxwm.envs.config import budget_for, discount_for

PUBLISHED = {
    "env.name": "gym/Hopper-v5",
    "env.observation": "state",
    "env.image_size": 100,
    "eval_every": 10_000,
    "checkpoint_every": 10_000,
    "schedule.random_steps": 1000,
    "schedule.updates": 1,
    "schedule.batch_size": 128,
}

# What every `accelerator` variant changes, and what those add that make an update for each step.
ON_ACCELERATOR = {"device": "accelerator", "evaluation.envs": 10, "agent.precision": "bfloat16"}
ACCELERATOR = {**ON_ACCELERATOR, "env.count": 8, "schedule.overlap": True}
# The variants that shrink a run. The others keep the published sizes.
SMALL = ("cpu", "debug")

CPU = {
    "env.name": "gym/Pendulum-v1",
    "schedule.updates": 10,
    "agent.actor.optimiser.learning_rate": 1e-3,
    "agent.critic.optimiser.learning_rate": 1e-3,
    "agent.critic.target_rate": 0.02,
}

# Rounds of two episodes, where they are not 200.
FAMILY_ROUNDS = {
    "point-robot": 100, "cheetah-vel": 500, "hopper-param": 700, "walker-param": 3000,
}  # fmt: skip

# What every model-free agent's `debug` variant has in common.
TINY = {
    "quick_compile": True,
    "report.diagnose": False,
    "env.name": "gym/Pendulum-v1",
    "env.image_size": 12,
    "env.time_limit": 20,
    "eval_every": 60,
    "checkpoint_every": 40,
    "log_every": 20,
    "evaluation.episodes": 2,
    "agent.inputs.channels": 2,
    "agent.actor.hidden": (8,),
}

DEBUG = {
    **TINY,
    "steps": 100,
    "replay.capacity": 1000,
    "schedule.random_steps": 20,
    "schedule.every": 4,
    "schedule.updates": 2,
    "schedule.batch_size": 6,
    "agent.critic.hidden": (8,),
}


def off_policy_defaults(
    config: Config, variant: str, discount: float | None = None
) -> dict[str, Any]:
    """One update a decision, and sizes that suit what is observed.

    On a CPU, a `discount` is lowered for short episodes.
    """
    env, hidden = config.env, (128, 128)
    if variant == "debug":
        return {}
    decisions = 10 if variant == "cpu" else 1
    defaults: dict[str, Any] = {"schedule.every": env.action_repeat * decisions}
    if variant == "cpu":
        steps = 100_000 if env.is_control_suite else budget_for(env, 20_000)
        defaults |= {"steps": steps, "eval_every": steps // 5, "checkpoint_every": steps // 5}
        defaults |= {"env.action_repeat": 4 if env.is_control_suite else 1}
        if discount:
            defaults["agent.discount"] = discount_for(env, discount)
    else:
        hidden = (1024, 1024) if env.renders_observations else (256, 256)
    if variant == "cpu" or env.renders_observations:
        defaults["replay.capacity"] = 100_000
    return defaults | {"agent.actor.hidden": hidden, "agent.critic.hidden": hidden}


def family_defaults(config: Config, variant: str) -> dict[str, Any]:
    """On a family of tasks, CORRO's settings for behaviour policies (Yuan and Lu 2022)."""
    env = config.env
    if not env.horizon or variant == "debug":
        return {}
    is_small = env.task.startswith("point-robot")
    rounds = FAMILY_ROUNDS.get(env.task, 200)
    if variant == "cpu" and not is_small:
        rounds = 100
    episodes = 10 if is_small or variant == "cpu" else 50
    episode = env.horizon * env.action_repeat
    steps, hidden = (episodes + 2 * rounds) * episode, (32, 32) if is_small else (128, 128)
    return {
        "steps": steps,
        "eval_every": max(config.steps, 1),
        "checkpoint_every": min(steps, 40_000),
        "replay.capacity": min(2 * steps, 1_000_000),
        "schedule.random_steps": episodes * episode,
        "schedule.every": 2 * episode,
        "schedule.updates": (20 if variant == "cpu" else 10) if is_small else 200,
        "schedule.batch_size": 128 if variant == "cpu" else 256,
        "agent.discount": 0.9 if is_small else 0.99,
        "agent.actor.hidden": hidden,
        "agent.actor.period": 1,
        "agent.critic.hidden": hidden,
        "agent.critic.target_period": 1,
        "agent.critic.target_rate": 0.02 if variant == "cpu" else 0.005,
        "agent.entropy.temperature": 0.01 if is_small else 0.2,
        "agent.entropy.optimiser.learning_rate": 0,
    }


def get_config(variant: str = "") -> Config:
    """A variant lists only what it changes."""
    own = {"replay.capacity": 100_000, "agent.critic.target_rate": 0.01}
    cpu = CPU | {"agent.entropy.optimiser.learning_rate": 1e-3}
    variants = {"accelerator": ACCELERATOR, "cpu": cpu, "debug": DEBUG}
    config = Config(SACConfig()).preset(PUBLISHED | own).variant(variant, variants)
    return config.with_defaults(
        lambda config: off_policy_defaults(config, variant, 0.99) | family_defaults(config, variant)
    )
