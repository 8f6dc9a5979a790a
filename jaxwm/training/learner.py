"""Runs an agent's updates, several to a compiled call, while the host gathers the next batches."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.agents.base import Agent
from jaxwm.data.replay import Replay
from jaxwm.data.rows import Rows
from jaxwm.errors import RunError
from jaxwm.training import seeds
from jaxwm.training.config import Config, ScheduleConfig
from jaxwm.training.devices import Devices, jit
from jaxwm.training.seeds import Purpose
from jaxwm.training.stopwatch import Stopwatch

_BYTES_PER_CALL = 32 * 2**20
_MAX_SKIPPED_IN_A_ROW = 20


@dataclasses.dataclass
class LearnerCounters:
    """What a checkpoint keeps of the learner, beside the agent's state."""

    updates: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    # Per metric since the last logged row: its count, sum and sum of squares.
    moments: dict[str, list[float]] = dataclasses.field(default_factory=dict)


def updates_per_call(schedule: ScheduleConfig, row_bytes: int) -> int:
    """The config's choice, or the largest divisor of a round whose batches stay small."""
    fitting = _BYTES_PER_CALL // (schedule.batch_size * schedule.batch_length * row_bytes)
    divisors = (
        n for n in range(min(fitting, schedule.updates), 0, -1) if schedule.updates % n == 0
    )
    return schedule.updates_per_call or next(divisors, 1)


def scan_updates(
    agent: Agent, state: Any, batches: Rows, seed: jax.Array, first: jax.Array
) -> tuple[Any, Any]:
    """Makes updates `first` to `first + K` from `batches`, [K, B, T, ...].

    An update with a non-finite result is skipped. Returns the state, and each update's metrics and
    whether it was applied, all [K].
    """

    def step(state: Any, inputs: tuple[Rows, jax.Array]) -> tuple[Any, Any]:
        batch, number = inputs
        new, metrics = agent.update(state, batch, jax.random.fold_in(jax.random.key(seed), number))
        finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves((new, metrics))]).all()
        return jax.tree.map(functools.partial(jnp.where, finite), new, state), (metrics, finite)

    return jax.lax.scan(step, state, (batches, first + jnp.arange(len(batches.reward))))


class Learner:
    """Owns the agent's state on the devices."""

    def __init__(self, agent: Agent, config: Config, replay: Replay, devices: Devices) -> None:
        schedule, seed, quick = config.schedule, config.seed, config.quick_compile
        self.state: Any = None
        self.counters = LearnerCounters()
        self.per_call = updates_per_call(schedule, replay.row_bytes)
        self.compiled = devices.compile_update(functools.partial(scan_updates, agent), quick)
        self._schedule, self._seed, self._replay, self._devices = schedule, seed, replay, devices
        self._init = jit(agent.init, quick)
        self._update_seed = np.uint32(seeds.derive(seed, Purpose.UPDATE))

    def initialise(self) -> None:
        """Gives the agent a fresh state."""
        # Each threefry draw compiles to a loop of its own, which for all of a model's layers takes
        # longer than compiling the update. This generator is one instruction.
        key = jax.random.key(seeds.derive(self._seed, Purpose.INITIAL_STATE), impl="rbg")
        self.state = self._devices.replicate(jax.device_get(self._init(key)))

    def catch_up(self, due: int, stopwatch: Stopwatch) -> Iterator[None]:
        """Updates until `due` are done, and yields after each call, when the state can be saved.

        Nothing is fetched beyond `due`, so no batch is drawn before an insert and used after it.
        """
        has_data = self._replay.windows(self._schedule.batch_length).any()
        if self.counters.updates >= due or not has_data:
            return
        with stopwatch("data"):
            batches = self._fetch(self.counters.updates)
        while (first := self.counters.updates) < due:
            with stopwatch("update"):
                self.state, results = self.compiled(
                    self.state, batches, self._update_seed, np.int32(first)
                )
                # The call returns at once, so this gathering runs beside the devices' work.
                if first + self.per_call < due:
                    batches = self._fetch(first + self.per_call)
                self._record(*jax.device_get(results))
            yield

    def take_metrics(self) -> dict[str, float]:
        """Each metric's mean since the last call, and for losses the standard deviation too."""
        row = {}
        for name, (count, total, squares) in self.counters.moments.items():
            row[name] = mean = total / count
            if name.startswith("loss/"):
                row[name.replace("/", "_std/", 1)] = max(squares / count - mean**2, 0) ** 0.5
        self.counters.moments = {}
        return row

    def _fetch(self, first: int) -> Rows:
        numbers = range(first, first + self.per_call)
        rngs = [seeds.generator(self._seed, Purpose.BATCH, number) for number in numbers]
        schedule = self._schedule
        batches = self._replay.sample(rngs, schedule.batch_size, schedule.batch_length)
        return self._devices.shard(batches)

    def _record(self, metrics: dict[str, np.ndarray], applied: np.ndarray) -> None:
        counters = self.counters
        for name, values in metrics.items() if applied.any() else ():
            kept = values[applied].astype(np.float64)
            added = np.array([len(kept), kept.sum(), kept @ kept])
            counters.moments[name] = (added + counters.moments.get(name, 0)).tolist()
        for was_applied in applied.tolist():
            counters.updates += 1
            counters.skipped += not was_applied
            counters.skipped_in_a_row = 0 if was_applied else counters.skipped_in_a_row + 1
            if counters.skipped_in_a_row == _MAX_SKIPPED_IN_A_ROW:
                names = [name for name, values in metrics.items() if not np.isfinite(values).all()]
                raise RunError(
                    f"{_MAX_SKIPPED_IN_A_ROW} updates in a row, up to number {counters.updates}, "
                    f"gave non-finite {', '.join(names) or 'parameters'}; the last checkpoint is "
                    "intact. Check the scale of rewards and observations, or the learning rate"
                )
