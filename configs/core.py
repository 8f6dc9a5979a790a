"""CoRe (Srivastava et al. 2021).

`paper` has the settings of the paper's code, and `accelerator` arranges the run for a GPU or TPU.
Without a variant, the devices choose between the two. The other variants are `cpu`, `distracted`
and `debug`.
"""

from collections.abc import Mapping
from typing import Any

from jaxwm import Config
from jaxwm.agents.core import CoreConfig
from jaxwm.envs.config import DOT, budget_for, discount_for, published_action_repeat

PUBLISHED = {
    "env.image_size": 100,
    "steps": 2_000_000,
    "eval_every": 10_000,
    "replay.capacity": 100_000,
    "evaluation.episodes": 5,
    "report.context": 10,
    "schedule.batch_size": 32,
    "schedule.batch_length": 32,
}

ACCELERATOR = {
    "device": "accelerator",
    "env.count": 8,
    "eval_every": 50_000,
    "evaluation.envs": 5,
    "schedule.overlap": True,
    "agent.precision": "bfloat16",
}

SMALL_NETWORKS = {
    "agent.encoder.channels": (16, 32, 32),
    "agent.encoder.strides": (2, 2),
    "agent.encoder.features": 32,
    "agent.encoder.vector_hidden": (64, 32),
    "agent.encoder.gate_channels": (4,),
    "agent.model.belief": 64,
    "agent.model.state": 16,
    "agent.model.hidden": 64,
    "agent.model.embedding": 64,
    "agent.model.head": (64, 64),
    "agent.model.decoder_depth": 8,
    "agent.actor.hidden": (128, 128),
    "agent.critic.hidden": (128, 128),
}

CPU = {
    **SMALL_NETWORKS,
    "env.name": DOT,
    "env.image_size": 36,
    "evaluation.episodes": 20,
    "schedule.batch_size": 16,
    "schedule.batch_length": 16,
}

# A walker before moving backgrounds, of which evaluation shows only unseen ones.
DISTRACTED = {
    **CPU,
    "env.name": "dmc/walker-stand",
    "schedule.batch_size": 15,
    "schedule.batch_length": 12,
    "agent.encoder.channels": (32, 32),
    "agent.encoder.strides": (3, 2),
    "agent.encoder.keep_edges": True,
    "agent.loss.reward": 20.0,
    # The background alone tells a step from those of other sequences.
    "agent.loss.negatives": "same_sequence",
}
SMALL = ("cpu", "distracted")

DEBUG = {
    **SMALL_NETWORKS,
    "quick_compile": True,
    "report.diagnose": False,
    "env.name": "dmc/cartpole-swingup",
    "env.image_size": 18,
    "env.time_limit": 80,
    "steps": 320,
    "eval_every": 240,
    "checkpoint_every": 120,
    "log_every": 80,
    "replay.capacity": 1000,
    "evaluation.episodes": 2,
    "report.context": 2,
    "schedule.random_steps": 80,
    "schedule.every": 40,
    "schedule.updates": 2,
    "schedule.batch_size": 3,
    "schedule.batch_length": 4,
    "agent.encoder.channels": (4,),
    "agent.encoder.strides": (2,),
    "agent.encoder.vector_hidden": (4,),
    "agent.model.layers": 1,
    "agent.encoder.features": 6,
    "agent.model.belief": 8,
    "agent.model.state": 4,
    "agent.model.hidden": 8,
    "agent.model.embedding": 8,
    "agent.model.head": (),
    "agent.model.decoder_depth": 1,
    "agent.actor.hidden": (8,),
    "agent.critic.hidden": (8,),
}

VARIANTS: dict[str, dict[str, Any]] = {
    "accelerator": ACCELERATOR,
    "cpu": CPU,
    "distracted": DISTRACTED,
    "debug": DEBUG,
}


def quick_control(config: Config) -> dict[str, Any]:
    """With so few updates, values must travel faster and look less far than published."""
    agent = config.agent
    assert isinstance(agent, CoreConfig)
    decisions = config.schedule.every // config.env.action_repeat
    return {
        "evaluation.episodes": 10,
        # Without a model an update is cheaper, so there is one for each decision.
        "schedule.updates": max(decisions // (1 if agent.model.kind == "none" else 2), 1),
        "agent.discount": discount_for(config.env, 0.96),
        "agent.critic.target_rate": 0.04,
        "agent.entropy.initial_log_std": -0.5,
        "agent.entropy.temperature": 0.3,
        "agent.entropy.optimiser.learning_rate": 3e-4,
        "agent.optimiser.learning_rate": 1e-3,
        "agent.encoder_optimiser.learning_rate": 1e-4 if agent.trains_model else 1e-3,
    }


def task_defaults(config: Config, variant: str) -> dict[str, Any]:
    """Half an update for each decision, after 1,000 random ones."""
    env = config.env
    is_rendered_by_mujoco = env.family == "dmc" and env.renders_observations
    difficulty = {"cpu": "none", "distracted": "hard_bg", "debug": "easy"}.get(variant, "hard")
    defaults: dict[str, Any] = {
        "env.action_repeat": 4 if variant == "distracted" else published_action_repeat(env),
        "env.distraction.difficulty": difficulty if is_rendered_by_mujoco else "none",
        "env.rendering": "fast"
        if env.family == "dmc" and variant in (*SMALL, "debug")
        else "standard",
        "env.repeatable": True if env.name == DOT else None,
    }
    if variant in (*SMALL, "debug"):
        defaults["agent.view.crop"] = 8 / 9 if env.has_margin else None
    if variant == "debug":
        return defaults
    # Overlap hides only the updates that are due in a tick, so an accelerator spreads them out.
    is_spread = config.is_for_accelerator and not config.arrangement.has_own_rate
    decisions = 50 if variant in SMALL else 2 if is_spread else None
    every = decisions * env.action_repeat if decisions else 1000
    defaults |= {
        "schedule.random_steps": 1000 * env.action_repeat,
        "schedule.every": every,
        "schedule.updates": max(config.schedule.every // (2 * env.action_repeat), 1),
    }
    if variant in SMALL:
        steps = 4000 if env.name == DOT else budget_for(env, 200_000)
        period = steps // (4 if env.name == DOT else 8)
        defaults |= {"steps": steps, "eval_every": period, "checkpoint_every": period}
        defaults |= {} if env.name == DOT else quick_control(config)
    if variant == "distracted":
        defaults["agent.entropy.temperature"] = 0.2
        assert isinstance(config.agent, CoreConfig)
        if config.agent.trains_model:
            defaults["agent.encoder_optimiser.learning_rate"] = 5e-4
    return defaults


def with_changes(variant: str, changes: Mapping[str, Any]) -> Config:
    """A variant of CoRe with some switches set: a baseline."""
    config = Config(CoreConfig()).preset(PUBLISHED).variant(variant, VARIANTS).preset(changes)
    return config.with_defaults(lambda config: task_defaults(config, variant))


def get_config(variant: str = "") -> Config:
    """A variant lists only what it changes."""
    return with_changes(variant, {})
