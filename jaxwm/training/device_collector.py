"""Collects in a JAX environment, many ticks to a compiled call, and fills the replay in bulk."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxwm.agents.base import Agent
from jaxwm.agents.schedule import Phase
from jaxwm.aliases import Json, PyTree
from jaxwm.data.replay import Replay
from jaxwm.envs.environment import FINAL_SUCCESS, SUCCESS_KEYS, PhysicsFailure
from jaxwm.envs.pool import Pool
from jaxwm.envs.spec import Observation
from jaxwm.errors import UserError
from jaxwm.evaluation.evaluator import EpisodeStats, count_failure
from jaxwm.inference.actor import require_finite
from jaxwm.parallel.device_replay import RingBuffer
from jaxwm.parallel.devices import Devices, Program
from jaxwm.reporting.timing import Stopwatch
from jaxwm.runs import random_streams, weights
from jaxwm.runs.config import Config
from jaxwm.runs.random_streams import Purpose
from jaxwm.training import memory
from jaxwm.training.collector import Collector, Prompts
from jaxwm.training.learner import Learner
from jaxwm.training.rollouts import Learning, Rollout, RoundPlanner, Rounds, Tick, first_rows

log = logging.getLogger(__name__)

# Adds up the episodes in a trajectory of ticks, for all environments at once.

# Thousands of environments end more episodes than a file of metrics should have rows.
_MAX_ROWS_PER_CALL = 16
_AGENT = "agent/"
_INFO = "info/"

Totals = dict[str, np.ndarray]


class Ended(NamedTuple):
    """The E episodes that have ended in a trajectory, in order."""

    ticks: np.ndarray  # [E].
    totals: Totals  # [E] each.


def add_up_episodes(running: Totals, trajectory: Tick, is_random: bool) -> tuple[Totals, Ended]:
    """Goes on from the `running` totals, [N], of the episodes that were under way."""
    # As on the host, an episode with random actions has no return by the agent's rewards.
    blank = np.nan if is_random else 0
    values = {
        "reward": trajectory.row["reward"],
        "simulator_steps": trajectory.simulator_steps,
        **{_INFO + name: x for name, x in trajectory.metrics.items()},
        **{_AGENT + name: x + blank for name, x in trajectory.agent_rewards.items()},
    }
    ticks, count = trajectory.has_started.shape
    # Each environment has a bin for its old episode, and one for each that could have started.
    bins = np.cumsum(trajectory.has_started, 0) + np.arange(count) * (ticks + 1)
    has_ended = trajectory.row["is_last"] & trajectory.has_stepped
    last_bins = bins[has_ended]
    later, ended = {}, {}
    for name, x in values.items():
        counted = np.where(trajectory.has_stepped, x, 0)
        sums = np.bincount(bins.ravel(), counted.ravel(), minlength=count * (ticks + 1))
        sums[:: ticks + 1] += running.get(name, 0)
        later[name] = sums[bins[-1]]
        ended[name] = sums[last_bins]
    return later, Ended(np.nonzero(has_ended)[0], ended)


def rows_of_metrics(of_hosts: Sequence[Ended]) -> list[tuple[int, dict[str, float]]]:
    """A row for each episode, or one with their means if they are many, and its last tick."""
    ticks = np.concatenate([x.ticks for x in of_hosts])
    if not len(ticks):
        return []
    totals = {
        name: np.concatenate([x.totals[name] for x in of_hosts]) for name in of_hosts[0].totals
    }
    order = np.argsort(ticks, kind="stable")
    groups = order[:, None] if len(order) <= _MAX_ROWS_PER_CALL else order[None]
    return [(int(ticks[x[-1]]), _means({k: v[x] for k, v in totals.items()})) for x in groups]


def _means(totals: Mapping[str, np.ndarray]) -> dict[str, float]:
    def under(prefix: str) -> Totals:
        return {k.removeprefix(prefix): x for k, x in totals.items() if k.startswith(prefix)}

    length = float(totals["simulator_steps"].mean())
    info = under(_INFO)
    successes = [info.pop(key) > 0 for key in SUCCESS_KEYS & info.keys()]
    final = info.pop(FINAL_SUCCESS, np.zeros(1))
    rewards = {name: float(x.mean()) for name, x in under(_AGENT).items()}
    stats = EpisodeStats(
        seed=0,
        reward=float(totals["reward"].mean()),
        agent_returns={name: x for name, x in rewards.items() if np.isfinite(x)},
        info={name: [float(x.mean()), length] for name, x in info.items()},
    )
    row = stats.values() | {"length": length, "episodes": len(totals["reward"])}
    if successes:
        row |= {FINAL_SUCCESS: float(final.mean()), "success": float(np.any(successes, 0).mean())}
    return row


_COPIES = "jax_envs/"
_TOTALS = "episode_totals/"


@dataclasses.dataclass
class Counters:
    """What a checkpoint keeps of the collector, beside its arrays."""

    ticks: int = 0
    env_steps: int = 0
    physics_errors: int = 0
    has_fused: bool | None = None  # Whether updates have drawn their batches inside the calls.


class DeviceCollector(Collector):
    """A host keeps its own environments on its devices, and their rows."""

    def __init__(
        self, config: Config, pool: Pool, agent: Agent, learner: Learner, devices: Devices
    ) -> None:
        self.counters = Counters()
        self._config = config
        self._numbers = pool.numbers
        self._learner = learner
        self._devices = devices
        self._replay: Replay = learner.sources.replay
        self._env = pool.compiled
        self._rollout = Rollout(agent, pool.compiled, self._replay.layout)
        self._seed = random_streams.derive(config.seed, Purpose.TRAINING_EPISODE)
        self._copies = devices.keep(self._rollout.unstarted(pool.numbers))
        self._totals: Totals = {}  # Of the episodes under way.
        self._ring: RingBuffer | None = None  # Made from the replay when a call first needs it.
        self._programs: dict[str, Program] = {}
        self._planner: RoundPlanner | None = None
        self._first_tick = 0

    def begin(self, phase: Phase, first_tick: int) -> None:
        counters = self.counters
        may_fuse = memory.may_fuse(self._config, self._replay, self._devices, counters.has_fused)
        self._planner = RoundPlanner(
            self._config, phase, first_tick, may_fuse, self._replay.row_bytes
        )
        self._first_tick = first_tick
        if self._planner.is_fusable:
            counters.has_fused = may_fuse

    @property
    def planner(self) -> RoundPlanner:
        """The planner of the present phase."""
        assert self._planner
        return self._planner

    @property
    def fuses(self) -> bool:
        return self.planner.job is not None

    @property
    def first_observation(self) -> Observation:
        return {key: np.asarray(x)[0] for key, x in self._copies.episodes.observation.items()}

    def catch_up(self, phase: Phase, stopwatch: Stopwatch) -> Iterator[None]:
        while rounds := self.planner.backlog(self._tick, self._done(phase)):
            self._call(phase, rounds, None, stopwatch)
            yield

    def advance(
        self, phase: Phase, position: int, loop: Prompts, stopwatch: Stopwatch
    ) -> list[dict[str, float]]:
        """Plays up to the host's next task."""
        loop.await_updates()
        rounds = self.planner.next(self._tick, position, self._done(phase))
        trajectory = self._call(phase, rounds, loop.policy(), stopwatch)
        with stopwatch("data"):
            trajectory = jax.tree.map(lambda x: x[: rounds.repeats * rounds.ticks], trajectory)
            return self._take_in(trajectory, rounds.is_random)

    def program(self, phase: Phase, rounds: Rounds) -> Program:
        """`Rollout.play`, compiled for these rounds."""
        # A CPU gains nothing from loops of fixed length, and so compiles one program for all.
        is_steady = rounds == self.planner.steady and not self._devices.is_cpu
        name = f"{phase.name}/rollout/{self.planner.steady}" + ("/steady" if is_steady else "")
        if name not in self._programs:
            function = functools.partial(self._rollout.play, self.planner, is_steady)
            is_quick = self._config.quick_compile
            self._programs[name] = self._devices.compile_rollout(function, is_quick, name)
        return self._programs[name]

    def arrays_by_env(self) -> dict[str, np.ndarray]:
        totals = weights.copied_arrays(_TOTALS, self._totals)
        return weights.copied_arrays(_COPIES, self._copies) | totals

    def restore(self, counters: Json, arrays: Mapping[str, np.ndarray], source: Path) -> None:
        own = slice(self._numbers.start, self._numbers.stop)
        stored = {name: x[own] for name, x in weights.under(_COPIES, arrays).items()}
        if not stored:
            raise UserError(f"{source} is of an environment that was not written in JAX")
        self.counters = Counters(**counters)
        self._totals = {name: x[own] for name, x in weights.under(_TOTALS, arrays).items()}
        copies = self._rollout.unstarted(self._numbers)
        shapes = [
            {k: x.shape for k, x in xs.items()} for xs in (stored, weights.named_arrays(copies))
        ]
        if shapes[0] == shapes[1]:
            copies = weights.fill_arrays(copies, weights.array_names(copies), stored, source)
        else:  # As after an upgrade of the simulator.
            log.warning("The environment's state has other arrays now, so episodes start anew.")
            copies = copies._replace(resets=stored["resets"])
        self._copies = self._devices.keep(copies)

    @property
    def _tick(self) -> int:
        return self.counters.ticks - self._first_tick

    def _done(self, phase: Phase) -> int:
        return self._learner.done(phase, self.planner.job) if self.planner.job else 0

    def _call(self, phase: Phase, rounds: Rounds, policy: PyTree, stopwatch: Stopwatch) -> Tick:
        """Makes one compiled call, and returns its trajectory on the host."""
        job, learner = self.planner.job, self._learner
        learning = None
        if job:
            policy = None
            length = memory.ring_length(self._config, self._replay)
            ring = self._ring or self._devices.replicate(RingBuffer.of(self._replay, length))
            learning = Learning(learner.state, ring)
        seeds = np.array([self._seed, learner.seed_of(phase, job) if job else 0], np.uint32)
        schedule = np.array([self._done(phase), *rounds], np.int32)
        with stopwatch("update" if rounds.updates else "env"):
            program = self.program(phase, rounds)
            owned, trajectory, outcomes = program(
                (self._copies, learning), (policy, seeds), schedule
            )
            self._copies, learning = owned
            self._ring = learning and learning.ring
            if job and learning:
                learner.state = learning.state
                learner.note(phase, job, outcomes, rounds.repeats * rounds.updates)
            return jax.device_get(trajectory)

    def _take_in(self, trajectory: Tick, is_random: bool) -> list[dict[str, float]]:
        """Stores and counts a trajectory, [T, N, ...]."""
        require_finite(trajectory.row["action"])
        self._replay.extend_all(
            [
                (first_rows(trajectory), trajectory.has_started),
                (trajectory.row, trajectory.has_stepped),
            ]
        )
        self._totals, ended = add_up_episodes(self._totals, trajectory, is_random)
        own = (
            ended,
            trajectory.simulator_steps.sum(1),
            (~trajectory.has_stepped).sum(),
            trajectory.failures_in_a_row.max(),
            trajectory.misfit.max(),
        )
        gathered = self._devices.hosts.gather(own)
        of_hosts, steps, failures, in_a_row, misfits = zip(*gathered, strict=True)

        counters = self.counters
        env_steps = counters.env_steps + np.cumsum(np.sum(steps, 0, np.int64))
        counters.ticks += len(env_steps)
        counters.env_steps = int(env_steps[-1])
        self._env.refuse(int(max(misfits)))
        if sum(failures):
            counters.physics_errors += int(sum(failures))
            count_failure(int(max(in_a_row)) - 1, PhysicsFailure.of_jax(self._config.env.name))
        return [
            {"env_steps": int(env_steps[tick]), **{f"train/{name}": x for name, x in row.items()}}
            for tick, row in rows_of_metrics(of_hosts)
        ]
