"""Runs seeded episodes with a fixed policy. Nothing here touches training."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxwm.data import rows
from jaxwm.data.rows import Rows
from jaxwm.envs.environment import PhysicsFailure, Step
from jaxwm.envs.pool import Pool
from jaxwm.envs.spec import Observation
from jaxwm.reporting.videos import MAX_FRAMES
from jaxwm.training import seeds
from jaxwm.training.actor import Actor
from jaxwm.training.episodes import Tally, count_failure, require_finite
from jaxwm.training.seeds import Purpose


@dataclasses.dataclass
class Episode:
    """One evaluation episode. The lists are filled only if it is recorded."""

    number: int
    tally: Tally
    observation: Observation
    is_recorded: bool
    steps: list[Rows] = dataclasses.field(default_factory=list)
    extras: list[dict[str, np.ndarray]] = dataclasses.field(default_factory=list)
    frames: list[np.ndarray] = dataclasses.field(default_factory=list)

    @property
    def rows(self) -> Rows:
        """[decisions + 1, ...]."""
        joined = rows.concatenate(self.steps)
        joined.is_last[-1] = True
        return joined


@dataclasses.dataclass
class Evaluator:
    """Episode n starts from the same seed in every evaluation, in whichever environment it runs."""

    pool: Pool
    actor: Actor
    seed: int
    max_steps: int
    explore: bool = False
    video_size: int | None = None  # Renders recorded episodes at this size.
    on_decision: Callable[[], None] = lambda: None
    physics_errors: int = 0

    def run(self, policy: Any, count: int, recorded: int = 0) -> Iterator[Episode]:
        """Yields episodes 0 to `count` as they end. The first `recorded` keep their steps."""
        waiting, running = list(range(count)), dict[int, Episode]()
        carry, failures_in_a_row = self.actor.initial_carry(self.pool.count), 0
        while waiting or running:
            for index in range(self.pool.count):
                if waiting and index not in running:
                    number = waiting.pop(0)
                    running[index] = self._start(index, number, number < recorded)
            # An idle environment's place in the batch is filled, so that its shape never changes.
            batch = [running.get(i, next(iter(running.values()))) for i in range(self.pool.count)]
            actions, carry, extras = self.actor.act(
                policy,
                carry,
                [episode.observation for episode in batch],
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
                episode, own = running[index], {name: x[index] for name, x in extras.items()}
                episode.tally.add(step, own)
                self._record(index, episode, step, actions[index], own)
                if step.is_last or episode.tally.simulator_steps >= self.max_steps:
                    failures_in_a_row = 0
                    yield running.pop(index)
            self.on_decision()

    def follow_plan(self, episode: Episode, decision: int) -> Rows:
        """Repeats `episode` up to `decision`, then carries out the whole plan that was made there.

        Returns the rows from the reset until the plan or the episode ends.
        """
        actions = [*episode.rows.action[1 : decision + 1], *episode.extras[decision]["plan"]]
        step, parts = self.pool.call("reset", {0: episode.tally.seed})[0], []
        for action in (None, *actions):
            if action is not None:
                step = self.pool.call("step", {0: action})[0]
            if isinstance(step, PhysicsFailure):
                break
            parts.append(rows.from_step(self.pool.spec, step, action))
            if step.is_last:
                break
        return rows.concatenate(parts or episode.steps[:1])

    def _start(self, index: int, number: int, is_recorded: bool) -> Episode:
        failures = 0
        while True:
            seed = seeds.derive(self.seed, Purpose.EVALUATION_EPISODE, number, failures)
            step = self.pool.call("reset", {index: seed})[index]
            if isinstance(step, Step):
                episode = Episode(number, Tally(seed), step.observation, is_recorded)
                self._record(index, episode, step, None, None)
                return episode
            failures = self._count(failures, step)

    def _record(self, index: int, episode: Episode, step: Step, action: Any, extras: Any) -> None:
        episode.observation = step.observation
        if episode.is_recorded:
            episode.steps.append(rows.from_step(self.pool.spec, step, action))
            if extras is not None:
                episode.extras.append(extras)
            if self.video_size and len(episode.frames) < MAX_FRAMES:
                episode.frames.append(self.pool.call("render", {index: self.video_size})[index])

    def _count(self, in_a_row: int, failure: PhysicsFailure) -> int:
        self.physics_errors += 1
        return count_failure(in_a_row, failure)


def summarise(tallies: list[Tally]) -> dict[str, float]:
    """An evaluation's row of metrics."""
    returns = [tally.reward for tally in tallies]
    row: dict[str, Any] = {
        "eval/return": np.mean(returns),
        "eval/return_std": np.std(returns),
        "eval/return_min": min(returns),
        "eval/return_max": max(returns),
        "eval/length": np.mean([tally.simulator_steps for tally in tallies]),
    }
    if predicted := [t.predicted_reward for t in tallies if t.predicted_reward is not None]:
        row["eval/predicted_return"] = np.mean(predicted)
    return {name: float(value) for name, value in row.items()}
