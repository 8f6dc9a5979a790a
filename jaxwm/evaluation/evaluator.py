"""Runs seeded episodes with a fixed policy. Nothing here touches training."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxwm.agents.report import Report
from jaxwm.aliases import Array, PyTree
from jaxwm.data import rows
from jaxwm.data.recording import Task
from jaxwm.data.rows import Layout, Rows
from jaxwm.envs import tasks
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.environment import PhysicsFailure, Step
from jaxwm.envs.pool import Pool
from jaxwm.envs.spec import Observation, Spec
from jaxwm.evaluation.episodes import SUCCESSES, Tally, count_failure
from jaxwm.inference.actor import Actor, RandomActor, require_finite
from jaxwm.reporting import videos
from jaxwm.runs import random_streams
from jaxwm.runs.random_streams import Purpose

log = logging.getLogger(__name__)

_VIDEO_SIZE = 256
_SIDES = np.array([[-1], [1]])
_NEAR_BOUND = 0.95


class Condition(NamedTuple):
    """An episode's task, and what the agent is given beside each of its observations."""

    task: Sequence[float]
    given: Observation


@dataclasses.dataclass
class Episode:
    """One evaluation episode. The lists are filled only if it is recorded."""

    number: int
    tally: Tally
    observation: Observation
    layout: Layout
    is_recorded: bool
    is_filmed: bool
    steps: list[Rows] = dataclasses.field(default_factory=list)
    extras: list[dict[str, np.ndarray]] = dataclasses.field(default_factory=list)
    frames: list[np.ndarray] = dataclasses.field(default_factory=list)
    captions: list[dict[str, float]] = dataclasses.field(default_factory=list)
    at_bounds: Array = 0  # [2, A]: the decisions at the lower and at the upper bound.

    @property
    def rows(self) -> Rows:
        """The recorded rows, [decisions + 1, ...]."""
        joined = rows.stack(self.layout, self.steps)
        joined.is_last[-1] = True
        return joined


@dataclasses.dataclass
class Evaluator:
    """Plays episodes. Number n starts from the same seed every time, in whichever environment."""

    pool: Pool
    actor: Actor | RandomActor
    seed: int
    max_steps: int
    explore: bool = False
    video_size: int | None = None  # Renders filmed episodes at this size, instead of cameras.
    on_decision: Callable[[], None] = lambda: None
    physics_errors: int = 0

    def run(
        self,
        policy: PyTree,
        count: int,
        recorded: int = 0,
        filmed: int = 0,
        conditions: Sequence[Condition] = (),
    ) -> Iterator[Episode]:
        """Yields episodes 0 to `count` as they end. The first few keep their steps or frames."""
        waiting = list(range(count))
        running: dict[int, Episode] = {}
        carry = self.actor.initial_carry(self.pool.count)
        failures_in_a_row = 0
        while waiting or running:
            for index in range(self.pool.count):
                if waiting and index not in running:
                    number = waiting.pop(0)
                    if conditions:
                        self.pool.call("set_task", {index: conditions[number].task})
                    running[index] = self._start(index, number, number < recorded, number < filmed)
            # An idle environment's place in the batch is filled, so that its shape never changes.
            batch = [running.get(i, next(iter(running.values()))) for i in range(self.pool.count)]
            actions, carry, extras = self.actor.act(
                policy,
                carry,
                [x.observation | (conditions[x.number].given if conditions else {}) for x in batch],
                [episode.tally.seed for episode in batch],
                [episode.tally.decisions for episode in batch],
                explore=self.explore,
            )
            require_finite(actions)
            for index, step in self.pool.call("step", {i: actions[i] for i in running}).items():
                if isinstance(step, PhysicsFailure):
                    failures_in_a_row = self._count(failures_in_a_row, step)
                    yield running.pop(index)
                    continue
                episode = running[index]
                own = {name: x[index] for name, x in extras.items()}
                episode.tally.add(step, self.actor.rewards(own))
                self._record(index, episode, step, actions[index], own)
                if step.is_last or episode.tally.simulator_steps >= self.max_steps:
                    failures_in_a_row = 0
                    yield running.pop(index)
            self.on_decision()

    def at_random(self, count: int) -> Iterator[Episode]:
        """The episodes that `run` would yield for uniformly random actions."""
        return self._random_player().run(None, count)

    def _random_player(self) -> "Evaluator":
        actor = RandomActor(self.pool.spec)
        return Evaluator(self.pool, actor, self.seed, self.max_steps, on_decision=self.on_decision)

    def further_scores(self, policy: PyTree, count: int, ended: list[Episode]) -> dict[str, float]:
        """Metrics beyond those of the episodes that have `ended`."""
        return {}

    def pictures(self, state: PyTree, shown: Sequence[Episode]) -> Report:
        """Pictures beyond the agent's own."""
        return {}

    def task_of(self, episode: Episode) -> Task | None:
        """The task of an episode that `run` has yielded, if there are several."""
        return None

    def replay(self, episode: Episode, actions: Sequence[np.ndarray]) -> Rows:
        """The rows that other `actions` give from the start of `episode`, until either ends.

        It also stops before an action that is masked.
        """
        step = self.pool.call("reset", {0: episode.tally.seed})[0]
        parts = []
        for action in (None, *actions):
            if action is not None:
                if not self.pool.spec.allows(step.observation, action):
                    break
                step = self.pool.call("step", {0: action})[0]
            if isinstance(step, PhysicsFailure):
                break
            parts.append(rows.single(step, action))
            if step.is_last:
                break
        return rows.stack(episode.layout, parts or episode.steps[:1])

    def _start(self, index: int, number: int, is_recorded: bool, is_filmed: bool) -> Episode:
        layout = rows.layout(self.pool.spec)
        failures = 0
        while True:
            seed = random_streams.derive(self.seed, Purpose.EVALUATION_EPISODE, number, failures)
            step = self.pool.call("reset", {index: seed})[index]
            if isinstance(step, Step):
                tally = Tally(seed)
                episode = Episode(number, tally, step.observation, layout, is_recorded, is_filmed)
                self._record(index, episode, step, None, None)
                return episode
            failures = self._count(failures, step)

    def _record(self, index: int, episode: Episode, step: Step, action: Array, own: PyTree) -> None:
        episode.observation = step.observation
        if action is not None:
            episode.at_bounds = episode.at_bounds + (_SIDES * action > _NEAR_BOUND)
        if episode.is_recorded:
            episode.steps.append(rows.single(step, action))
            if own is not None:
                episode.extras.append(own)
        if episode.is_filmed and len(episode.frames) < videos.MAX_FRAMES:
            if self.video_size:
                frame = self.pool.call("render", {index: self.video_size})[index]
            else:
                cameras = [step.observation[entry.key][None] for entry in self.pool.spec.images]
                frame = videos.grid([[videos.as_rgb(camera) for camera in cameras]])[0]
            episode.frames.append(frame)
            episode.captions.append(_caption(episode.tally, step, self.actor.rewards(own or {})))

    def _count(self, in_a_row: int, failure: PhysicsFailure) -> int:
        self.physics_errors += 1
        return count_failure(in_a_row, failure)


def video_size(env: EnvConfig, spec: Spec) -> int | None:
    """The size at which to render videos. A factory's own cameras are filmed instead."""
    return None if env.family == "factory" and spec.images else _VIDEO_SIZE


def warn_of_generated_clips(env: EnvConfig) -> None:
    """Warns that scores on generated backgrounds are not the benchmark's."""
    if env.distraction.is_on and env.distraction.background and not env.distraction.clips:
        log.warning(
            "The backgrounds are generated, so these are not Distracting Control Suite scores. "
            "For those, set env.distraction.clips to the DAVIS 2017 folder."
        )


def columns(tallies: list[Tally]) -> dict[str, list[float | None]]:
    """Each metric of each episode. One that never reported success has failed."""
    episodes = [tally.values() for tally in tallies]
    names = dict.fromkeys(name for values in episodes for name in values)
    return {
        name: [values.get(name, 0 if name in SUCCESSES else None) for values in episodes]
        for name in names
    }


def summarise(tallies: list[Tally], env: EnvConfig) -> dict[str, float]:
    """An evaluation's row of metrics: each one's mean, and more of the return."""
    row: dict[str, Array] = {
        name: np.mean([value for value in values if value is not None])
        for name, values in columns(tallies).items()
    }
    returns = np.array([tally.reward for tally in tallies])
    row |= {"return_std": returns.std(), "return_min": returns.min(), "return_max": returns.max()}
    if (score := tasks.normalised_score(env, float(returns.mean()))) is not None:
        row["normalised_score"] = score
    return {f"eval/{name}": float(value) for name, value in row.items()}


def _caption(tally: Tally, step: Step, rewards: dict[str, float]) -> dict[str, float]:
    totals = {"step": tally.simulator_steps, "return": tally.reward, "reward": step.reward}
    return totals | rewards | {f"info/{k}": x for info in step.infos[-1:] for k, x in info.items()}
