"""Runs an agent's jobs, several updates to a compiled call, while the host gathers the next."""

import contextlib
import copy
import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.agents.base import Agent, Sometimes
from jaxwm.agents.schedule import DONE, UPDATE, Job, Phase
from jaxwm.data.draws import Draw, Sources
from jaxwm.data.rows import Rows
from jaxwm.errors import Interrupted, RunError, UserError
from jaxwm.maths.changes import Changes, changed, changes_of, no_changes
from jaxwm.training import seeds
from jaxwm.training.config import Config
from jaxwm.training.devices import Devices
from jaxwm.training.seeds import Purpose
from jaxwm.training.stopwatch import Stopwatch

_BYTES_PER_CALL = 32 * 2**20
_MAX_OFFLINE_STRIDE = 100
_MAX_SKIPPED_IN_A_ROW = 20


@dataclasses.dataclass
class LearnerCounters:
    """What a checkpoint keeps of the learner, beside the agent's state."""

    done: dict[str, int] = dataclasses.field(default_factory=dict)  # By "<phase>/<job>".
    updates: int = 0
    skipped: int = 0
    skipped_in_a_row: dict[str, int] = dataclasses.field(default_factory=dict)
    # Per metric since the last logged row: its count, sum and sum of squares.
    moments: dict[str, list[float]] = dataclasses.field(default_factory=dict)


def each_draw(function: Callable[..., Any], draws: Any, *others: Any) -> Any:
    """`function(draw, *others)` for a job's one draw, or for each of its named ones."""
    if isinstance(draws, Draw):
        return function(draws, *others)
    return {name: function(draw, *(x[name] for x in others)) for name, draw in draws.items()}


def run_updates(
    job: Job, capacity: int, state: Any, batches: Any, counters: jax.Array
) -> tuple[Changes, Any, jax.Array]:
    """Calls a job on the first batches of `batches`, [capacity, B, T, ...].

    `counters` holds the job's seed, the number of the first call, and how many to make. Returns
    the changes to the state, each call's metrics, [capacity], and whether all of that is finite.
    """
    seed, first, count = counters

    @changes_of
    def update(state: Any, index: jax.Array) -> tuple[Any, Any]:
        batch = each_draw(functools.partial(_batch_at, index), job.draws, batches)
        return job.function(state, batch, jax.random.fold_in(jax.random.key(seed), first + index))

    def step(index: jax.Array, carry: Any) -> Any:
        changes, metrics = update(changed(state, carry[0]), index)
        return changes, jax.tree.map(lambda all, one: all.at[index].set(one), carry[1], metrics)

    zero = jnp.zeros_like(count)
    unchanged, zeros = no_changes(update, state, zero)
    start = unchanged, jax.tree.map(lambda x: jnp.full(capacity, x), zeros)
    changes, metrics = (
        step(zero, start) if capacity == 1 else jax.lax.fori_loop(zero, count, step, start)
    )
    # On a CPU, a dot product reads an array several times sooner than `isfinite(x).all()`.
    floats = [
        x for x in jax.tree.leaves((changes, metrics)) if jnp.issubdtype(x.dtype, jnp.floating)
    ]
    return changes, metrics, jnp.isfinite(sum(jnp.vdot(x, x) for x in floats))


def _batch_at(index: jax.Array, draw: Draw, batches: Rows) -> Rows:
    # Steps get shuffled and joined, so padding for the devices would change what is random.
    return batches.map(lambda x: x[index] if draw.kind == "windows" else x[index, : draw.size])


class Learner:
    """Owns the agent's state on the devices."""

    def __init__(self, agent: Agent, config: Config, sources: Sources, devices: Devices) -> None:
        self.state: Any = None
        self.counters = LearnerCounters()
        self._config, self.sources, self._devices = config, sources, devices
        self._init = devices.compile_init(agent.init)
        self._programs: dict[str, Any] = {}

    def initialise(self) -> None:
        """Gives the agent a fresh state."""
        # Each threefry draw compiles to a loop of its own, which for all of a model's layers takes
        # longer than compiling the update. This generator is one instruction.
        key = jax.random.key(seeds.derive(self._config.seed, Purpose.INITIAL_STATE), impl="rbg")
        self.state = self._devices.replicate(jax.device_get(self._init(key)))

    def stride(self, phase: Phase) -> int:
        """The most by which a phase moves on between two looks at its jobs."""
        if phase.collects:
            return self._config.env.count * self._config.env.action_repeat
        periods = [job.every for job in phase.jobs if job.every > 1]
        return min(phase.length, _MAX_OFFLINE_STRIDE, *periods)

    def per_call(self, phase: Phase, job: Job) -> int:
        """Splits the updates that fall due together into even calls whose batches stay small."""
        if job.stops_early:
            return 1
        # Offline, it ignores other jobs' periods, which may follow the data and so the seed.
        stride = self.stride(phase if phase.collects else dataclasses.replace(phase, jobs=[job]))
        due = job.count * -(-stride // job.every)
        size = sum(map(self.sources.batch_bytes, job.listed_draws))
        chosen = self._config.schedule.updates_per_call if job.name == UPDATE else None
        calls = -(-due // (chosen or max(_BYTES_PER_CALL // max(size, 1), 1)))
        return -(-due // calls)

    def has_stopped(self, phase: Phase) -> bool:
        """Whether a job has ended an offline phase early."""
        done = self.counters.done
        return any(
            job.stops_early and done.get(f"{phase.name}/{job.name}") == job.due(phase.length)
            for job in phase.jobs
        )

    def program(self, phase: Phase, job: Job) -> Any:
        """`run_updates` for a job, compiled."""
        if (name := f"{phase.name}/{job.name}") not in self._programs:
            function = functools.partial(run_updates, job, self.per_call(phase, job))
            self._programs[name] = self._devices.compile_update(
                function, self._config.quick_compile, name
            )
        return self._programs[name]

    def catch_up(self, phase: Phase, job: Job, due: int, stopwatch: Stopwatch) -> Iterator[None]:
        """Runs a job until `due` are done, and yields after each call, when the state can be saved.

        Nothing is fetched beyond `due`, so no batch is drawn before an insert and used after it.
        A call whose result is not finite is made again one update at a time, without the culprits.
        """
        name, done = f"{phase.name}/{job.name}", self.counters.done
        if done.get(name, 0) >= due:
            return
        if not all(self._devices.hosts.gather(all(map(self.sources.can_draw, job.listed_draws)))):
            if job.name == UPDATE and not phase.collects:
                raise UserError(
                    "the dataset is too small to draw a batch from. It needs a whole window, and "
                    "so does each host's shard of it"
                )
            return
        program, per_call = self.program(phase, job), self.per_call(phase, job)
        fetch = functools.lru_cache(1)(functools.partial(self._fetch, name, job.draws, per_call))
        careful_until = 0
        while (first := done.get(name, 0)) < due:
            stop = first + 1 if first < careful_until else min(first + per_call, due)
            with stopwatch("data"):
                batches = fetch(first, stop)
            with stopwatch("update"):
                counters = [_job_seed(self._config.seed, name), first, stop - first]
                changes, *results = program(self.state, batches, np.array(counters, np.uint32))
                # The call returns at once, so this gathering runs beside the devices' work.
                if careful_until <= stop < due and not job.stops_early:
                    fetch(stop, min(stop + per_call, due))
                metrics, is_finite = jax.tree.map(np.asarray, results)
            if not is_finite and stop - first > 1:
                careful_until = stop
                continue
            done[name] = stop
            self.counters.updates += (stop - first) * (job.name == UPDATE)
            if is_finite:
                self.state, self.counters.skipped_in_a_row[name] = changed(self.state, changes), 0
                if job.stops_early and metrics.pop(DONE):
                    done[name] = due if phase.collects else job.due(phase.length)
                self._record(metrics, stop - first)
            else:
                self._count_skip(name, metrics)
            yield

    @contextlib.contextmanager
    def undone_if_stopped(self) -> Iterator[None]:
        """Takes back the block's updates if it ends in something that the loop saves after."""
        before = self.state, copy.deepcopy(self.counters)
        try:
            yield
        except (Interrupted, UserError):
            self.state, self.counters = before
            raise

    def take_metrics(self) -> dict[str, float]:
        """Each metric's mean since the last call, and for losses the standard deviation too."""
        row = {}
        for name, (count, total, squares) in self.counters.moments.items():
            row[name] = mean = total / count
            if name.startswith("loss/"):
                row[name.replace("/", "_std/", 1)] = max(squares / count - mean**2, 0) ** 0.5
        self.counters.moments = {}
        return row

    def _fetch(self, name: str, draws: Any, per_call: int, first: int, stop: int) -> Any:
        seed, calls = _job_seed(self._config.seed, name), range(first, stop)
        return each_draw(lambda draw: self._batches(draw, seed, calls, per_call), draws)

    def _batches(self, draw: Draw, seed: int, calls: range, per_call: int) -> Rows:
        devices, hosts = self._devices, self._devices.hosts
        if draw.source != "replay" or len(self.sources.replay.written) == self._config.env.count:
            rngs = [seeds.generator(seed, Purpose.BATCH, call) for call in calls]
            return devices.shard(self.sources.draw(draw, rngs).padded(per_call))
        # Each host draws its part of the batch from its shard. They take turns at the remainder.
        rngs = [seeds.generator(seed, Purpose.BATCH, call, hosts.index) for call in calls]
        size = self.sources.shape(draw)[0]
        own = self.sources.draw(dataclasses.replace(draw, size=-(-size // hosts.count)), rngs)
        own.valid[(hosts.index + np.array(calls)) % hosts.count < -size % hosts.count, -1] = False
        has_gaps = draw.kind == "survey" or size % (hosts.count * len(devices.local)) > 0
        return devices.shard_own(own.padded(per_call), has_gaps and draw.kind != "windows")

    def _record(self, metrics: Mapping[str, Any], calls: int) -> None:
        for name, metric in metrics.items():
            is_partial = isinstance(metric, Sometimes)
            for value in (
                metric.value[metric.is_measured] if is_partial else metric[:calls]
            ).tolist():
                count, total, squares = self.counters.moments.get(name, (0, 0, 0))
                self.counters.moments[name] = [count + 1, total + value, squares + value**2]

    def _count_skip(self, job: str, metrics: Mapping[str, Any]) -> None:
        counters = self.counters
        counters.skipped += 1
        counters.skipped_in_a_row[job] = counters.skipped_in_a_row.get(job, 0) + 1
        if counters.skipped_in_a_row[job] == _MAX_SKIPPED_IN_A_ROW:
            names = [name for name, values in metrics.items() if not np.isfinite(values).all()]
            raise RunError(
                f"{_MAX_SKIPPED_IN_A_ROW} updates in a row, up to number {counters.done[job]} of "
                f"{job}, gave non-finite {', '.join(names) or 'parameters'}; the last checkpoint "
                "is intact. Check the scale of rewards and observations, or the learning rate"
            )


@functools.cache
def _job_seed(seed: int, name: str) -> int:
    return seeds.derive(seed, Purpose.UPDATE, zlib.crc32(name.encode()))
