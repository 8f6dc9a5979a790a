"""Makes a dataset of one task or several: at random, or from policies trained for the purpose."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxwm import files, settings
from jaxwm.aliases import Json
from jaxwm.data import rows
from jaxwm.data.config import UNTRAINED, DatasetConfig, Quality
from jaxwm.data.formats import native
from jaxwm.envs.pool import Pool
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.evaluation.evaluator import Evaluator
from jaxwm.inference import exporting
from jaxwm.inference.actor import Actor, RandomActor
from jaxwm.integers import ceil_div
from jaxwm.parallel.devices import Devices
from jaxwm.runs import provenance, random_streams
from jaxwm.runs.checkpoints import Checkpoint, Checkpoints
from jaxwm.runs.config import Config
from jaxwm.runs.config_files import load_config
from jaxwm.runs.random_streams import Purpose
from jaxwm.runs.weights import read_weights
from jaxwm.training.loop import StopRequest
from jaxwm.training.train_together import Trainer, train_together

log = logging.getLogger(__name__)

# A medium policy is the first that has come this far from random towards the best (Fu et al. 2020).
_MEDIUM_SHARE = 1 / 3
_MEDIUM_CANDIDATES = 20
_MEDIUM_KEYS = ("keep_checkpoints", "eval_every", "checkpoint_every")
_RANDOM_KEYS = ("seed", "env.", "evaluation.max_steps")


class Trained(NamedTuple):
    """A behaviour policy."""

    run: Path
    checkpoint: Checkpoint


def require_effective(keys: Iterable[str], quality: Quality) -> None:
    """Refuses config keys that collecting at this quality would not heed."""
    for key in keys:
        if quality in UNTRAINED and not key.startswith(_RANDOM_KEYS):
            raise UserError(f"{key} would do nothing: {quality} actions need no training")
        if quality.startswith("medium") and key in _MEDIUM_KEYS:
            raise UserError(f"{key} is fixed by the search for a medium policy")


def behaviour(config: Config, quality: Quality) -> Config:
    """`config`, set to keep all its steps for a replay, and the candidates for a medium policy.

    The devices do not change it: what a dataset holds should not depend on where it was made.
    """
    config = config.arranged(config.is_for_accelerator)
    if quality not in UNTRAINED:  # Two qualities share each run, so both need the same replay.
        env = config.env
        decisions = env.count * ceil_div(config.steps, env.count * env.action_repeat)
        # Each reset takes a row too. Frames are large, and come in long episodes.
        needed = round(decisions * (1.25 if env.renders_observations else 2))
        config = config.preset({"replay.capacity": max(config.replay.capacity, needed)})
    if not quality.startswith("medium"):
        return config
    every = max(config.steps // _MEDIUM_CANDIDATES, 1)
    kept = dict(zip(_MEDIUM_KEYS, (2 * _MEDIUM_CANDIDATES, every, every), strict=True))
    return config.preset({"name": f"{config.name}-medium", **kept})


def behaviour_for(config: Config, spec: Spec) -> Config:
    """The config that collects a run's own dataset, on the same task and observations."""
    dataset = config.dataset
    env = settings.flatten(config.env)
    assert dataset.collect
    if dataset.collect in UNTRAINED:
        return config
    task = {f"env.{key}": value for key, value in env.items() if key != "count"}
    try:
        trained = load_config(dataset.behaviour).preset(task | {"seed": config.seed})
        trained.agent.build(spec)
    except UserError as error:
        raise UserError(f"dataset.behaviour is {dataset.behaviour}: {error}") from error
    return behaviour(trained, dataset.collect)


class Collection:
    """The dataset that `wanted` asks for, from a run of the config `behaviour`."""

    def __init__(self, behaviour: Config, wanted: DatasetConfig) -> None:
        assert wanted.collect
        self._behaviour = behaviour
        self._quality = wanted.collect
        self._count = wanted.episodes
        self.needs_training = wanted.collect not in UNTRAINED

    def train(self, train_on: Trainer, devices: Devices, stop: StopRequest, folder: Path) -> None:
        """Trains or resumes the behaviour policy in `folder`."""
        train_on(devices, stop, self._behaviour, folder)

    def write(self, out: Path, folder: Path) -> None:
        """Writes the dataset to `out`, whole or not at all. Random actions ignore `folder`."""
        env = dataclasses.replace(self._behaviour.env, count=1)
        with Pool(env) as pool, files.staged(out) as partial:
            native.write_header(partial, pool.spec, self._behaviour.env)
            trained = self._choose(pool, self._behaviour, folder)
            logged = episodes(pool, self._behaviour, self._quality, self._count, trained)
            for number, episode in enumerate(logged):
                native.write_episode(partial, number, episode)

    def _choose(self, pool: Pool, config: Config, run: Path) -> Trained | None:
        """The run's medium checkpoint for those qualities, and otherwise its last."""
        if not self.needs_training:
            return None
        if self._quality.startswith("medium"):
            return Trained(run, _medium(run, _at_random(pool, config)))
        return Trained(run, Checkpoints(run).all()[0])


def episodes(
    pool: Pool, config: Config, quality: Quality, count: int, trained: Trained | None
) -> Iterator[rows.Rows]:
    """The episodes of a dataset of this quality."""
    evaluator = _at_random(pool, config)
    policy = None
    if quality == "scripted":
        yield from _scripted(evaluator, count)
        return
    if trained:
        if quality.endswith("replay"):
            yield from _replayed(*trained)
            return
        weights = read_weights(trained.run, trained.checkpoint.step)
        agent = weights.build_agent()
        policy = weights.policy(agent)
        actor = Actor(agent, weights.config.quick_compile)
        evaluator = dataclasses.replace(evaluator, actor=actor, explore=quality == "medium")
    yield from (episode.rows for episode in evaluator.run(policy, count, recorded=count))


def _scripted(evaluator: Evaluator, count: int) -> Iterator[rows.Rows]:
    """The episodes of the environment's own collector, but for those that it ends at once."""
    pool = evaluator.pool
    for number in range(count):
        seed = random_streams.derive(evaluator.seed, Purpose.EVALUATION_EPISODE, number)
        steps = pool.call("scripted_episode", {0: (seed, evaluator.max_steps)})[0]
        if len(steps) > 1:
            episode = rows.stack(rows.layout(pool.spec), [rows.single(*x) for x in steps])
            episode.is_last[-1] = True
            yield episode


def _at_random(pool: Pool, config: Config) -> Evaluator:
    # A dataset's episodes must not start where a learner's evaluations will.
    seed = random_streams.derive(config.seed, Purpose.DATASET, 0)
    return Evaluator(pool, RandomActor(pool.spec), seed, config.evaluation.max_steps)


def _medium(run: Path, at_random: Evaluator) -> Checkpoint:
    random = float(np.mean([episode.stats.reward for episode in at_random.run(None, 10)]))
    returns = [(c, c.manifest()["eval_return"]) for c in reversed(Checkpoints(run).all())]
    scored = [(checkpoint, score) for checkpoint, score in returns if score is not None]
    best = max(score for _, score in scored)
    if best <= random:
        raise UserError(f"{run} never beat random actions ({random:.4g}), so no policy is medium")
    checkpoint, score = next(x for x in scored if x[1] >= random + _MEDIUM_SHARE * (best - random))
    log.info(
        "The medium policy is that of step %d: %.4g, between %.4g at random and %.4g at best.",
        *(checkpoint.step, score, random, best),
    )
    return checkpoint


def _replayed(run: Path, checkpoint: Checkpoint) -> Iterator[rows.Rows]:
    """Every episode that the replay held at a checkpoint. One that was cut off is truncated."""
    if any(own[0].start for own in native.by_stream(run, checkpoint.chunks()).values()):
        raise UserError(
            f"the replay of {run} has lost its first episodes; collect with a higher "
            "replay.capacity, by an agent that keeps its replay, such as sac:cpu"
        )
    for read in native.replay_streams(run, checkpoint.chunks()):
        yield from (x for x in rows.split_episodes(read().rows) if len(x.reward) > 1)


# Makes a dataset of several tasks, with one behaviour policy for each, all trained in lockstep.

# Nobody reads dozens of these.
_NO_REPORTS = {
    "report.episodes": 0,
    "report.tensorboard": False,
    "report.page": False,
    "report.diagnose": False,
}


class TaskCollection(Collection):
    """Draws the tasks that `wanted` asks for, for runs of the config `behaviour`."""

    def __init__(self, behaviour: Config, wanted: DatasetConfig) -> None:
        super().__init__(behaviour, wanted)
        self._env = dataclasses.replace(behaviour.env, count=1)
        self._held_out = wanted.held_out_tasks or wanted.tasks // 2
        if self._held_out >= wanted.tasks:
            raise UserError(f"holding out {self._held_out} of {wanted.tasks} tasks leaves none")
        if self._env.task_vector:
            raise UserError("env.task_vector would do nothing: the tasks are drawn")
        seed = random_streams.derive(behaviour.seed, Purpose.TASKS)
        with Pool(self._env) as pool:
            request = seed, wanted.tasks - self._held_out, self._held_out
            self._vectors = pool.call("draw_tasks", {0: request})[0].tolist()
        self._configs = []
        for index, vector in enumerate(self._vectors):
            own = {"seed": random_streams.derive(seed, Purpose.TASKS, index)}
            self._configs.append(behaviour.preset(own | {"env.task_vector": vector} | _NO_REPORTS))

    def train(self, train_on: Trainer, devices: Devices, stop: StopRequest, folder: Path) -> None:
        """Trains or resumes every task's run, each in its own part of `folder`."""
        log.info("Training %d behaviour policies together. The first reports.", len(self._configs))
        named = {
            f"task {index}": (config, folder / native.task_name(index))
            for index, config in enumerate(self._configs)
        }
        train_together(train_on, devices, stop, named, only_first_speaks=True)

    def write(self, out: Path, folder: Path) -> None:
        """Writes the dataset to `out`, with each task's policy."""
        with Pool(self._env) as pool, files.staged(out) as partial:
            details: dict[str, Json] = {"tasks": self._vectors, "held_out": self._held_out}
            details["versions"] = provenance.versions()
            native.write_header(partial, pool.spec, self._env, **details)
            for index, config in enumerate(self._configs):
                name = native.task_name(index)
                pool.call("set_task", {0: config.env.task_vector})
                trained = self._choose(pool, config, folder / name)
                logged = episodes(pool, config, self._quality, self._count, trained)
                native.write_task(partial, index, rows.concatenate(list(logged)))
                if trained:
                    exported = partial / native.POLICIES / name
                    exporting.export(trained.run, exported, trained.checkpoint.step)
