"""Runs seeded episodes in a JAX environment, many decisions to a compiled call."""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxwm.aliases import Array, PyTree
from jaxwm.data import rows
from jaxwm.envs.config import episode_limit
from jaxwm.envs.environment import PhysicsFailure, Step
from jaxwm.envs.pool import Pool
from jaxwm.evaluation.episodes import Tally
from jaxwm.evaluation.evaluator import Condition, Episode, Evaluator
from jaxwm.inference.actor import Actor, require_finite
from jaxwm.inference.playing import Episodes, Played, Player, where
from jaxwm.integers import ceil_div
from jaxwm.parallel.devices import Program
from jaxwm.runs import random_streams
from jaxwm.runs.random_streams import Purpose

# Longer calls would play on for longer after every episode has ended.
_MAX_DECISIONS_PER_CALL = 100


def evaluator_class(pool: Pool) -> type[Evaluator]:
    """The evaluator for a pool's kind of environment."""
    return DeviceEvaluator if pool.config.is_jax else Evaluator


@dataclasses.dataclass
class DeviceEvaluator(Evaluator):
    """Plays the episodes that `Evaluator` would. To render a video, it leaves them to that."""

    is_random: bool = False

    def at_random(self, count: int) -> Iterator[Episode]:
        player = dataclasses.replace(self, is_random=True, physics_errors=0)
        return player.run(None, count)

    def run(
        self,
        policy: PyTree,
        count: int,
        recorded: int = 0,
        filmed: int = 0,
        conditions: Sequence[Condition] = (),
    ) -> Iterator[Episode]:
        if conditions or (filmed and self.video_size):
            yield from super().run(policy, count, recorded, filmed, conditions)
            return
        in_a_row = 0
        for first in range(0, count, self.pool.count):
            numbers = range(first, min(first + self.pool.count, count))
            for episode, has_failed in self._side_by_side(policy, numbers, recorded, filmed):
                in_a_row = self._count(in_a_row, self._failure) if has_failed else 0
                yield episode

    def _side_by_side(
        self, policy: PyTree, numbers: range, recorded: int, filmed: int
    ) -> Iterator[tuple[Episode, bool]]:
        """Yields each episode as it ends, and whether its physics has failed."""
        _, play = self._programs
        episodes = self._start_all(numbers)
        observations, seeds = jax.device_get((episodes.observation, episodes.seed))
        layout = rows.layout(self.pool.spec)
        running = {}
        for index, (number, seed) in enumerate(zip(numbers, seeds.tolist(), strict=False)):
            step = Step({key: x[index] for key, x in observations.items()})
            flags = number < recorded, number < filmed
            running[index] = Episode(number, Tally(seed), step.observation, layout, *flags)
            self._record(index, running[index], step, None, None)
        while running:
            episodes, tape = play(policy, episodes)
            tape = jax.device_get(tape)
            for index in list(running):
                own = jax.tree.map(operator.itemgetter(np.s_[:, index]), tape)
                if (has_failed := self._follow(running[index], own)) is not None:
                    yield running.pop(index), has_failed
            self.on_decision()

    def _start_all(self, numbers: range) -> Episodes:
        """Resets each episode, and again with its next seed if the physics fails at once."""
        start, _ = self._programs
        derive = functools.partial(random_streams.derive, self.seed, Purpose.EVALUATION_EPISODE)
        failures = [0] * len(numbers)
        while True:
            seeds = np.array(list(map(derive, numbers, failures)), np.uint32)
            # Idle places repeat other episodes, so that the batch's shape never changes.
            episodes = start(None, np.resize(seeds, self.pool.count))
            failed = np.flatnonzero(np.asarray(episodes.is_over)[: len(numbers)])
            if not len(failed):
                return episodes
            for index in failed:
                failures[index] = self._count(failures[index], self._failure)

    @property
    def _failure(self) -> PhysicsFailure:
        return PhysicsFailure.of_jax(self.pool.config.name)

    def _follow(self, episode: Episode, tape: Played) -> bool | None:
        """Adds decisions, [T, ...], to an episode. If it ends, says whether its physics failed."""
        outcome = tape.outcome
        rewards, lengths = outcome.reward.tolist(), outcome.simulator_steps.tolist()
        for t, (reward, length) in enumerate(zip(rewards, lengths, strict=True)):
            if not outcome.is_finite[t]:
                require_finite(tape.action[t])
                self.pool.compiled.refuse(int(outcome.misfit[t]))
                return True
            observation, metrics, extras = (
                {name: x[t] for name, x in arrays.items()}
                for arrays in (outcome.observation, outcome.metrics, tape.extras)
            )
            infos = ({name: float(x) / length for name, x in metrics.items()},) * length
            flags = bool(outcome.is_last[t]), bool(outcome.is_terminal[t])
            step = Step(observation, reward, length, *flags, infos)
            episode.tally.add(step, self.actor.rewards(extras))
            self._record(0, episode, step, tape.action[t], extras)
            if step.is_last or episode.tally.simulator_steps >= self.max_steps:
                return False
        return None

    @functools.cached_property
    def _programs(self) -> tuple[Program, Program]:
        actor, env = self.actor, self.pool.config
        assert isinstance(actor, Actor)
        player = Player(actor.agent, self.pool.compiled, self.explore)
        longest = ceil_div(min(episode_limit(env), self.max_steps), env.action_repeat)
        length = ceil_div(longest, ceil_div(longest, _MAX_DECISIONS_PER_CALL))

        def play(policy: PyTree, episodes: Episodes) -> tuple[Episodes, Played]:
            def decision(before: Episodes, _: None) -> tuple[Episodes, Played]:
                after, played = player.play(policy, before, self.is_random)
                # An environment may not expect to be stepped far beyond its ending.
                return where(before.is_over, before, after), played

            return jax.lax.scan(decision, episodes, length=length)

        def start(_: None, seeds: Array) -> Episodes:
            return player.start(seeds)

        return actor.compile(start, "start"), actor.compile(play, f"play/{length}/{self.is_random}")
