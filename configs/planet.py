"""PlaNet (Hafner et al. 2019).

Variants: none for the paper's settings, `accelerator`, `cpu` and `debug`.
"""

from typing import Any

from jaxwm import Config
from jaxwm.agents.planet import PlanetConfig
from jaxwm.envs.config import EnvConfig, published_action_repeat
from jaxwm.errors import unknown

ACCELERATOR = {
    "device": "accelerator",
    "env.count": 8,
    "evaluation.envs": 10,
    "schedule.random_steps": 8000,  # One whole episode in each environment.
    "schedule.updates_per_call": 10,
    "agent.model.precision": "bfloat16",
}

CPU = {
    "env.name": "dmc/cartpole-swingup",
    "env.image_size": 32,
    "replay.capacity": 200_000,
    "checkpoint_every": 10_000,
    "agent.sample_latents": False,
    "agent.model.belief": 128,
    "agent.model.state": 16,
    "agent.model.hidden": 128,
    "agent.model.head": (128, 128),
    "agent.model.activation": "elu",
    "agent.model.image_bits": 8,
    "agent.model.dequantise": False,
    "agent.model.normalise": True,
    "agent.model.shrink": 2,
    "agent.model.coder.embedding": 128,
    "agent.model.coder.depth": 24,
    "agent.model.coder.hidden": (128, 128),
    "agent.loss.image": 0.08,
    "agent.loss.vector": 10.0,
    "agent.loss.free_nats": 1.0,
    "agent.optimiser.learning_rate": 2e-3,
    "agent.optimiser.clip": 100.0,
    "agent.optimiser.warmup_updates": 50,
    "agent.planner.horizon": 16,
    "agent.planner.iterations": 3,
    "agent.planner.candidates": 64,
    "agent.planner.elites": 8,
    "agent.planner.kept_elites": 3,
    "agent.planner.warm_start": True,
    "agent.planner.noise_colour": 1.0,
    "schedule.batch_size": 16,
    "schedule.batch_length": 32,
}

DEBUG = {
    **CPU,
    "steps": 480,
    "eval_every": 320,
    "checkpoint_every": 160,
    "log_every": 160,
    "env.time_limit": 160,
    "replay.capacity": 1000,
    "evaluation.episodes": 2,
    "schedule.random_steps": 160,
    "schedule.every": 80,
    "schedule.updates": 2,
    "schedule.batch_size": 3,
    "schedule.batch_length": 8,
    "agent.model.belief": 16,
    "agent.model.state": 4,
    "agent.model.hidden": 16,
    "agent.model.head": (16,),
    "agent.model.coder.embedding": 16,
    "agent.model.coder.depth": 2,
    "agent.model.coder.hidden": (16,),
    "agent.planner.horizon": 4,
    "agent.planner.iterations": 2,
    "agent.planner.candidates": 16,
}

VARIANTS: dict[str, dict[str, Any]] = {"accelerator": ACCELERATOR, "cpu": CPU, "debug": DEBUG}


def get_config(variant: str = "") -> Config:
    """The dataclasses' defaults are the paper's, so a variant lists only what it changes."""
    if variant and variant not in VARIANTS:
        raise unknown("variant", variant, VARIANTS)

    def task_defaults(env: EnvConfig) -> dict[str, Any]:
        defaults: dict[str, Any] = {
            "env.action_repeat": published_action_repeat(env),
            # dm_control's episodes end only by time limit. Other tasks may terminate.
            "agent.model.continuation": env.family != "dmc",
        }
        if variant == "cpu":
            steps = 50_000 if env.observation == "state" else 100_000
            defaults |= {"steps": steps, "eval_every": steps // 4}
            defaults["agent.optimiser.decay_updates"] = steps // 10
        return defaults

    config = Config(PlanetConfig()).override(VARIANTS.get(variant, {}))
    return config.with_task_defaults(task_defaults)
