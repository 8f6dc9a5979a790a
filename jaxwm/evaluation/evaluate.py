"""Evaluates a saved policy, and writes its results, videos and recordings."""

import contextlib
import dataclasses
import itertools
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax

from jaxwm import files, folders
from jaxwm.aliases import Json, PyTree, Settings
from jaxwm.envs.pool import Pool
from jaxwm.errors import UserError
from jaxwm.evaluation import seed_check
from jaxwm.evaluation.device_evaluator import evaluator_class
from jaxwm.evaluation.evaluator import (
    columns,
    summarise,
    video_size,
    warn_of_generated_clips,
)
from jaxwm.evaluation.recorder import Recorder
from jaxwm.evaluation.reports import Reports, write_episode_video, write_pictures
from jaxwm.evaluation.tasks import tasks_of
from jaxwm.inference.actor import Actor
from jaxwm.key_rules import matches
from jaxwm.parallel.devices import use_compilation_cache
from jaxwm.reporting import tables
from jaxwm.reporting.console import optional
from jaxwm.runs import provenance
from jaxwm.runs.config import Config
from jaxwm.runs.weights import Weights, read_weights

_ALL = sys.maxsize
_KEYS_READ = ("seed", "env", "evaluation", "quick_compile")
_SCORES = {"success_rate": "eval/success", "normalised_score": "eval/normalised_score"}
_VIDEO_KEYS = (
    "report.episodes", "report.context", "report.plan_step", "report.frames", "report.captions",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Request:
    """The options of `jaxwm evaluate`."""

    run: Path
    overrides: Settings = dataclasses.field(default_factory=dict)
    episodes: int | None = None
    step: int | str | None = None
    stochastic: bool = False
    video: bool = False
    record: Path | None = None
    out: Path | None = None


def evaluate(
    path: str | os.PathLike[str],
    episodes: int | None = None,
    *,
    step: int | str | None = None,
    stochastic: bool = False,
    overrides: Mapping[str, object] | None = None,
) -> dict[str, Json]:
    """Scores a run folder or an export, and returns what `jaxwm evaluate --json` prints.

    Args:
        path: the run folder or export.
        episodes: by default, the run's `evaluation.episodes`.
        step: picks a checkpoint, by number or as "best".
        stochastic: explores as in training.
        overrides: changes to the environment or to how the agent acts, by dotted key.
    """
    changes = dict(overrides or {})
    if episodes is not None:
        changes["evaluation.episodes"] = episodes
    return score(Request(files.as_path(path), changes, None, step, stochastic))


def score(request: Request) -> dict[str, Json]:
    """Evaluates a checkpoint. With no options, it repeats the evaluation that training made."""
    for folder in filter(None, (request.record, request.out)):
        folders.require_empty(folder)
    use_compilation_cache()
    weights = read_weights(request.run, request.step)
    config = _overridden(weights.config, request)
    config.require_effective(weights.spec)
    provenance.warn_of_other_versions(weights.path, weights.description)
    with _folder_for_results(weights, request) as out:
        return _score(weights, config, request, out)


@contextlib.contextmanager
def _folder_for_results(weights: Weights, request: Request) -> Iterator[Path]:
    """`--out`, or else a folder that no other evaluation has, even one that is running."""
    if request.out:
        yield request.out
        return
    for number in itertools.count():
        out = weights.path / "evaluations" / f"{weights.step}-{number}"
        try:
            if not out.exists():
                out.mkdir(parents=True)
                break
        except FileExistsError:
            continue
        except OSError:  # The scores of a read-only run are still printed.
            break
    try:
        yield out
    finally:
        for folder in (out, out.parent) if files.is_local(out) else ():
            with contextlib.suppress(OSError):
                folder.rmdir()  # Only if the evaluation has failed before it wrote anything.


def _score(weights: Weights, config: Config, request: Request, out: Path) -> dict[str, Json]:
    agent = config.build_agent(weights.spec)
    policy = weights.policy(agent)

    tasks = tasks_of(config)
    tasks.restore(weights, request.overrides)
    size = video_size(config.env, weights.spec) if request.video else None
    warn_of_generated_clips(env := config.evaluation_env)
    with Pool(env, size) as pool, folders.on_disk(out, writes=True) as pictures:
        pool.spec.require_same(weights.spec, f"the policy in {weights.path}")
        seed_check.warn_if_unseeded(pool)
        limit = config.evaluation.max_steps
        count = request.episodes or config.evaluation.episodes
        actor = Actor(agent, config.quick_compile)
        plain = evaluator_class(pool)(pool, actor, config.seed, limit, request.stochastic, size)
        evaluator = tasks.evaluator(plain)
        reports = Reports(agent, evaluator, config)
        shown_count = reports.shown if request.video and not weights.is_export else 0
        recorder = request.record and Recorder(request.record, evaluator)
        recorded = _ALL if request.record else shown_count
        ended = []
        for episode in evaluator.run(policy, count, recorded, _ALL if request.video else 0):
            if recorder:
                recorder.add(episode)
            if request.video:
                write_episode_video(pictures, episode, config.report)
            unneeded: PyTree = {} if episode.number < shown_count else {"steps": [], "extras": []}
            ended.append(dataclasses.replace(episode, frames=[], captions=[], **unneeded))
        if recorder:
            recorder.finish()
        ended.sort(key=lambda episode: episode.number)
        further = evaluator.further_scores(policy, count, ended)
        if shown_count:
            state = jax.device_put(weights.restore(agent, lambda state: state))
            write_pictures(pictures, reports.of(state, ended, scores=False))

    tallies = [episode.tally for episode in ended]
    table = columns(tallies)
    means = summarise(tallies, env)
    others = [name for name in table if name not in ("return", "length", "success")]
    result: dict[str, Json] = {
        "env": env.name,
        "step": weights.step,
        "stochastic": request.stochastic,
        "mean_return": means["eval/return"],
        "std_return": means["eval/return_std"],
        **{name: means[key] for name, key in _SCORES.items() if key in means},
        **{f"mean_{name}": means[f"eval/{name}"] for name in others},
        **{name.partition("/")[2]: value for name, value in further.items()},
        "returns": table["return"],
        "lengths": table["length"],
        "seeds": [tally.seed for tally in tallies],
        "physics_errors": evaluator.physics_errors,
    }
    if names := [task.name for task in map(evaluator.task_of, ended) if task]:
        result["tasks"] = names
    with optional(f"Writing the result to {out}"):
        files.write_json(out / "result.json", {**result, "config": config.to_json()})
        tables.write_results(out, result["seeds"], table)
        result["folder"] = str(out)
    return result


def _overridden(config: Config, request: Request) -> Config:
    config = config.override(request.overrides)
    agent = config.agent
    for key in request.overrides:
        if matches(key, agent.exploring_keys):
            if not request.stochastic:
                raise UserError(f"{key} needs --stochastic")
        elif matches(key, _VIDEO_KEYS):
            if not request.video:
                raise UserError(f"{key} needs --video")
        elif key in tasks_of(config).dataset_keys:
            continue
        elif key == "env.count" or not matches(key, _KEYS_READ + agent.acting_keys):
            raise UserError(f"{key} cannot be changed in an evaluation")
    return config.checked()
