"""DreamerV3 (Hafner et al. 2025).

`paper` has the settings of the authors' code, and `accelerator` arranges the run for a GPU or TPU.
Without a variant, the devices choose between the two. The other variants are `cpu` and `debug`.
"""

from typing import Any

from jaxwm import Config
from jaxwm.agents.dreamer import DreamerConfig
from jaxwm.envs.config import budget_for, discount_for

PUBLISHED = {
    "env.name": "dmc/walker-walk",
    "schedule.batch_size": 16,
    "schedule.batch_length": 64,
}

# What the authors' code sets for each benchmark. The replay holds the whole run.
FROM_STATE = {
    "steps": 1_100_000,
    "env.count": 16,
    "replay.capacity": 1_200_000,
    "agent.replay_ratio": 1024,
    "agent.model.size": "1M",
}
FROM_PIXELS = FROM_STATE | {"agent.replay_ratio": 256, "agent.model.size": "200M"}
CRAFTER = FROM_PIXELS | {"env.count": 1, "agent.replay_ratio": 512}
ATARI_100K = FROM_PIXELS | {"steps": 440_000, "env.count": 1, "replay.capacity": 120_000}

ACCELERATOR = {
    "device": "accelerator",
    "evaluation.envs": 10,
    "schedule.overlap": True,
    "agent.precision": "bfloat16",
}

CPU: dict[str, Any] = {
    "env.name": "dmc/cartpole-swingup",
    "env.image_size": 32,
    "env.count": 4,
    "steps": 100_000,
    "eval_every": 25_000,
    "evaluation.envs": 5,
    "replay.capacity": 200_000,
    "schedule.batch_length": 16,
    "agent.sample_actions": False,
    "agent.model.belief": 128,
    "agent.model.hidden": 96,
    "agent.model.classes": 4,
    "agent.model.variables": 16,
    "agent.model.blocks": 4,
    "agent.model.layers": 2,
    "agent.model.bins": 81,
    "agent.model.bin_limit": 8.0,
    "agent.behaviour.through_model": True,
    "agent.behaviour.entropy": 4e-3,
    "agent.optimiser.learning_rate": 2e-3,
    "agent.optimiser.warmup_updates": 100,
    "agent.optimiser.final_fraction": 0.1,
}

# These count decisions. The first pair looks as far ahead as the second does at a repeat of 2.
CPU_WITHOUT_REPEAT = {"agent.discount": 0.99, "agent.behaviour.horizon": 8}
CPU_WITH_REPEAT = {"agent.discount": 0.98, "agent.behaviour.horizon": 4}

CPU_USUAL = {
    "agent.replay_ratio": 128,
    "agent.model.depth": 4,
    "agent.loss.observation": 8.0,
    "agent.loss.reward": 40.0,
}
CPU_CONTROL_FROM_PIXELS = {
    "env.action_repeat": 4,  # At 2, consecutive frames differ too little to show speeds.
    "agent.replay_ratio": 192,
    "agent.model.depth": 8,
    "agent.loss.observation": 2.0,
    "agent.loss.reward": 8.0,
}

DEBUG = {
    "quick_compile": True,
    "report.diagnose": False,
    "env.name": "gym/CartPole-v1",
    "env.image_size": 16,
    "env.time_limit": 20,
    "steps": 100,
    "eval_every": 60,
    "checkpoint_every": 40,
    "log_every": 20,
    "evaluation.episodes": 2,
    "replay.capacity": 1000,
    "schedule.random_steps": 20,
    "schedule.batch_size": 3,
    "schedule.batch_length": 5,
    "agent.replay_ratio": 6,
    "agent.model.belief": 8,
    "agent.model.hidden": 8,
    "agent.model.classes": 3,
    "agent.model.variables": 2,
    "agent.model.depth": 1,
    "agent.model.blocks": 2,
    "agent.model.layers": 1,
    "agent.model.bins": 11,
    "agent.model.bin_limit": 5.0,
    "agent.behaviour.horizon": 3,
    "agent.optimiser.epsilon": 1e-8,
}

VARIANTS: dict[str, dict[str, Any]] = {"accelerator": ACCELERATOR, "cpu": CPU, "debug": DEBUG}


def task_defaults(config: Config, variant: str) -> dict[str, Any]:
    """The published settings of the task's benchmark, or those for a CPU."""
    env, schedule = config.env, config.schedule
    games = {"atari": ATARI_100K, "crafter": CRAFTER}
    defaults: dict[str, Any] = {"env.observation": "state", "env.action_repeat": 1}
    if variant == "debug":
        return defaults
    # Learning starts once there are as many different sequences as a batch has rows.
    decisions = (schedule.batch_size + env.count) * schedule.batch_length
    defaults["schedule.random_steps"] = 0 if config.updates else decisions * env.action_repeat
    if variant != "cpu":
        by_observation = FROM_PIXELS if env.observation == "pixels" else FROM_STATE
        return defaults | games.get(env.family, by_observation)
    assert isinstance(config.agent, DreamerConfig)
    rows = config.agent.replay_ratio * config.steps / env.action_repeat
    online_updates = round(rows / (schedule.batch_size * schedule.batch_length))
    defaults["agent.optimiser.decay_updates"] = config.updates + online_updates
    defaults |= CPU_WITH_REPEAT if env.action_repeat > 1 else CPU_WITHOUT_REPEAT
    defaults["agent.discount"] = discount_for(env, defaults["agent.discount"])
    steps = budget_for(env, CPU["steps"])
    defaults |= {"steps": steps, "eval_every": steps // 4}
    if env.is_control_suite:
        defaults["env.action_repeat"] = 2
    is_control_from_pixels = env.is_control_suite and env.observation == "pixels"
    defaults |= CPU_CONTROL_FROM_PIXELS if is_control_from_pixels else CPU_USUAL
    defaults["env.rendering"] = "fast" if env.family == "dmc" else "standard"
    # Such a step is quicker than a message to a worker process.
    is_quick = env.family != "factory" and not env.renders_observations
    defaults["env.workers"] = False if is_quick and not schedule.overlap else None
    return defaults


def get_config(variant: str = "") -> Config:
    """The dataclasses' defaults are the paper's, so a variant lists only what it changes."""
    config = Config(DreamerConfig()).preset(PUBLISHED).variant(variant, VARIANTS)
    return config.with_defaults(lambda config: task_defaults(config, variant))
