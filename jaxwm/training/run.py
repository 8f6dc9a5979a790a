"""All the state of a run: how it starts, is saved, and is taken up again."""

import collections
import dataclasses
import itertools
import logging
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxwm.agents import base
from jaxwm.agents.schedule import UPDATE, Phase
from jaxwm.aliases import Json
from jaxwm.data import chunks, rows
from jaxwm.data.draws import Draw, Sources
from jaxwm.data.replay import Replay
from jaxwm.data.selection import Selection
from jaxwm.envs.pool import Pool
from jaxwm.errors import UserError
from jaxwm.evaluation.tasks import SingleTask, tasks_of
from jaxwm.inference.actor import Actor
from jaxwm.parallel.devices import Devices
from jaxwm.reporting.timing import Stopwatch
from jaxwm.runs import random_streams, resuming, weights
from jaxwm.runs.checkpoints import Checkpoint, Checkpoints, Saver, Snapshot
from jaxwm.runs.config import Config
from jaxwm.runs.random_streams import Purpose
from jaxwm.training import memory
from jaxwm.training.collector import Collector, HostCollector
from jaxwm.training.device_collector import DeviceCollector
from jaxwm.training.learner import Learner, LearnerCounters

log = logging.getLogger(__name__)

_FRESH = "fresh_cursors"
# Rises when a reader is corrected, since the same dataset may then give other rows.
_READERS_REVISION = 3


@dataclasses.dataclass
class Milestones:
    """Where in one phase each periodic task last ran, and how far an offline phase has come."""

    position: int = 0
    logged: int = 0
    evaluated: int = 0
    saved: int = 0


class Start(NamedTuple):
    """The run's counters at the start of a collecting phase."""

    ticks: int = 0
    env_steps: int = 0


@dataclasses.dataclass
class Scores:
    """The best and the latest return of an evaluation."""

    best: float | None = None
    latest: float | None = None
    latest_moment: list[int] | None = None
    random: list[float] | None = None  # Of random actions, in each of an evaluation's episodes.


class Run:
    """A run's state. Call `start` or `resume` before anything else."""

    def __init__(
        self,
        config: Config,
        pool: Pool,
        devices: Devices,
        dataset: str | None,
        tasks: SingleTask | None = None,
    ) -> None:
        self.config = config = config.knowing(pool.config)
        self.pool = pool
        self.devices = devices
        self.dataset = dataset
        self.hosts = devices.hosts
        self._held = held = devices.hosts.held(config.env.count)
        env = dataclasses.replace(config.env, task_vector=())
        devices.follow(repr((config.agent, config.schedule, env)), self._progress)
        devices.compiler_options = config.gpu_options
        self.agent = config.build_agent(pool.spec)
        self.actor = Actor(self.agent, config.quick_compile, devices)

        self.tasks = tasks or tasks_of(config)
        self.selection: Selection | None = None
        self._checksum: int | None = None
        if config.can_hold_out and dataset:
            selection = self.tasks.read(dataset, pool.spec, devices.runs)
            self.selection = selection if config.agent.keeps_dataset else None
            self._checksum = selection.checksum
            self.hosts.require_same(self._checksum, f"the contents of {dataset}")
        sizes = self.selection.sizes if self.selection else ()
        self._declared = base.phases(self.agent, config.budget(*sizes))
        self._loaded: list[str] = []  # The components that a warm start has brought.

        shapes = {key: (size,) for key, size in config.env.info_targets.items()}
        extras = {**self.agent.stored_extras, **rows.info_extras(shapes, has_info=())}
        layout = rows.layout(pool.spec, extras)
        ring_size = memory.replay_capacity(config, self.phases, layout, devices) // config.env.count
        self.replay = Replay(layout, ring_size * len(held), len(held), held.start)
        sources = Sources(self.replay, self.selection, pool.judge_goals)
        memory.require_room_for_batches(self.phases, sources, devices.runs)
        draws = (draw for phase in self.phases for job in phase.jobs for draw in job.listed_draws)
        for draw in draws:
            if (draw.kind, draw.source) == ("windows", "dataset") and not sources.can_draw(draw):
                whole = "one episode" if draw.stride else "the dataset"
                raise UserError(
                    f"no {draw.span} rows in a row of {whole} are all selected; see "
                    "dataset.subsample, dataset.span and dataset.holdout"
                )
        self.learner = Learner(self.agent, config, sources, devices)
        self.collector: Collector
        if pool.config.is_jax:
            self.collector = DeviceCollector(config, pool, self.agent, self.learner, devices)
        else:
            self.collector = HostCollector(config, pool, self.actor, self.replay, self.hosts)

        self._files: list[chunks.File] = []  # Of the replay, as of the last save.
        self._starts: dict[str, Start] = {}  # Of the collecting phases that have begun.
        self.milestones: dict[str, Milestones] = collections.defaultdict(Milestones)
        self.scores = Scores()
        self.stopwatch = Stopwatch()
        self.metrics_size = 0

    @property
    def phases(self) -> list[Phase]:
        """The agent's phases, but for those whose result a warm start has brought."""
        return [phase for phase in self._declared if not phase.is_covered_by(self._loaded)]

    @property
    def env_steps(self) -> int:
        """Simulator steps so far."""
        return self.collector.counters.env_steps

    @property
    def step(self) -> int:
        """Progress in the budget's unit: simulator steps, or updates if the run collects none."""
        return self.env_steps if self.config.steps else self.learner.counters.updates

    @property
    def has_begun(self) -> bool:
        """Whether it has taken a step or made an update."""
        return bool(self.env_steps or self.learner.counters.done)

    @property
    def is_finished(self) -> bool:
        """Whether every phase has finished."""
        return all(map(self.has_finished, self.phases))

    @property
    def windows(self) -> Draw | None:
        """The last phase's draw, if the agent learns from windows alone."""
        draws = [job.draws for job in self.phases[-1].jobs if job.name == UPDATE]
        return next((x for x in draws if isinstance(x, Draw) and x.kind == "windows"), None)

    def example_batch(self) -> rows.Rows | None:
        """A batch of those windows to look at. Training never draws it."""
        draw = self.windows
        sources = self.learner.sources
        if not (draw and sources.can_draw(draw)):
            return None
        rng = random_streams.generator(self.config.seed, Purpose.REPORT, self.step)
        return sources.draw(draw, [rng]).map(lambda x: x[0])

    def begin(self, phase: Phase) -> None:
        """Notes where a collecting phase starts, unless it has begun before."""
        if phase.collects:
            now = Start(self.collector.counters.ticks, self.env_steps)
            start = self._starts.setdefault(phase.name, now)
            self.collector.begin(phase, start.ticks)

    def position(self, phase: Phase) -> int:
        """How far a phase has come, in its own unit."""
        if not phase.collects:
            return self.milestones[phase.name].position
        if not (start := self._starts.get(phase.name)):
            return 0
        ends = [later.env_steps for later in self._starts.values() if later > start]
        return min(ends, default=self.env_steps) - start.env_steps

    def scheduled_steps(self, phase: Phase) -> int:
        """The steps of a phase, if no episode had cut an action repeat short."""
        ticks = self.collector.counters.ticks - self._starts[phase.name].ticks
        return ticks * self.config.env.count * self.config.env.action_repeat

    def has_finished(self, phase: Phase) -> bool:
        """Whether a phase's budget is spent and its last report made."""
        milestones = self.milestones[phase.name]
        reported = milestones.evaluated if phase.evaluates else milestones.logged
        return phase.length <= self.position(phase) == reported

    def note_evaluation(self, score: float) -> bool:
        """Keeps the return of the present weights, and says whether it is the best so far."""
        is_best = self.scores.best is None or score > self.scores.best
        best = score if is_best else self.scores.best
        self.scores = Scores(best, score, self._moment(), self.scores.random)
        return is_best

    def start(self) -> None:
        """Starts from fresh weights or a warm start, and fills the replay from a dataset."""
        if self.dataset and not self.selection:
            self._fill_replay()
            self.learner.sources.fresh.cursors[:] = self.replay.written
        self.learner.initialise()
        fresh = self.tasks.prepare(self.agent, jax.device_get(self.learner.state))
        state, self._loaded = resuming.warm_start(fresh, self.config, self.pool.spec)
        if self.config.warm_start.sources():
            checksums = [zlib.crc32(leaf.tobytes()) for leaf in jax.tree.leaves(state)]
            self.hosts.require_same(checksums, "the weights of the warm start")
        self.learner.state = self.devices.replicate(state)
        for phase in self._declared:
            if phase.is_covered_by(self._loaded):
                log.info("Skipping the %s phase: its result has been loaded.", phase.name)

    def snapshot(self, saver: Saver) -> Snapshot:
        """A copy of this moment on the host, for the next checkpoint."""
        self.learner.accumulator.fetch()
        kept, new = chunks.divide(self.replay, self._files, self.pool.numbers)
        self._files = kept + new
        arrays = {}
        by_env = self.collector.arrays_by_env()
        if any(x.fresh_first for p in self.phases for job in p.jobs for x in job.listed_draws):
            streams = np.array(self.pool.numbers, int) - self.replay.first
            by_env[_FRESH] = self.learner.sources.fresh.cursors[streams]
        if self.hosts.is_leader:
            arrays = weights.copied_arrays(weights.STATE, self.learner.state)
            arrays |= self.collector.other_arrays()
        unwritten = saver.copy_rows(self.replay, new)
        entries = [entry for file in self._files for entry in file.entries]
        return Snapshot(self.step, entries, unwritten, by_env, arrays, self._manifest())

    def _manifest(self) -> dict[str, Json]:
        is_evaluated = self.scores.latest_moment == self._moment()
        unfinished = itertools.filterfalse(self.has_finished, self.phases)
        return {
            "eval_return": self.scores.latest if is_evaluated else None,
            "seconds": self.stopwatch.seconds,
            "metrics_size": self.metrics_size,
            "loaded": self._loaded,
            "untrained": [x.provides for x in unfinished if x.provides],
            "ring_size": self.replay.ring_size,
            "dataset_checksum": self._checksum,
            "dataset_readers": _READERS_REVISION,
            "scores": dataclasses.asdict(self.scores),
            "milestones": {name: dataclasses.asdict(x) for name, x in self.milestones.items()},
            "starts": dict(self._starts),
            "learner": dataclasses.asdict(self.learner.counters),
            "collector": dataclasses.asdict(self.collector.counters),
        }

    def resume(self, checkpoints: Checkpoints) -> None:
        """Takes up the newest recent checkpoint that is whole in all its parts."""

        def read(checkpoint: Checkpoint) -> dict[str, np.ndarray]:
            with self.hosts.failing_together():
                self.replay.written[:] = 0
                entries = checkpoint.chunks()
                self._files = chunks.load(checkpoints.replay_folder, entries, self.replay)
                return checkpoint.arrays()

        # The best may be much older, and going back to it would discard everything since.
        candidates = checkpoints.all()[: self.config.keep_checkpoints]
        try:
            checkpoint, arrays = weights.first_whole(candidates, read)
        except UserError as error:
            raise UserError(
                f"no recent checkpoint is whole, and nothing was changed: {error}"
            ) from error
        self._restore(checkpoint.manifest(), arrays, checkpoint)
        self._require_phases_in_order()
        if self.hosts.is_leader:
            for damaged in candidates[: candidates.index(checkpoint)]:
                checkpoints.set_aside(damaged)

    def _restore(
        self, manifest: Mapping[str, Json], arrays: dict[str, np.ndarray], checkpoint: Checkpoint
    ) -> None:
        if self._checksum not in (None, manifest["dataset_checksum"]):
            change = f"{self.dataset} has changed since this run began"
            if manifest.get("dataset_readers") == _READERS_REVISION:
                raise UserError(f"{change}; restore it, or choose another --workdir")
            log.warning("%s, or this release reads it more correctly. The run goes on.", change)
        like = jax.eval_shape(self.agent.init, jax.random.key(0))
        stored = weights.under(weights.STATE, arrays)
        state = weights.fill_arrays(like, weights.array_names(like), stored, checkpoint.path)
        self.learner.state = self.devices.replicate(state)
        self.learner.accumulator.counters = LearnerCounters.from_json(manifest["learner"])
        self.milestones.update({k: Milestones(**x) for k, x in manifest["milestones"].items()})
        self.scores = Scores(**manifest["scores"])
        self.metrics_size = manifest["metrics_size"]
        self.stopwatch.earlier_seconds = manifest["seconds"]
        self._loaded = manifest["loaded"]
        # In a checkpoint of release 0.1.0, collecting is one phase.
        first = [phase.name for phase in self.phases if phase.collects][:1]
        starts = manifest.get("starts", dict.fromkeys(first, ()))
        self._starts = {name: Start(*start) for name, start in starts.items()}

        if _FRESH in arrays:
            self.learner.sources.fresh.cursors[:] = arrays[_FRESH][self._held]
        self.collector.restore(manifest["collector"], arrays, checkpoint.path)

    def _require_phases_in_order(self) -> None:
        unfinished = list(itertools.dropwhile(self.has_finished, self.phases))
        is_reopened = any(map(self.position, unfinished[1:]))
        if is_reopened and unfinished[0].collects:
            raise UserError(
                f"this run has moved on from its {unfinished[0].name} phase, which these "
                "settings would lengthen; choose another --workdir"
            )
        collecting = [phase for phase in self.phases if phase.collects]
        left = sum(max(x.length - self.position(x), 0) for x in collecting)
        slack = len(collecting) * self.config.env.count * self.config.env.action_repeat
        if left and self.env_steps + left >= sum(x.length for x in collecting) + slack:
            raise UserError(
                f"this run is at step {self.env_steps}, and its phases would need {left} more, "
                f"which is beyond its budget; raise steps to {self.env_steps + left}"
            )
        has_stopped_collecting = self.env_steps and not self.config.steps
        if has_stopped_collecting or is_reopened:
            raise UserError(
                "this run has moved on from its offline updates, so `updates` cannot rise and "
                "`steps` cannot be 0; choose another --workdir"
            )

    def _progress(self) -> tuple[int, int]:
        offline = sum(milestones.position for milestones in self.milestones.values())
        return self.collector.counters.ticks, offline

    def _moment(self) -> list[int]:
        return [self.env_steps, sum(self.learner.counters.done.values())]

    def _fill_replay(self) -> None:
        sizes = np.zeros(self.config.env.count, np.int64)
        shards = sizes.reshape(-1, len(self._held))
        for block in self.tasks.blocks(str(self.dataset), self.pool.spec, self.devices.runs):
            for part in rows.split_episodes(block, len(sizes)):
                emptiest = shards.sum(1).argmin()
                stream = int(emptiest * len(self._held) + shards[emptiest].argmin())
                sizes[stream] += len(part.reward)
                if stream in self._held:
                    self.replay.extend(stream - self.replay.first, part)
        self.hosts.require_same(sizes.tolist(), f"the contents of {self.dataset}")
        if sizes.max() > self.replay.ring_size:
            needed = sizes.max() * len(sizes)
            raise UserError(f"{self.dataset} needs a replay.capacity of at least {needed}")
