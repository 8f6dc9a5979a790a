"""PlaNet (Hafner et al. 2019).

`paper` has the paper's settings, and `accelerator` arranges the run for a GPU or TPU. Without a
variant, the devices choose between the two. The other variants are `cpu`, `convolutional` and
`debug`.
"""

from typing import Any

from jaxwm import Config
from jaxwm.agents.planet import PlanetConfig
from jaxwm.envs.config import budget_for, episode_limit, published_action_repeat

ACCELERATOR = {
    "device": "accelerator",
    "env.count": 8,
    "evaluation.envs": 10,
    "schedule.random_steps": 8000,  # One whole episode in each environment.
    # The paper's 100 updates per 1,000 steps, spread so that every tick has some to overlap.
    "schedule.every": 10,
    "schedule.updates": 1,
    "schedule.overlap": True,
    "agent.model.precision": "bfloat16",
}

CPU = {
    "env.name": "dmc/cartpole-swingup",
    "env.image_size": 32,
    "replay.capacity": 200_000,
    "checkpoint_every": 10_000,
    "schedule.updates": 300,
    "schedule.batch_size": 16,
    "schedule.batch_length": 20,
    "agent.sample_latents": False,
    "agent.model.belief": 64,
    "agent.model.state": 12,
    "agent.model.hidden": 64,
    "agent.model.min_std": 0.03,
    "agent.model.head": (64, 64),
    "agent.model.activation": "elu",
    "agent.model.image_bits": 8,
    "agent.model.dequantise": False,
    "agent.model.image_side": 16,
    "agent.model.normalise": True,
    "agent.model.coder.embedding": 64,
    "agent.model.coder.hidden": (96, 96),
    "agent.model.coder.images": "dense",
    # A wider blur draws a misplaced thin object towards the real one.
    "agent.loss.image": 0.03,
    "agent.loss.blurred_image": 0.3,
    "agent.loss.vector": 10.0,
    "agent.loss.kl_posterior_share": 0.3,
    "agent.loss.free_nats": 1.0,
    "agent.optimiser.learning_rate": 4e-3,
    "agent.optimiser.clip": 100.0,
    "agent.optimiser.warmup_updates": 50,
    "agent.planner.horizon": 16,
    "agent.planner.iterations": 6,
    "agent.planner.candidates": 40,
    "agent.planner.elites": 6,
    "agent.planner.kept_elites": 2,
    "agent.planner.warm_start": True,
    "agent.planner.noise_colour": 1.0,
}
# With no frames to draw, a wider model is still quick.
CPU_VECTORS = {
    "schedule.batch_size": 32,
    "schedule.batch_length": 12,
    "agent.model.belief": 96,
    "agent.model.state": 24,
    "agent.model.hidden": 96,
    "agent.model.activation": "silu",
    "agent.model.coder.embedding": 96,
    "agent.model.coder.hidden": (128,),
    "agent.loss.reward": 10.0,
    "agent.loss.overshooting_distance": 3,
    "agent.optimiser.learning_rate": 3e-3,
    # Gentle actions rarely find a reward that takes force, such as a spinning finger's.
    "agent.exploration": 0.5,
    "agent.planner.noise_scale": 2.0,
    "agent.planner.noise_colour": 0.5,
    "agent.planner.horizon": 12,
    "agent.planner.iterations": 3,
    "agent.planner.candidates": 96,
}
OVERSHOOTING = {"agent.loss.overshooting_reward": 10.0}
# They reach to 8, so they are for scaled rewards.
REWARD_BINS = {"agent.model.reward_bins": 17, "agent.model.reward_limit": 2.2}

# The paper's kind of encoder and decoder, on frames as they are. Only the loss sees a blur.
CONVOLUTIONAL = {
    **CPU,
    "schedule.batch_size": 10,
    "schedule.batch_length": 16,
    "agent.model.image_side": None,
    "agent.model.coder.images": "convolutional",
    "agent.model.coder.depth": 16,
    "agent.model.coder.embedding": 128,
    "agent.loss.reward": 15.0,
    "agent.loss.image": 0.004,
    "agent.loss.blurred_image": 0.9,
    "agent.optimiser.learning_rate": 2e-3,
    "agent.planner.candidates": 96,
    "agent.planner.elites": 10,
}

DEBUG = {
    **CPU,
    "quick_compile": True,
    "report.diagnose": False,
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
    "agent.model.coder.images": "convolutional",
    "agent.model.coder.depth": 2,
    "agent.model.coder.hidden": (16,),
    "agent.loss.image": 0.16,
    "agent.loss.blurred_image": 0.0,
    "agent.planner.horizon": 4,
    "agent.planner.iterations": 2,
    "agent.planner.candidates": 16,
}

VARIANTS: dict[str, dict[str, Any]] = {
    "accelerator": ACCELERATOR,
    "cpu": CPU,
    "convolutional": CONVOLUTIONAL,
    "debug": DEBUG,
}


def for_vectors(config: Config) -> dict[str, Any]:
    """The `cpu` variant's settings where there is no image."""
    overshooting = OVERSHOOTING if config.agent.loss.overshooting_distance else {}
    return CPU_VECTORS | overshooting | ({} if config.scaling.rewards is False else REWARD_BINS)


def get_config(variant: str = "") -> Config:
    """The dataclasses' defaults are the paper's, so a variant lists only what it changes."""

    def task_defaults(config: Config) -> dict[str, Any]:
        env = config.env
        defaults: dict[str, Any] = {
            "env.action_repeat": published_action_repeat(env),
            # dm_control's episodes end only by time limit. Other tasks may terminate.
            "agent.model.continuation": not env.is_control_suite,
        }
        if variant in ("cpu", "convolutional"):
            steps = budget_for(env, 50_000 if env.observation == "state" else 100_000)
            rounds = config.steps // config.schedule.every
            # The paper collects five episodes of 1,000 steps before it learns.
            episode = min(max(episode_limit(env), 200), 1000) if env.episode_steps else 1000
            defaults |= {
                "steps": steps,
                "eval_every": min(steps // 2, 25_000),
                "schedule.random_steps": 5 * episode,
                "env.rendering": "fast" if env.family == "dmc" else "standard",
                "agent.optimiser.decay_updates": config.updates + rounds * config.schedule.updates,
            }
        if variant == "cpu":
            defaults["agent.loss.blurred_side"] = 8
            if not (env.renders_observations or env.has_images):
                defaults |= for_vectors(config)
        elif variant == "convolutional":
            # A cart and a pole need few pixels, and learn sooner for the wider blur.
            defaults["agent.loss.blurred_side"] = 10 if env.domain == "cartpole" else 16
        return defaults

    return Config(PlanetConfig()).variant(variant, VARIANTS).with_defaults(task_defaults)
