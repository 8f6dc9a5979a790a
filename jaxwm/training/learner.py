"""Queues an agent's jobs on the devices, several updates to a compiled call."""

import collections
import contextlib
import dataclasses
import functools
import logging
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.agents.base import Agent
from jaxwm.agents.schedule import UPDATE, Job, Phase
from jaxwm.aliases import Array, Json, PyTree
from jaxwm.data.draws import Sources
from jaxwm.errors import RunError, UserError
from jaxwm.integers import ceil_div
from jaxwm.parallel.devices import Devices, Program, shapes_on
from jaxwm.reporting.timing import Stopwatch
from jaxwm.runs import random_streams
from jaxwm.runs.config import Config
from jaxwm.runs.random_streams import Purpose
from jaxwm.training import memory
from jaxwm.training.batches import Batches
from jaxwm.training.updates import Outcomes, run_updates

log = logging.getLogger(__name__)

# Adds up the metrics and skips of updates on the devices, so that no update waits for a fetch.

_MAX_SKIPPED_IN_A_ROW = 20


@dataclasses.dataclass
class LearnerCounters:
    """What a checkpoint keeps of the learner, beside the agent's state."""

    done: dict[str, int] = dataclasses.field(default_factory=dict)  # By "<phase>/<job>".
    updates: int = 0
    # These are as of the last `MetricAccumulator.fetch`.
    skipped: int = 0
    skipped_in_a_row: dict[str, int] = dataclasses.field(default_factory=dict)
    # By job and metric, the three moments of `Totals` since the last logged row.
    job_moments: dict[str, dict[str, list[float]]] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_json(cls, content: Mapping[str, Json]) -> Self:
        """Reads saved counters. The first release's `moments` are counts, sums and squares."""
        counters = cls(**{key: value for key, value in content.items() if key != "moments"})
        for name, (count, total, squares) in content.get("moments", {}).items():
            spread = math.sqrt(max(squares - total**2 / count, 0))
            counters.job_moments.setdefault("", {})[name] = [count, total / count, spread]
        return counters


class Totals(NamedTuple):
    """What one job's updates add up to, for M metrics."""

    # [M, 3]: the count, the mean, and the root of the summed squared deviations from that mean.
    # Sums of squares would lose a small deviation, or overflow, in float32.
    moments: jax.Array
    skipped: jax.Array
    streak: jax.Array  # Updates skipped in a row, up to the newest.
    longest_streak: jax.Array
    was_non_finite: jax.Array  # [M] bool.

    @classmethod
    def starting_from(cls, moments: Sequence[Sequence[float]], streak: int) -> "Totals":
        """Totals on the host, with no skips of their own yet."""
        counts = [np.array(count, np.int32) for count in (0, streak, 0)]
        stacked = np.array(moments, np.float32).reshape(-1, 3)
        return cls._make([stacked, *counts, np.zeros(len(stacked), bool)])


def add_up(totals: Totals, outcomes: Outcomes) -> Totals:
    """Takes in one call's updates. Moments are merged as by Chan et al. 1979."""
    count, mean, spread = totals.moments.T
    added = outcomes.is_measured.sum(0)
    own_mean = jnp.where(outcomes.is_measured, outcomes.values / jnp.maximum(added, 1), 0).sum(0)
    deviations = jnp.where(outcomes.is_measured, outcomes.values - own_mean, 0)
    scale = jnp.maximum(jnp.abs(deviations).max(0), 1)
    own_spread = scale * jnp.linalg.norm(deviations / scale, axis=0)

    share = added / jnp.maximum(count + added, 1)
    shift = own_mean - mean
    spread = jnp.hypot(jnp.hypot(spread, own_spread), shift * jnp.sqrt(count * share))

    skips = totals.streak + jnp.cumsum(outcomes.is_skipped)
    streaks = skips - jax.lax.cummax(jnp.where(outcomes.is_applied, skips, 0))
    return Totals(
        moments=jnp.stack([count + added, mean + share * shift, spread], 1),
        skipped=totals.skipped + outcomes.is_skipped.sum(),
        streak=streaks[-1],
        longest_streak=jnp.maximum(totals.longest_streak, streaks.max()),
        was_non_finite=totals.was_non_finite | ~jnp.isfinite(outcomes.values).all(0),
    )


class MetricAccumulator:
    """Every job's totals. They reach the host unrounded, so it never matters when they do."""

    def __init__(self, devices: Devices) -> None:
        self.counters = LearnerCounters()
        self._devices = devices
        self._programs: dict[str, Program] = {}
        self._totals: dict[str, Totals] = {}  # By job, on the devices.
        self._names: dict[str, tuple[str, ...]] = {}

    def add(self, job: str, outcomes: Outcomes) -> None:
        """Takes in one call of a job, without waiting for it."""
        if job not in self._programs:
            self._names[job] = outcomes.names
            self._programs[job] = self._devices.compile_update(add_up, True, f"{job}/totals")
        if job not in self._totals:
            known = self.counters.job_moments.get(job, {})
            moments = [known.get(name, (0, 0, 0)) for name in self._names[job]]
            start = Totals.starting_from(moments, self.counters.skipped_in_a_row.get(job, 0))
            self._totals[job] = self._devices.replicate(start)
        self._totals[job] = self._programs[job](self._totals[job], outcomes)

    def fetch(self) -> None:
        """Brings `counters` up to date. Raises `RunError` if learning has diverged."""
        fetched = jax.device_get(self._totals)
        self._totals = {}
        for job, totals in fetched.items():
            moments = zip(self._names[job], totals.moments.tolist(), strict=True)
            self.counters.job_moments[job] = {name: x for name, x in moments if x[0]}
            self.counters.skipped_in_a_row[job] = int(totals.streak)
            self.counters.skipped += int(totals.skipped)
            if totals.skipped:
                self._report_skips(job, totals)

    def take_metrics(self) -> dict[str, float]:
        """Each metric's mean since the last call, and for losses the standard deviation too."""
        self.fetch()
        by_name: dict[str, list[list[float]]] = {}
        for _, metrics in sorted(self.counters.job_moments.items()):
            for name, moments in metrics.items():
                by_name.setdefault(name, []).append(moments)
        self.counters.job_moments = {}
        row = {}
        for name, of_jobs in by_name.items():
            counts, means, spreads = np.array(of_jobs, float).T
            row[name] = mean = float(np.average(means, weights=counts))
            if name.startswith("loss/"):
                squares = spreads**2 + counts * (means - mean) ** 2
                row[name.replace("/", "_std/", 1)] = math.sqrt(squares.sum() / counts.sum())
        return row

    def _report_skips(self, job: str, totals: Totals) -> None:
        names = np.array(self._names[job])[totals.was_non_finite]
        culprits = ", ".join(names) or "parameters"
        done = self.counters.done[job]
        if totals.longest_streak >= _MAX_SKIPPED_IN_A_ROW:
            raise RunError(
                f"{_MAX_SKIPPED_IN_A_ROW} updates in a row, among the first {done} of {job}, gave "
                f"non-finite {culprits}; the last checkpoint is intact. Check the scale of rewards "
                "and observations, or the learning rate"
            )
        message = "Skipped %d of the updates up to number %d of %s, for non-finite %s."
        log.warning(message, totals.skipped, done, job, culprits)


_BYTES_PER_CALL = 32 * 2**20
_MAX_OFFLINE_STRIDE = 100
# Enough that the devices always have a next call. More would hold batches, and delay a stop.
_MAX_QUEUED_CALLS = 2


class Learner:
    """Owns the agent's state on the devices. Each call reuses its memory for the next state."""

    def __init__(self, agent: Agent, config: Config, sources: Sources, devices: Devices) -> None:
        self.state: PyTree = None
        self.sources = sources
        self.accumulator = MetricAccumulator(devices)
        self.batches = Batches(config, sources, devices, agent.start_extras)
        self._agent = agent
        self._config = config
        self._devices = devices
        self._init = devices.compile_init(agent.init)
        self._programs: dict[tuple, jax.stages.Wrapped] = {}
        self._queued: collections.deque[Array] = collections.deque()  # A result of each call.

    @property
    def counters(self) -> LearnerCounters:
        """The counts of calls. Those of metrics and skips are as of their last fetch."""
        return self.accumulator.counters

    def initialise(self) -> None:
        """Gives the agent a fresh state."""
        # Each threefry draw compiles to a loop of its own, which for all of a model's layers takes
        # longer than compiling the update. This generator is one instruction.
        seed = random_streams.derive(self._config.seed, Purpose.INITIAL_STATE)
        key = jax.random.key(seed, impl="rbg")
        memory.require_room_for_state(jax.eval_shape(self._agent.init, key), self._devices.runs)
        self.state = self._devices.replicate(jax.device_get(self._init(key)))

    def stride(self, phase: Phase) -> int:
        """The most by which a phase moves on between two looks at its jobs."""
        if phase.collects:
            return self._config.env.count * self._config.env.action_repeat
        periods = [job.every for job in phase.jobs if job.every > 1]
        return min(phase.length, _MAX_OFFLINE_STRIDE, *periods)

    def per_call(self, phase: Phase, job: Job) -> int:
        """The updates in one call: an even share of those due together, with small batches."""
        if job.stops_early:
            return 1
        # Offline, it ignores other jobs' periods, which may follow the data and so the seed.
        stride = self.stride(phase if phase.collects else dataclasses.replace(phase, jobs=[job]))
        due = math.ceil(job.count * ceil_div(stride, job.every))
        size = sum(map(self.sources.batch_bytes, job.listed_draws))
        chosen = self._config.schedule.updates_per_call if job.name == UPDATE else None
        calls = ceil_div(due, chosen or max(_BYTES_PER_CALL // max(size, 1), 1))
        return ceil_div(due, calls)

    def has_stopped(self, phase: Phase) -> bool:
        """Whether a job has ended an offline phase early."""
        done = self.counters.done
        return any(
            job.stops_early and done.get(_name(phase, job)) == job.due(phase.length)
            for job in phase.jobs
        )

    def program(self, phase: Phase, job: Job, count: int | None = None) -> jax.stages.Wrapped:
        """`run_updates`, compiled for `count` updates of a job, or for as many as a call holds."""
        capacity = self.per_call(phase, job)
        # A CPU gains nothing from a loop of fixed length, and so compiles one program for all.
        is_full = count in (None, capacity) and not self._devices.is_cpu
        name = _name(phase, job) + ("/full" if is_full else "")
        # Phases that do the same with other rows share one program.
        shapes = tuple((draw.kind, draw.size) for draw in job.listed_draws)
        key = job.name, job.function, job.stops_early, shapes, capacity, is_full
        if key not in self._programs:
            function = functools.partial(run_updates, job, capacity, is_full=is_full)
            is_quick = self._config.quick_compile
            self._programs[key] = self._devices.compile_update(function, is_quick, name)
        return self._programs[key]

    def lower(self, phase: Phase, job: Job, state: PyTree) -> jax.stages.Lowered:
        """A job's program for a `state` of these shapes, to be inspected and not run."""
        batches = self.batches.shapes(job, self.per_call(phase, job))
        state, counters = shapes_on(self._devices.replicated, (state, np.zeros(3, np.uint32)))
        return self.program(phase, job).lower(state, batches, counters)

    def catch_up(self, phase: Phase, job: Job, due: int, stopwatch: Stopwatch) -> Iterator[None]:
        """Queues a job until `due` are done, and yields after each call, when it can be saved.

        Nothing is drawn beyond `due`, so no batch is drawn before an insert and used after it.
        Only a job that stops early waits for its result.
        """
        name = _name(phase, job)
        counters = self.counters
        done = self.done(phase, job)
        if done >= due or not self._can_draw(phase, job):
            return
        seed = self.seed_of(phase, job)
        capacity = self.per_call(phase, job)
        calls = [range(first, min(first + capacity, due)) for first in range(done, due, capacity)]
        with contextlib.closing(self.batches.of(job, seed, calls, capacity)) as coming:
            for call in calls:
                with stopwatch("update" if self._is_busy() else "data"):
                    batches = next(coming)
                with stopwatch("update"):
                    outcomes = self._queue(phase, job, batches, seed, call)
                    has_stopped = job.stops_early and np.asarray(outcomes.is_done).any()
                counters.done[name] = call.stop
                if job.name == UPDATE:
                    counters.updates += len(call)
                if has_stopped:
                    counters.done[name] = due if phase.collects else job.due(phase.length)
                yield
                if has_stopped:
                    return

    def done(self, phase: Phase, job: Job) -> int:
        """How many calls of a job have been made."""
        return self.counters.done.get(_name(phase, job), 0)

    def seed_of(self, phase: Phase, job: Job) -> int:
        """The seed of a job's batches and keys."""
        return _job_seed(self._config.seed, _name(phase, job))

    def note(self, phase: Phase, job: Job, outcomes: Outcomes, count: int) -> None:
        """Counts calls of a job that another program has made."""
        if count:
            self.accumulator.add(_name(phase, job), outcomes)
            self.counters.done[_name(phase, job)] = self.done(phase, job) + count
            self.counters.updates += count if job.name == UPDATE else 0

    def wait(self, stopwatch: Stopwatch) -> None:
        """Lets the queued calls finish, so that their time is not counted as something else's."""
        if self._queued:
            with stopwatch("update"):
                self._queued[-1].block_until_ready()
            self._queued.clear()

    def _queue(self, phase: Phase, job: Job, batches: PyTree, seed: int, call: range) -> Outcomes:
        counters = np.array([seed, call.start, len(call)], np.uint32)
        program = self.program(phase, job, len(call))
        with self._devices.hosts.calling():
            self.state, outcomes = program(self.state, batches, counters)
        self.accumulator.add(_name(phase, job), outcomes)
        self._queued.append(outcomes.is_applied)
        if len(self._queued) > _MAX_QUEUED_CALLS:
            self._queued.popleft().block_until_ready()
        return outcomes

    def _is_busy(self) -> bool:
        return bool(self._queued) and not self._queued[-1].is_ready()

    def _can_draw(self, phase: Phase, job: Job) -> bool:
        can_draw = self.batches.can_draw(job)
        if not can_draw and job.name == UPDATE and not phase.collects:
            raise UserError(
                "the dataset is too small to draw a batch from. It needs a whole window, and so "
                "does each host's shard of it"
            )
        return can_draw


def _name(phase: Phase, job: Job) -> str:
    return f"{phase.name}/{job.name}"


@functools.cache
def _job_seed(seed: int, name: str) -> int:
    return random_streams.derive(seed, Purpose.UPDATE, zlib.crc32(name.encode()))
