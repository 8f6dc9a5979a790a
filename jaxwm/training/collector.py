"""Steps the training environments, one decision in each per tick, and fills the replay."""

import abc
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxwm.agents.schedule import Phase
from jaxwm.aliases import Array, Json, PyTree
from jaxwm.data import rows
from jaxwm.data.replay import Replay
from jaxwm.envs.environment import PhysicsFailure, Step
from jaxwm.envs.pool import Pool
from jaxwm.envs.rendering import PIXEL_TOLERANCE
from jaxwm.envs.spec import Observation
from jaxwm.errors import UserError
from jaxwm.evaluation.evaluator import EpisodeStats, count_failure
from jaxwm.inference.actor import Actor, RandomActor, require_finite
from jaxwm.parallel.hosts import Hosts
from jaxwm.reporting.timing import Stopwatch
from jaxwm.runs import random_streams, weights
from jaxwm.runs.config import Config
from jaxwm.runs.random_streams import Purpose

log = logging.getLogger(__name__)

_CARRY = "carry/"
_ACTIONS = "unfinished_actions/"
_DECISION = "decision/"

# What an environment answered, and the action and extras that led to it.
_Result = tuple[Step | PhysicsFailure, Array, dict[str, np.ndarray]]


@dataclasses.dataclass
class CollectorCounters:
    """What a checkpoint keeps of the collector, beside its arrays. Lists are per environment."""

    resets: list[int]
    failures_in_a_row: list[int]
    tallies: list[EpisodeStats | None]  # None between episodes. Checkpoints store this name.
    ticks: int = 0
    env_steps: int = 0
    physics_errors: int = 0


class Decision(NamedTuple):
    """What a host's N environments are about to do."""

    actions: np.ndarray  # [N, A].
    carry: PyTree
    extras: dict[str, np.ndarray]  # [N, ...].


class Prompts(NamedTuple):
    """What a collector may ask of the loop."""

    policy: Callable[[], PyTree]
    await_updates: Callable[[], None]
    run_jobs: Callable[[], None] | None  # Given if updates overlap the environments' steps.


class Collector(abc.ABC):
    """Plays the training episodes, and puts their rows into the replay."""

    counters: Any  # A dataclass with `ticks`, `env_steps` and `physics_errors`.

    @abc.abstractmethod
    def advance(
        self, phase: Phase, position: int, loop: Prompts, stopwatch: Stopwatch
    ) -> list[dict[str, float]]:
        """Plays one tick or more, and returns rows of metrics of the episodes that have ended."""

    @property
    @abc.abstractmethod
    def first_observation(self) -> Observation:
        """What the first environment shows."""

    @abc.abstractmethod
    def arrays_by_env(self) -> dict[str, np.ndarray]:
        """What a checkpoint keeps of each of this host's environments, [N, ...]."""

    @abc.abstractmethod
    def restore(self, counters: Json, arrays: Mapping[str, np.ndarray], source: Path) -> None:
        """Takes up a saved state. `rebuild_episodes` must follow before the next tick."""

    def other_arrays(self) -> dict[str, np.ndarray]:
        """What else a checkpoint keeps."""
        return {}

    def rebuild_episodes(self) -> None:  # noqa: B027
        """Brings each environment back to where it was saved, or else truncates its episode."""

    def begin(self, phase: Phase, first_tick: int) -> None:  # noqa: B027
        """Takes up a collecting phase, which has started at this tick of the run."""

    @property
    def fuses(self) -> bool:
        """Whether it makes the present phase's job itself, inside the calls that collect."""
        return False

    def catch_up(self, phase: Phase, stopwatch: Stopwatch) -> Iterator[None]:
        """Makes what is left of that job's due calls, and yields after each compiled one."""
        return iter(())


class HostCollector(Collector):
    """A host steps the environments of its pool, and keeps the counters of all.

    Nothing changes until every environment has answered, so a fault leaves a state to save.

    Updates that overlap a tick replace the weights that chose its actions. `decision` holds those
    until the tick is over, so that a run which stops in between resumes with the same.
    """

    def __init__(
        self, config: Config, pool: Pool, actor: Actor, replay: Replay, hosts: Hosts
    ) -> None:
        count = pool.config.count
        self._random_ticks = config.schedule.random_steps / (count * config.env.action_repeat)
        self._pool = pool
        self._actor = actor
        self._replay = replay
        self._seed = config.seed
        self._hosts = hosts
        self._held = hosts.held(count)
        self.counters = CollectorCounters([0] * count, [0] * count, [None] * count)
        self.carry = actor.initial_carry(pool.count)
        self.decision: Decision | None = None
        self.observations: list[Observation] = [{}] * count
        self._rebuilds = pool.config.repeats_actions
        # The replay cannot stand in for these: a long episode may have overwritten its own start.
        self._actions: list[list[np.ndarray]] = [[] for _ in range(count)]

    @property
    def first_observation(self) -> Observation:
        return self.observations[0]

    def advance(
        self, phase: Phase, position: int, loop: Prompts, stopwatch: Stopwatch
    ) -> list[dict[str, float]]:
        policy = None if self.counters.ticks < self._random_ticks else loop.policy()
        with stopwatch("env"):
            running = self._start_episodes()
        with stopwatch("env" if policy is None else "act"):
            decision = self.decision or self._decide(policy, running, loop.await_updates)
        if loop.run_jobs:
            self.decision = decision
        with stopwatch("env"):
            results = self._from_all_hosts(self._step(decision, loop.run_jobs))
        counters = self.counters
        for index, (step, _, _) in results.items():
            self._count_if_failed(index, step)

        self.carry = decision.carry
        self.decision = None
        ended = []
        counters.ticks += 1
        for index, (step, action, extras) in results.items():
            if isinstance(step, Step):
                self._store(index, step, action, extras)
                running[index].add(step, self._actor.rewards(extras))
                counters.env_steps += step.simulator_steps
                if step.is_last:
                    counters.failures_in_a_row[index] = 0
                    ended.append({f"train/{k}": x for k, x in running[index].values().items()})
            if isinstance(step, PhysicsFailure) or step.is_last:
                counters.tallies[index] = None
        return ended

    def arrays_by_env(self) -> dict[str, np.ndarray]:
        decision = weights.copied_arrays(_DECISION, self.decision)
        return weights.copied_arrays(_CARRY, self.carry) | decision

    def other_arrays(self) -> dict[str, np.ndarray]:
        """The actions of each episode under way, [decisions, A], by environment number."""
        return {f"{_ACTIONS}{i}": np.stack(x) for i, x in enumerate(self._actions) if x}

    def restore(self, counters: Json, arrays: Mapping[str, np.ndarray], source: Path) -> None:
        def own_part(prefix: str, like: PyTree) -> PyTree:
            stored = weights.under(prefix, arrays)
            tree = weights.fill_arrays(like, weights.array_names(like), stored, source)
            return jax.tree.map(
                lambda x: x[self._pool.numbers.start : self._pool.numbers.stop], tree
            )

        if "tallies" not in counters:
            raise UserError(f"{source} is of an environment that was written in JAX")
        running = [stats and EpisodeStats(**stats) for stats in counters["tallies"]]
        self.counters = CollectorCounters(**{**counters, "tallies": running})
        carry = self._actor.agent.initial_carry(len(running))
        self.carry = self._actor.keep(own_part(_CARRY, carry))
        if decided := weights.under(_DECISION, arrays):
            extras = weights.under("extras/", decided)
            decision = own_part(_DECISION, Decision(decided["actions"], carry, extras))
            self.decision = decision._replace(carry=self._actor.keep(decision.carry))
        actions = weights.under(_ACTIONS, arrays)
        self._actions = [list(actions.get(str(index), ())) for index in range(len(running))]

    def rebuild_episodes(self) -> None:
        running = self.counters.tallies
        cut = [i for i in self._pool.numbers if (x := running[i]) and not self._rebuild(i, x)]
        for index in itertools.chain(*self._hosts.gather(cut)):
            running[index] = self.decision = None

    def _rebuild(self, index: int, stats: EpisodeStats) -> bool:
        actions = self._actions[index]
        if not self._rebuilds or len(actions) != stats.decisions:
            log.info(
                "Environment %d's unfinished episode ends as a truncation. If it repeats under a "
                "seed, env.repeatable=true carries such episodes on.", index,
            )  # fmt: skip
            return False
        step = self._pool.call("reset", {index: stats.seed})[index]
        for action in actions:
            if isinstance(step, Step) and not step.is_last:
                step = self._pool.call("step", {index: action})[index]
        written = self._replay.written[stream := index - self._replay.first]
        saved = self._replay.read(stream, written - 1, written).observation
        is_open = isinstance(step, Step) and not step.is_last
        if not (is_open and all(_is_same(step.observation[k], saved[k][0]) for k in saved)):
            log.warning("Environment %d did not repeat its unfinished episode: truncated.", index)
            return False
        self.observations[index] = step.observation
        return True

    def _start_episodes(self) -> list[EpisodeStats]:
        counters = self.counters
        while episode_seeds := {
            index: random_streams.derive(
                self._seed, Purpose.TRAINING_EPISODE, index, counters.resets[index]
            )
            for index, stats in enumerate(counters.tallies)
            if stats is None
        }:
            own = {i: seed for i, seed in episode_seeds.items() if i in self._pool.numbers}
            steps = self._pool.call("reset", own)
            results = self._from_all_hosts({i: (step, None, {}) for i, step in steps.items()})
            for index, (step, _, _) in results.items():
                self._count_if_failed(index, step)
                counters.resets[index] += 1
                if isinstance(step, Step):
                    counters.tallies[index] = EpisodeStats(episode_seeds[index])
                    self._actions[index] = []
                    self._store(index, step, None, {})
        return [stats for stats in counters.tallies if stats]

    def _decide(
        self, policy: PyTree, running: list[EpisodeStats], meanwhile: Callable[[], None]
    ) -> Decision:
        own = self._pool.numbers
        actor = RandomActor(self._pool.spec) if policy is None else self._actor
        if not own:
            return Decision(np.zeros((0, self._pool.spec.action.size), np.float32), self.carry, {})
        actions, carry, extras = actor.act(
            policy,
            self.carry,
            [self.observations[index] for index in own],
            [running[index].seed for index in own],
            [running[index].decisions for index in own],
            explore=True,
            meanwhile=meanwhile,
        )
        require_finite(actions)
        return Decision(actions, carry, extras)

    def _step(self, decision: Decision, meanwhile: Callable[[], None] | None) -> dict[int, _Result]:
        """Steps this host's environments."""
        actions = dict(zip(self._pool.numbers, decision.actions, strict=True))
        steps = self._pool.call("step", actions, meanwhile)
        return {
            index: (steps[index], action, {name: x[row] for name, x in decision.extras.items()})
            for row, (index, action) in enumerate(actions.items())
        }

    def _from_all_hosts(self, own: Mapping[int, _Result]) -> Mapping[int, _Result]:
        """Every environment's result, in order. Observations go only to hosts that keep them."""
        sent = dict(own)
        if len(self._held) < self._pool.config.count:
            for index, (step, action, extras) in own.items():
                if isinstance(step, Step):
                    sent[index] = step._replace(observation={}), action, extras
        return {i: own.get(i, x) for part in self._hosts.gather(sent) for i, x in part.items()}

    def _store(self, index: int, step: Step, action: Array, extras: dict[str, Array]) -> None:
        if index in self._held:
            extras = extras | rows.info_extras(step.targets or {}, has_info=1)
            self._replay.append(index - self._replay.first, rows.single(step, action, extras))
        self.observations[index] = step.observation
        if action is not None and self._rebuilds:
            self._actions[index].append(action)

    def _count_if_failed(self, index: int, step: Step | PhysicsFailure) -> None:
        if isinstance(step, PhysicsFailure):
            in_a_row = self.counters.failures_in_a_row
            in_a_row[index] = count_failure(in_a_row[index], step)
            self.counters.physics_errors += 1


def _is_same(seen: np.ndarray, saved: np.ndarray) -> bool:
    """Whether two vectors are equal, or two frames as alike as a GPU draws one scene."""
    return np.allclose(seen, saved, rtol=0, atol=PIXEL_TOLERANCE if saved.dtype == np.uint8 else 0)
