"""Evaluates a saved policy, and writes its results, videos and recordings."""

import collections
import contextlib
import dataclasses
import itertools
import os
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np

from jaxwm import files, machine, redaction, settings
from jaxwm.aliases import Json, PyTree, Settings
from jaxwm.data import rows
from jaxwm.data.formats import native
from jaxwm.data.recording import Task
from jaxwm.envs.pool import Pool
from jaxwm.errors import UserError
from jaxwm.evaluation.evaluator import (
    SUCCESSES,
    Episode,
    Evaluator,
    check_seeding,
    columns,
    evaluator_class,
    summarise,
    video_size,
    warn_of_generated_clips,
)
from jaxwm.evaluation.predictions import score_on_data
from jaxwm.evaluation.reports import Reports, write_episode_video, write_pictures
from jaxwm.evaluation.tasks import tasks_of
from jaxwm.inference.actor import Actor
from jaxwm.parallel.process import prepared
from jaxwm.reporting import console
from jaxwm.reporting.console import optional
from jaxwm.runs import provenance, random_streams, run_folder
from jaxwm.runs.config import Config
from jaxwm.runs.random_streams import Purpose
from jaxwm.runs.weights import Weights, read_weights
from jaxwm.settings import key_matches

_ALL = sys.maxsize
_KEYS_READ = ("seed", "env", "evaluation", "quick_compile")
_SCORES = {
    "final_success": "eval/final_success",
    "success_rate": "eval/success",
    "normalised_score": "eval/normalised_score",
}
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
    trust: bool = False
    dataset: Sequence[str] = ()


def evaluate(
    path: str | os.PathLike[str],
    episodes: int | None = None,
    *,
    step: int | str | None = None,
    stochastic: bool = False,
    overrides: Mapping[str, object] | None = None,
    trust: bool = False,
    dataset: str | os.PathLike[str] | None = None,
) -> dict[str, Json]:
    """Scores a run folder or an export, and returns what `jaxwm evaluate --json` prints.

    Args:
        path: the run folder or export.
        episodes: by default, the run's `evaluation.episodes`.
        step: picks a checkpoint, by number or as "best".
        stochastic: explores as in training.
        overrides: changes to the environment or to how the agent acts, by dotted key.
        trust: imports and calls the code that somebody else's folder names.
        dataset: scores the world model's predictions of this data, in place of the policy.
    """
    changes = dict(overrides or {})
    if episodes is not None:
        changes["evaluation.episodes"] = episodes
    request = Request(files.as_path(path), changes, None, step, stochastic, trust=trust)
    return score(dataclasses.replace(request, dataset=[os.fspath(dataset)] if dataset else []))


def score(request: Request) -> dict[str, Json]:
    """Evaluates a checkpoint. With no options, it repeats the evaluation that training made."""
    for folder in filter(None, (request.record, request.out)):
        files.require_empty(folder)
    with prepared(), contextlib.ExitStack() as stack:
        weights = read_weights(request.run, request.step, request.trust)
        if request.dataset or not weights.config.env.exists:
            return _score_predictions(weights, request)
        if run_folder.CONTROLLER in weights.description:
            raise UserError(f"{weights.path} is a controller, which has a cost and no return")
        config = _overridden(weights.config, request)
        _require_usable(weights, config, request.overrides)
        config.require_effective(weights.spec)
        provenance.warn_of_other_versions(weights.path, weights.description)
        record, out = stack.enter_context(files.staged_together(request.record, request.out))
        out = out or stack.enter_context(_folder_for_results(weights))
        result = _score(weights, config, dataclasses.replace(request, record=record), out)
    return result | {"folder": str(request.out)} if request.out and "folder" in result else result


def _score_predictions(weights: Weights, request: Request) -> dict[str, Json]:
    for name in ("episodes", "stochastic", "video", "record"):
        if getattr(request, name):
            raise UserError(f"--{name} would do nothing where predictions are scored")
    place = files.staged(request.out) if request.out else _folder_for_results(weights)
    with place as out, files.on_disk(out, writes=True) as pictures:
        result = score_on_data(weights, request.dataset, request.overrides, pictures)
        with optional(f"Writing the result to {out}"):
            files.write_json(out / "result.json", result)
            result["folder"] = str(request.out or out)
    return result


@contextlib.contextmanager
def _folder_for_results(weights: Weights) -> Iterator[Path]:
    """A folder that no other evaluation has, even one that is running."""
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
    workers = env.count * env.worker_bytes if env.uses_workers else 0
    machine.require_room(workers, "the environments' workers need about", "lower evaluation.envs")
    with Pool(env, size) as pool, files.on_disk(out, writes=True) as pictures:
        pool.spec.require_same(weights.spec, f"the policy in {weights.path}")
        check_seeding(pool)
        limit = config.evaluation.max_steps
        count = request.episodes or config.evaluation.episodes
        actor = Actor(agent, config.quick_compile)
        seed = _seed_of_episodes(config, weights, policy, request)
        plain = evaluator_class(pool)(pool, actor, seed, limit, request.stochastic, size)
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

    episode_stats = [episode.stats for episode in ended]
    table = columns(episode_stats)
    means = summarise(episode_stats, env)
    others = [name for name in table if name not in ("return", "length", *SUCCESSES)]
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
        "seeds": [stats.seed for stats in episode_stats],
        "physics_errors": evaluator.physics_errors,
    }
    if names := [task.name for task in map(evaluator.task_of, ended) if task]:
        result["tasks"] = names
    with optional(f"Writing the result to {out}"):
        console.write_results(out, result["seeds"], table)
        shared = redaction.redacted(config.to_json())
        files.write_json(out / "result.json", {**result, "config": shared})
        result["folder"] = str(out)
    return result


def _seed_of_episodes(config: Config, weights: Weights, policy: PyTree, request: Request) -> int:
    """The run's own, unless its episodes have chosen the weights or are about to be learnt from."""
    if request.record:
        # A policy that is cloned from a recording then records other episodes than it was shown.
        sums = (zlib.crc32(np.asarray(x).tobytes()) for x in jax.tree.leaves(policy))
        return random_streams.derive(config.seed, Purpose.RECORDING, *sums)
    return random_streams.derive(config.seed, Purpose.CHOSEN) if weights.is_chosen else config.seed


def _require_usable(weights: Weights, config: Config, overrides: Settings) -> None:
    """Refuses a stranger's code, and a setting that an export has withheld."""
    if not weights.is_trusted:
        unpickles = config.agent.adapts and config.dataset.allow_pickle
        named = (
            run_folder.named_env_code(config.env, overrides) + ["dataset.allow_pickle"] * unpickles
        )
        run_folder.refuse_untrusted(weights.path, named)
    options = {f"env.options.{key}": value for key, value in config.env.options.items()}
    for key, value in (options | settings.flatten(config)).items():
        if key.startswith(("env.", "agent.")) and redaction.WITHHELD in str(value):
            raise UserError(f"an export holds no credentials; pass --config.{key}=VALUE")


def _overridden(config: Config, request: Request) -> Config:
    config = config.override(request.overrides)
    agent = config.agent
    for key in request.overrides:
        if key_matches(key, agent.exploring_keys):
            if not request.stochastic:
                raise UserError(f"{key} needs --stochastic")
        elif key_matches(key, _VIDEO_KEYS):
            if not request.video:
                raise UserError(f"{key} needs --video")
        elif key in tasks_of(config).dataset_keys:
            continue
        elif key == "env.count" or not key_matches(key, _KEYS_READ + agent.acting_keys):
            raise UserError(f"{key} cannot be changed in an evaluation")
    return config.checked()


# Saves an evaluation's episodes as a dataset.


class Recorder:
    """Writes each episode as it comes, or those of several tasks by task at the end."""

    def __init__(self, folder: Path, evaluator: Evaluator) -> None:
        self._folder = folder
        self._evaluator = evaluator
        self._pool = evaluator.pool
        self._by_task: dict[Task, list[rows.Rows]] = collections.defaultdict(list)

    def add(self, episode: Episode) -> None:
        """Takes a recorded episode."""
        if task := self._evaluator.task_of(episode):
            self._by_task[task].append(episode.rows)
        else:
            native.write_episode(self._folder, episode.number, episode.rows)

    def finish(self) -> None:
        """Writes what is left."""
        for number, episodes in enumerate(self._by_task.values()):
            native.write_task(self._folder, number, rows.concatenate(episodes))
        details = {"tasks": [task.vector for task in self._by_task]} if self._by_task else {}
        native.write_header(self._folder, self._pool.spec, self._pool.config, **details)
