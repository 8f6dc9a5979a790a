"""LeWorldModel (Maes et al. 2026).

`paper` has the paper's settings, and `accelerator` arranges the run for a GPU or TPU. Without a
variant, the devices choose between the two. The other variants are `cpu` and `debug`.
"""

from typing import Any

from jaxwm import Config
from jaxwm.agents.lewm import LeWMConfig

TWO_ROOMS = "gym/TwoRooms-v0"

PUBLISHED = {
    "env.name": TWO_ROOMS,
    "env.image_size": 224,
    "steps": 0,
    "updates": 50_000,  # About the authors' ten epochs in the two rooms.
    "eval_every": 10_000,
    "checkpoint_every": 2500,
    "log_every": 100,
    "evaluation.episodes": 50,
    "schedule.batch_size": 128,
}

ACCELERATOR = {"device": "accelerator", "agent.precision": "bfloat16"}

CPU = {
    "env.image_size": 32,
    "updates": 3000,
    "eval_every": 3000,
    "checkpoint_every": 500,
    "agent.model.encoder.kind": "convolutional",
    "agent.model.encoder.patch": 4,
    "agent.model.latent": 32,
    "agent.model.hidden": 128,
    "agent.model.depth": 2,
    "agent.model.heads": 2,
    "agent.model.head_size": 16,
    "agent.model.dropout": 0.0,
    "agent.sigreg": 0.02,
    "agent.directions": 64,
    "agent.step_map": True,
    "agent.inverse": 4.0,
    "agent.optimiser.learning_rate": 3e-3,
    "agent.planner.iterations": 6,
    "agent.planner.candidates": 128,
    "agent.planner.elites": 12,
    "agent.replan_every": 1,
}

DEBUG = {
    **CPU,
    "quick_compile": True,
    "report.diagnose": False,
    "env.image_size": 12,
    "updates": 40,
    "eval_every": 20,
    "checkpoint_every": 15,
    "log_every": 10,
    "evaluation.episodes": 2,
    "evaluation.goals.offset": 10,
    "schedule.batch_size": 6,
    "agent.block": 2,
    "agent.model.encoder.channels": (2, 2),
    "agent.model.latent": 8,
    "agent.model.hidden": 8,
    "agent.model.history": 2,
    "agent.model.depth": 1,
    "agent.model.head_size": 4,
    "agent.model.dropout": 0.1,
    "agent.directions": 4,
    # On so few frames that look so alike, BatchNorm and Adam would magnify mere rounding.
    "agent.optimiser.learning_rate": 3e-4,
    "agent.optimiser.epsilon": 1e-3,
    "agent.planner.iterations": 2,
    "agent.planner.candidates": 8,
    "agent.planner.elites": 2,
}

VARIANTS: dict[str, dict[str, Any]] = {"accelerator": ACCELERATOR, "cpu": CPU, "debug": DEBUG}


def task_defaults(config: Config, variant: str) -> dict[str, Any]:
    """Without a dataset, the run collects one. The learning rate follows the budget."""
    env = config.env
    is_small = variant in ("cpu", "debug")
    defaults: dict[str, Any] = {
        "env.action_repeat": 2 if env.is_control_suite else 1,
        "env.rendering": "fast" if is_small and env.family == "dmc" else "standard",
        "agent.optimiser.warmup_updates": config.updates // 100,
        "agent.optimiser.decay_updates": config.updates,
    }
    if config.dataset.path:
        shrinks = env.renders_observations or not (env.exists or config.dataset.outputs)
        return defaults | {"dataset.image_size": env.image_size if shrinks else None}
    return defaults | {
        "dataset.collect": "scripted" if env.name == TWO_ROOMS else "random",
        "dataset.episodes": {"cpu": 600, "debug": 4}.get(variant, 1000),
    }


def get_config(variant: str = "") -> Config:
    """The dataclasses' defaults are the paper's, so a variant lists only what it changes."""
    config = Config(LeWMConfig()).preset(PUBLISHED).variant(variant, VARIANTS)
    return config.with_defaults(lambda config: task_defaults(config, variant))
