"""Runs seeded episodes with a fixed policy, on the host or on the devices, and adds them up."""

import dataclasses
import functools
import logging
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxwm.agents.base import Report
from jaxwm.aliases import Array, PyTree
from jaxwm.data import rows
from jaxwm.data.recording import Task
from jaxwm.data.rows import Layout, Rows
from jaxwm.envs import tasks
from jaxwm.envs.config import EnvConfig, episode_limit
from jaxwm.envs.environment import FINAL_SUCCESS, SUCCESS_KEYS, PhysicsFailure, Step
from jaxwm.envs.pool import Pool
from jaxwm.envs.rendering import PIXEL_TOLERANCE
from jaxwm.envs.spec import Observation, Spec
from jaxwm.errors import UserError
from jaxwm.inference.actor import (
    Actor,
    Episodes,
    Played,
    Player,
    RandomActor,
    require_finite,
    where_envs,
)
from jaxwm.integers import ceil_div
from jaxwm.parallel.devices import Program
from jaxwm.reporting import videos
from jaxwm.runs import random_streams
from jaxwm.runs.random_streams import Purpose

log = logging.getLogger(__name__)

_MAX_FAILURES_IN_A_ROW = 10
# An episode's metrics of success: at its last step, and at any.
SUCCESSES = FINAL_SUCCESS, "success"
_MAX_INFO_KEYS = 100


@dataclasses.dataclass
class EpisodeStats:
    """An episode's seed and running totals."""

    seed: int
    decisions: int = 0
    simulator_steps: int = 0
    reward: float = 0.0
    # Sums of the agent's own rewards, if it gave them from the first decision on.
    agent_returns: dict[str, float] = dataclasses.field(default_factory=dict)
    # Per number in the environment's info: its sum, and the steps that had it.
    info: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    success: bool | None = None
    final_success: bool = False

    def add(self, step: Step, rewards: Mapping[str, float]) -> None:
        """Counts one decision. `rewards` are the agent's own, such as a model's prediction."""
        self.decisions += 1
        self.simulator_steps += step.simulator_steps
        self.reward += step.reward
        for name, value in rewards.items():
            if self.decisions == 1 or name in self.agent_returns:
                self.agent_returns[name] = self.agent_returns.get(name, 0) + value
        for info in step.infos:
            keys = info.keys() & {FINAL_SUCCESS} or info.keys() & SUCCESS_KEYS
            self.final_success = any(info[key] > 0 for key in keys)
            for key, number in info.items():
                if key in SUCCESS_KEYS:
                    self.success = self.success or number > 0
                elif key != FINAL_SUCCESS and (key in self.info or len(self.info) < _MAX_INFO_KEYS):
                    total, count = self.info.get(key, (0, 0))
                    self.info[key] = [total + number, count + 1]

    def values(self) -> dict[str, float]:
        """The episode's metrics. Info is summed, or averaged if its key contains `_mean`."""
        values = {"return": self.reward, "length": self.simulator_steps}
        if self.success is not None:
            values |= {FINAL_SUCCESS: int(self.final_success), "success": int(self.success)}
        for name, total in self.agent_returns.items():
            values[f"{name.removesuffix('reward')}return"] = total
        for key, (total, count) in self.info.items():
            values[f"info/{key}"] = total / count if "_mean" in key else total
        return values


def count_failure(in_a_row: int, failure: PhysicsFailure) -> int:
    """Counts an episode that physics cut short, and stops the run if that keeps happening."""
    if in_a_row + 1 >= _MAX_FAILURES_IN_A_ROW:
        raise UserError(f"physics failed in {in_a_row + 1} episodes in a row: {failure.message}")
    log.warning("Physics failed, so the episode is truncated: %s", failure.message)
    return in_a_row + 1


# Runs seeded episodes with a fixed policy. Nothing here touches training.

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
    stats: EpisodeStats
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
                [episode.stats.seed for episode in batch],
                [episode.stats.decisions for episode in batch],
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
                episode.stats.add(step, self.actor.rewards(own))
                self._record(index, episode, step, actions[index], own)
                if step.is_last or episode.stats.simulator_steps >= self.max_steps:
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
        step = self.pool.call("reset", {0: episode.stats.seed})[0]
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
                stats = EpisodeStats(seed)
                episode = Episode(number, stats, step.observation, layout, is_recorded, is_filmed)
                self._record(index, episode, step, None, None)
                return episode
            failures = self._count(failures, step)

    def _record(self, index: int, episode: Episode, step: Step, action: Array, own: PyTree) -> None:
        episode.observation = step.observation
        if action is not None:
            episode.at_bounds = episode.at_bounds + (_SIDES * action > _NEAR_BOUND)
        if episode.is_recorded:
            seen = {entry.key: step.observation[entry.key] for entry in self.pool.spec.stored}
            episode.steps.append(rows.single(step._replace(observation=seen), action))
            if own is not None:
                episode.extras.append(own)
        if episode.is_filmed and len(episode.frames) < videos.MAX_FRAMES:
            if self.video_size:
                frame = self.pool.call("render", {index: self.video_size})[index]
            else:
                cameras = [step.observation[entry.key][None] for entry in self.pool.spec.images]
                frame = videos.grid([[videos.as_rgb(camera) for camera in cameras]])[0]
            episode.frames.append(frame)
            episode.captions.append(_caption(episode.stats, step, self.actor.rewards(own or {})))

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


def columns(episode_stats: list[EpisodeStats]) -> dict[str, list[float | None]]:
    """Each metric of each episode. One that never reported success has failed."""
    episodes = [stats.values() for stats in episode_stats]
    names = dict.fromkeys(name for values in episodes for name in values)
    return {
        name: [values.get(name, 0 if name in SUCCESSES else None) for values in episodes]
        for name in names
    }


def summarise(episode_stats: list[EpisodeStats], env: EnvConfig) -> dict[str, float]:
    """An evaluation's row of metrics: each one's mean, and more of the return."""
    row: dict[str, Array] = {
        name: np.mean([value for value in values if value is not None])
        for name, values in columns(episode_stats).items()
    }
    returns = np.array([stats.reward for stats in episode_stats])
    row |= {"return_std": returns.std(), "return_min": returns.min(), "return_max": returns.max()}
    if (score := tasks.normalised_score(env, float(returns.mean()))) is not None:
        row["normalised_score"] = score
    return {f"eval/{name}": float(value) for name, value in row.items()}


def _caption(stats: EpisodeStats, step: Step, rewards: dict[str, float]) -> dict[str, float]:
    totals = {"step": stats.simulator_steps, "return": stats.reward, "reward": step.reward}
    return totals | rewards | {f"info/{k}": x for info in step.infos[-1:] for k, x in info.items()}


# Runs seeded episodes in a JAX environment, many decisions to a compiled call.

# Longer calls would play on for longer after every episode has ended.
_MAX_DECISIONS_PER_CALL = 100


def evaluator_class(pool: Pool) -> type[Evaluator]:
    """The evaluator for a pool's kind of environment."""
    return DeviceEvaluator if pool.config.is_jax and not pool.config.goals else Evaluator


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
            running[index] = Episode(number, EpisodeStats(seed), step.observation, layout, *flags)
            self._record(index, running[index], step, None, None)
        while running:
            episodes, trajectory = play(policy, episodes)
            trajectory = jax.device_get(trajectory)
            for index in list(running):
                own = jax.tree.map(operator.itemgetter(np.s_[:, index]), trajectory)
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

    def _follow(self, episode: Episode, trajectory: Played) -> bool | None:
        """Adds decisions, [T, ...], to an episode. If it ends, says whether its physics failed."""
        outcome = trajectory.outcome
        rewards, lengths = outcome.reward.tolist(), outcome.simulator_steps.tolist()
        for t, (reward, length) in enumerate(zip(rewards, lengths, strict=True)):
            if not outcome.is_finite[t]:
                require_finite(trajectory.action[t])
                self.pool.compiled.refuse(int(outcome.misfit[t]))
                return True
            observation, metrics, extras = (
                {name: x[t] for name, x in arrays.items()}
                for arrays in (outcome.observation, outcome.metrics, trajectory.extras)
            )
            infos = ({name: float(x) / length for name, x in metrics.items()},) * length
            flags = bool(outcome.is_last[t]), bool(outcome.is_terminal[t])
            step = Step(observation, reward, length, *flags, infos)
            episode.stats.add(step, self.actor.rewards(extras))
            self._record(0, episode, step, trajectory.action[t], extras)
            if step.is_last or episode.stats.simulator_steps >= self.max_steps:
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
                return where_envs(before.is_over, before, after), played

            return jax.lax.scan(decision, episodes, length=length)

        def start(_: None, seeds: Array) -> Episodes:
            return player.start(seeds)

        return actor.compile(start, "start"), actor.compile(play, f"play/{length}/{self.is_random}")


# Finds out whether an environment starts alike from the same seed, as evaluation relies on.

# An environment with only a few starts may repeat one by chance.
_TRIALS = 4
_DECISIONS = 2


@random_streams.global_generators_preserved()
def check_seeding(pool: Pool) -> None:
    """Warns of an environment that ignores its seed, and refuses a wrapper that spoils it.

    Environment 0 is reset several times. It is stepped only if its actions may be repeated.
    """
    if pool.config.repeatable is False or pool.config.is_jax:
        return
    first, *others = (_opening(pool) for _ in range(_TRIALS))
    if not all(_are_alike(first, other) for other in others):
        pool.call("refuse_unsteady_wrapper", {0: None})
        log.warning(
            "%s does not start alike from the same seed, so evaluation will not repeat: one "
            "checkpoint will get different scores. Draw its randomness from the seed that "
            "reset(seed=...) is given, or set env.repeatable=false if that cannot be done.",
            pool.config.name,
        )


def _opening(pool: Pool) -> list[np.ndarray]:
    """The observations and rewards of an episode's first decisions."""
    rng, values = np.random.default_rng(0), []
    step = pool.call("reset", {0: 0})[0]
    for decisions_left in range(_DECISIONS * pool.config.repeats_actions, -1, -1):
        if not isinstance(step, Step):
            break
        values += [*step.observation.values(), np.array(step.reward)]
        if step.is_last or not decisions_left:
            break
        action = pool.spec.action.sample(rng, pool.spec.mask_in(step.observation))
        step = pool.call("step", {0: action})[0]
    return values


def _are_alike(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    return len(first) == len(second) and all(
        np.allclose(x, y, atol=PIXEL_TOLERANCE if x.dtype == np.uint8 else 1e-6)
        for x, y in zip(first, second, strict=True)
    )
