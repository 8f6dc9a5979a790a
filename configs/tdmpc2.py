"""TD-MPC2 (Hansen et al. 2024).

`paper` has the paper's settings, and `accelerator` arranges the run for a GPU or TPU. Without a
variant, the devices choose between the two. The other variants are `cpu` and `debug`.
"""

from typing import Any

from jaxwm import Config
from jaxwm.agents.tdmpc2 import TDMPC2Config
from jaxwm.envs.config import EnvConfig, budget_for, episode_limit
from jaxwm.integers import ceil_div

PUBLISHED = {
    "env.name": "dmc/walker-walk",
    "env.observation": "state",
    "schedule.updates": 1,
    "schedule.batch_size": 256,
    "schedule.batch_length": 4,  # Three steps.
}

ACCELERATOR = {
    "device": "accelerator",
    "env.count": 8,
    "evaluation.envs": 10,
    "schedule.overlap": True,
    "agent.precision": "bfloat16",
}

CPU = {
    "env.count": 4,
    "env.image_size": 32,
    "evaluation.envs": 5,
    "replay.capacity": 200_000,
    "schedule.batch_size": 128,
    "agent.model.size": "small",
    "agent.model.channels": 16,
    "agent.model.dropout": 0.0,
    "agent.optimiser.learning_rate": 1e-3,
    "agent.planner.elites": 8,
}
CPU_VECTORS = {
    "agent.refines_prior": True,
    "agent.exploration": 0.2,
    "agent.recency": 3.0,
    "agent.target_noise": 0.2,
    "agent.encoder_rate": 1.0,
    "agent.model.simnorm": False,
    "agent.model.bins": 65,
    "agent.model.linear_bins": True,
    "agent.prior.saturation_penalty": 1e-3,
    "agent.prior.steps": 1,
    "agent.planner.iterations": 2,
    "agent.planner.candidates": 32,
    "agent.planner.proposals": 4,
    "agent.planner.std_range": (0.05, 0.3),
}
# With those, the latents of frames collapse while rewards are rare, and no reward is found.
CPU_FRAMES = {
    "agent.target_rate": 0.02,
    "agent.prior.optimiser.learning_rate": 1e-3,
    "agent.planner.iterations": 3,
    "agent.planner.candidates": 64,
    "agent.planner.proposals": 8,
}

DEBUG = {
    "quick_compile": True,
    "report.diagnose": False,
    "env.name": "gym/Pendulum-v1",
    "env.image_size": 16,
    "env.time_limit": 20,
    "steps": 100,
    "eval_every": 60,
    "checkpoint_every": 40,
    "log_every": 20,
    "evaluation.episodes": 2,
    "replay.capacity": 1000,
    "schedule.random_steps": 20,
    "schedule.every": 4,
    "schedule.updates": 2,
    "schedule.batch_size": 6,
    "agent.first_updates": 4,
    "agent.model.encoder": (8,),
    "agent.model.hidden": 8,
    "agent.model.latent": 16,
    "agent.model.q_count": 3,
    "agent.model.channels": 2,
    "agent.model.bins": 11,
    "agent.planner.iterations": 2,
    "agent.planner.candidates": 12,
    "agent.planner.proposals": 2,
    "agent.planner.elites": 4,
}

VARIANTS: dict[str, dict[str, Any]] = {"accelerator": ACCELERATOR, "cpu": CPU, "debug": DEBUG}


def for_vectors(config: Config) -> dict[str, Any]:
    """The `cpu` variant's settings where there is no image."""
    return CPU_VECTORS | {
        # A dataset's next steps are another policy's, and would make this one look as bad.
        "agent.trace": 0.0 if config.dataset.is_given else 1.0,
        # Standardised latents vary far more than SimNorm's.
        "agent.loss.consistency": 20.0 if config.agent.model.simnorm else 1.0,
        # Scaled rewards keep the values within a narrow range. Others need the paper's.
        "agent.model.bin_limit": 10.0 if config.scaling.rewards is False else 5.0,
    }


def for_frames(env: EnvConfig) -> dict[str, Any]:
    """Its settings where there is one. dm_control's values need only half of the paper's bins."""
    bins = {"agent.model.bins": 51, "agent.model.bin_limit": 6.0} if env.is_control_suite else {}
    return CPU_FRAMES | bins | {"schedule.every": 2 * env.action_repeat}


def task_defaults(config: Config, variant: str) -> dict[str, Any]:
    """The paper's rules, which follow from the length of an episode and whether it can end."""
    env = config.env
    terminates = not env.is_control_suite  # Those episodes end only by time limit.
    decisions = ceil_div(episode_limit(env), env.action_repeat)
    defaults: dict[str, Any] = {
        "env.action_repeat": 1 if terminates else 2,
        "agent.discount": min(max(1 - 5 / decisions, 0.95), 0.99 if terminates else 0.995),
        "agent.model.termination": terminates,
        "agent.loss.decay": 0.7 if terminates else 0.5,
    }
    if variant == "debug":
        return defaults
    random_decisions = 0 if config.updates else max(1000, 5 * decisions)
    defaults |= {
        "schedule.random_steps": random_decisions * env.action_repeat,
        "agent.first_updates": config.schedule.random_steps // env.action_repeat,
        "schedule.every": env.action_repeat,
    }
    if variant == "cpu":
        steps = budget_for(env, 100_000)
        defaults |= {"steps": steps, "eval_every": steps // 4}
        defaults["env.rendering"] = "fast" if env.family == "dmc" else "standard"
        has_frames = env.renders_observations or env.has_images
        defaults |= for_frames(env) if has_frames else for_vectors(config)
        # Such a step is quicker than a message to a worker process.
        is_quick = env.family != "factory" and not env.renders_observations
        defaults["env.workers"] = False if is_quick and not config.schedule.overlap else None
    return defaults


def get_config(variant: str = "") -> Config:
    """The dataclasses' defaults are the paper's, so a variant lists only what it changes."""
    config = Config(TDMPC2Config()).preset(PUBLISHED).variant(variant, VARIANTS)
    return config.with_defaults(lambda config: task_defaults(config, variant))
