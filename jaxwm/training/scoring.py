"""Evaluates a saved policy, and writes its results, videos and recordings."""

import dataclasses
import fnmatch
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxwm import files, settings
from jaxwm.agents.base import Predictor
from jaxwm.data import dataset
from jaxwm.envs.pool import Pool
from jaxwm.errors import UserError
from jaxwm.reporting import videos
from jaxwm.reporting.console import optional
from jaxwm.training.actor import Actor
from jaxwm.training.config import Config
from jaxwm.training.devices import use_compilation_cache
from jaxwm.training.evaluation import Episode, Evaluator
from jaxwm.training.previews import Previews
from jaxwm.training.weights import read_weights

_VIDEO_SIZE = 256
_KEYS_READ = (
    "seed", "env.*", "evaluation.*", "agent.*", "quick_compile",
    "report.episodes", "report.context", "report.plan_step", "report.frames",
)  # fmt: skip
_KEYS_FOR_TRAINING = ("env.count", "agent.loss.*", "agent.*optimiser.*", "agent.model.*")
_KEYS_THAT_KEEP_THE_MODEL = ("*.precision", "*.convolution")


@dataclasses.dataclass(frozen=True)
class Request:
    """The options of `jaxwm evaluate`."""

    run: Path
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    episodes: int | None = None
    step: int | str | None = None
    stochastic: bool = False
    video: bool = False
    record: Path | None = None
    out: Path | None = None


def score(request: Request) -> dict[str, Any]:
    """With no options, repeats the evaluation that training made of the same checkpoint."""
    for folder in filter(None, (request.record, request.out)):
        files.require_empty(folder)
    use_compilation_cache()
    weights = read_weights(request.run, request.step)
    config = _overridden(weights.config, request)
    agent = config.agent.build(weights.spec)
    policy = jax.device_put(weights.restore(agent, agent.policy))
    numbered = (
        weights.path / "evaluations" / f"{weights.env_steps}-{n}" for n in itertools.count()
    )
    out = request.out or next(folder for folder in numbered if not folder.exists())

    has_cameras = any(entry.kind == "image" for entry in weights.spec.entries)
    renders = request.video and not (config.env.family == "factory" and has_cameras)
    video_size = _VIDEO_SIZE if renders else None
    env = dataclasses.replace(config.env, count=config.evaluation.envs)
    with Pool(env, video_size) as pool:
        pool.spec.require_same(weights.spec, f"the policy in {weights.path}")
        limit, count = config.evaluation.max_steps, request.episodes or config.evaluation.episodes
        evaluator = Evaluator(
            pool,
            Actor(agent, config.quick_compile),
            config.seed,
            limit,
            request.stochastic,
            video_size,
        )
        if request.record:
            dataset.write_header(request.record, pool.spec, env)
        tallies, shown = {}, []
        for episode in evaluator.run(
            policy, count, count if request.record or request.video else 0
        ):
            tallies[episode.number] = episode.tally
            if request.record:
                dataset.write_episode(request.record, episode.number, episode.rows)
            if request.video:
                _write_video(out, episode)
                if episode.number < config.report.episodes:
                    shown.append(dataclasses.replace(episode, frames=[]))
        if shown and isinstance(agent, Predictor) and not weights.is_export:
            state = jax.device_put(weights.restore(agent, lambda state: state))
            shown.sort(key=lambda episode: episode.number)
            Previews(evaluator, config.report).write(out, state, shown)

    returns = [tallies[number].reward for number in range(count)]
    result = {
        "env": env.name,
        "env_steps": weights.env_steps,
        "stochastic": request.stochastic,
        "mean_return": float(np.mean(returns)),
        "std_return": float(np.std(returns)),
        "returns": returns,
        "lengths": [tallies[number].simulator_steps for number in range(count)],
        "seeds": [tallies[number].seed for number in range(count)],
        "physics_errors": evaluator.physics_errors,
    }
    with optional(f"Writing the result to {out}"):
        files.write_json(out / "result.json", {**result, "config": config.to_json()})
        result["folder"] = str(out)
    return result


def _overridden(config: Config, request: Request) -> Config:
    config = config.override(request.overrides)
    for key in request.overrides:
        is_fixed = _matches(key, _KEYS_FOR_TRAINING) and not _matches(
            key, _KEYS_THAT_KEEP_THE_MODEL
        )
        if is_fixed or not _matches(key, _KEYS_READ):
            raise UserError(f"{key} cannot be changed in an evaluation")
        if key == "agent.exploration" and not request.stochastic:
            raise UserError(f"{key} needs --stochastic")
        if key.startswith("report.") and not request.video:
            raise UserError(f"{key} needs --video")
    return settings.checked(config)


def _matches(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatch(key, pattern) for pattern in patterns)


def _write_video(folder: Path, episode: Episode) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    cameras = [frames for frames in episode.rows.observation.values() if frames.ndim == 4]
    frames = episode.frames or videos.grid(
        [[videos.as_rgb(camera[: videos.MAX_FRAMES]) for camera in cameras]]
    )
    with optional("The episode's video"):
        videos.write_video(folder / f"episode-{episode.number:03d}.mp4", frames)
