"""The compiled loop of a JAX environment: resetting, acting, stepping, and frequent updates."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.agents.base import Agent
from jaxwm.agents.schedule import Job, Phase
from jaxwm.aliases import Array, PyTree
from jaxwm.backend import platforms
from jaxwm.backend.control_flow import divided, for_any_run
from jaxwm.data import rows
from jaxwm.data.rows import Layout, Rows
from jaxwm.inference.actor import Episodes, Player, where_envs
from jaxwm.integers import ceil_div
from jaxwm.jax_envs.environment import JaxEnvironment
from jaxwm.parallel.device_replay import RingBuffer
from jaxwm.runs.config import Config
from jaxwm.training.updates import each_draw, make_update

# How much each compiled call of a JAX environment does. It follows from the counters alone.

# A signal is heeded only between two calls.
_MAX_TICKS = 256
_MAX_UPDATES = 128
_MAX_BYTES = 64 * 2**20
# Rarer jobs lose little by having calls of their own.
_MAX_FUSED_PERIOD = 32


class Rounds(NamedTuple):
    """What one call does: `repeats` times, it plays `ticks` ticks and then makes `updates`."""

    repeats: int
    ticks: int
    updates: int = 0
    is_random: bool = False


class RoundPlanner:
    """Divides a collecting phase into calls, which end wherever the host has something to do."""

    def __init__(
        self, config: Config, phase: Phase, first_tick: int, may_fuse: bool, row_bytes: int
    ) -> None:
        self._config = config
        self._phase = phase
        self._first_tick = first_tick
        self._stride = config.env.count * config.env.action_repeat
        self._periods = config.log_every, config.eval_every, config.checkpoint_every
        self.most_updates = config.schedule.updates_per_call or _MAX_UPDATES
        #: The job that is made inside the calls, if any.
        self.job = phase.jobs[0] if may_fuse and self.is_fusable else None
        # Each tick may also have a row for a reset.
        most = min(max(_MAX_BYTES // (2 * config.env.count * row_bytes), 1), _MAX_TICKS)
        #: The usual call, which is also the longest.
        self.steady = self._steady(most)
        self.most_ticks = self.steady.repeats * self.steady.ticks

    def due(self, tick: int) -> int:
        """The calls of the fused job that should have been made by this tick of the phase."""
        assert self.job
        longest = max(draw.length for draw in self.job.listed_draws)
        has_rows = self._first_tick + tick >= max(longest - 1, 1)
        return self.job.due(tick * self._stride) if has_rows else 0

    def backlog(self, tick: int, done: int) -> Rounds | None:
        """A call of updates alone, if more fell due at once than a call makes."""
        behind = self.due(tick) - done
        return Rounds(1, 0, min(behind, self.most_updates)) if behind > 0 else None

    def next(self, tick: int, position: int, done: int) -> Rounds:
        """The call at this `tick` and `position` of the phase, after `done` of the fused job."""
        steps = tick * self._stride
        gaps = [self._phase.length - position, *(x - position % x for x in self._periods)]
        if not self.job:
            gaps += [_next_round(job, steps) - steps for job in self._phase.jobs]
        random_left = self._config.schedule.random_steps - self._first_tick * self._stride - steps
        if is_random := random_left > 0:
            gaps.append(random_left)
        limit = min(ceil_div(min(gaps), self._stride), self.most_ticks)
        rounds = self._fused(tick, done, limit) if self.job else Rounds(1, limit)
        return rounds._replace(is_random=is_random)

    def _fused(self, tick: int, done: int, limit: int) -> Rounds:
        """As many equal rounds as fit into `limit` ticks."""
        ticks = next((n for n in range(1, limit) if self.due(tick + n) > done), limit)
        updates = max(self.due(tick + ticks) - done, 0)
        if not 0 < updates <= self.most_updates:
            return Rounds(1, ticks)

        def is_alike(number: int) -> bool:
            end = tick + (number + 1) * ticks
            made = done + number * updates
            return (self.due(end - 1), self.due(end)) == (made, made + updates)

        most = min(limit // ticks, self.most_updates // updates)
        return Rounds(next((n for n in range(1, most) if not is_alike(n)), most), ticks, updates)

    @property
    def is_fusable(self) -> bool:
        """Whether the phase has one job, which could be made inside the calls."""
        if len(self._phase.jobs) != 1:
            return False
        (job,) = self._phase.jobs
        ticks, updates = self._round_of(job)
        is_frequent = ticks <= _MAX_FUSED_PERIOD and updates <= self.most_updates
        return (
            is_frequent and not job.stops_early and all(map(RingBuffer.can_give, job.listed_draws))
        )

    def _round_of(self, job: Job) -> tuple[int, int]:
        """The ticks from one of a job's rounds to the next, and the calls that then fall due."""
        ticks = ceil_div(job.every * math.ceil(1 / job.count), self._stride)
        return ticks, max(math.ceil(job.count * ticks * self._stride / job.every), 1)

    def _steady(self, most: int) -> Rounds:
        """The longest call of which a whole number lie between two of the host's tasks."""
        if not self.job:
            period = min(*self._periods, *(job.every for job in self._phase.jobs))
            return Rounds(1, _even_share(ceil_div(period, self._stride), most))
        ticks, updates = self._round_of(self.job)
        count = max(ceil_div(min(self._periods), self._stride) // ticks, 1)
        most = max(min(most // ticks, self.most_updates // updates), 1)
        return Rounds(_even_share(count, most), ticks, updates)


def _next_round(job: Job, steps: int) -> int:
    return max(steps - steps % job.every + job.every, job.start)


def _even_share(total: int, most: int) -> int:
    return ceil_div(total, ceil_div(total, most))


class Copies(NamedTuple):
    """The training environments. All arrays are [N, ...]."""

    episodes: Episodes
    number: Array  # Among the environments of all hosts.
    resets: Array
    failures_in_a_row: Array


class Tick(NamedTuple):
    """What a tick leaves for the host. All arrays are [N, ...], or in a trajectory [T, N, ...]."""

    has_started: Array  # An episode began with `first_observation`.
    first_observation: dict[str, Array]
    has_stepped: Array  # If not, the physics has failed, and the rest means nothing.
    row: dict[str, Array]  # By the names of the replay's arrays. Those that are absent are zero.
    simulator_steps: Array
    metrics: dict[str, Array]  # The environment's.
    agent_rewards: dict[str, Array]
    failures_in_a_row: Array
    misfit: Array


class Learning(NamedTuple):
    """What a fused job changes."""

    state: PyTree
    ring: RingBuffer


class Rollout:
    """The function of one call. It acts with a given policy, or with the one that it learns."""

    def __init__(self, agent: Agent, env: JaxEnvironment, layout: Layout) -> None:
        self.player = Player(agent, env, explore=True)
        self._agent = agent
        self._env = env
        self._layout = layout

    def unstarted(self, numbers: range) -> Copies:
        """The environments of these numbers before their first reset, on the host."""
        counts = [np.zeros(len(numbers), np.uint32) for _ in range(2)]
        return Copies(self.player.unstarted(len(numbers)), np.array(numbers, np.uint32), *counts)

    def play(
        self,
        planner: RoundPlanner,
        is_steady: bool,
        owned: tuple[Copies, Learning | None],
        given: tuple[PyTree, Array],
        schedule: Array,
    ) -> tuple[tuple[Copies, Learning | None], Tick, PyTree]:
        """Plays some rounds. Returns the new `owned`, the trajectory and the updates' outcomes.

        Args:
            planner: has the fused job, and the sizes of the results.
            is_steady: promises the usual rounds. Otherwise a GPU asks the host after each.
            owned: the environments, and what the job changes.
            given: the policy if there is no job, and the seeds of the episodes and of the job.
            schedule: the number of the job's first call, and the fields of `Rounds`.
        """
        copies, learning = owned
        policy, (episode_seed, job_seed) = given
        first_update, repeats, ticks, updates, is_random = schedule
        rounds = planner.steady if is_steady else Rounds(repeats, ticks, updates, is_random > 0)
        job = planner.job

        @jax.jit
        def tick(copies: Copies, state: PyTree) -> tuple[Copies, Tick]:
            acting = self._agent.policy(state) if job else policy
            return self._tick(acting, divided(copies), episode_seed, rounds.is_random)

        @jax.jit
        def draw_batch(ring: RingBuffer, number: Array) -> tuple[PyTree, jax.Array]:
            assert job
            key = jax.random.fold_in(jax.random.key(job_seed), first_update + number)
            batch_key, update_key = jax.random.split(key)
            return self._batch(job, ring, batch_key), update_key

        def play_round(index: Array, carry: PyTree) -> PyTree:
            copies, learning, trajectory, outcomes = carry
            state, ring = learning or (None, None)

            def play_tick(t: Array, carry: PyTree) -> PyTree:
                copies, ring, trajectory = carry
                copies, record = tick(copies, state)
                ring = ring and ring.append(*rows_of(record, self._layout))
                return copies, ring, _put(trajectory, index * rounds.ticks + t, record)

            def update(u: Array, carry: PyTree) -> PyTree:
                state, outcomes = carry
                number = index * rounds.updates + u
                state, outcome = step(state, *draw_batch(ring, number))
                return state, _put(outcomes, number, outcome)

            copies, ring, trajectory = _loop(rounds.ticks, play_tick, (copies, ring, trajectory))
            if job:
                state, outcomes = _loop(rounds.updates, update, (state, outcomes))
                learning = Learning(state, ring)
            return copies, learning, trajectory, outcomes

        _, record = jax.eval_shape(tick, copies, learning and learning.state)
        outcomes = None
        if job and learning:
            step = make_update(job)
            batch = jax.eval_shape(draw_batch, learning.ring, np.int32(0))
            _, outcome = jax.eval_shape(step, learning.state, *batch)
            outcomes = _zeros(outcome, planner.most_updates)
        carry = copies, learning, _zeros(record, planner.most_ticks), outcomes
        copies, learning, trajectory, outcomes = _loop(
            rounds.repeats if job else 1, play_round, carry
        )
        return (copies, learning), trajectory, outcomes

    def _tick(
        self, policy: PyTree, copies: Copies, seed: Array, is_random: Array | bool
    ) -> tuple[Copies, Tick]:
        is_due = copies.episodes.is_over
        started = self._restart(copies, seed)
        episodes, (action, extras, outcome) = self.player.play(policy, started, is_random)
        has_stepped = ~started.is_over & outcome.is_finite
        failures = jnp.where(
            has_stepped, copies.failures_in_a_row * ~outcome.is_last, copies.failures_in_a_row + 1
        )
        stored = extras | rows.info_extras(outcome.targets, has_info=jnp.ones(len(action)))
        row = _named(action=action, extras=stored, **outcome._asdict())
        record = Tick(
            has_started=is_due & ~started.is_over,
            first_observation=started.observation,
            has_stepped=has_stepped,
            row={
                name: row[name].astype(dtype)
                for name, (_, dtype) in self._layout.items()
                if name in row
            },
            simulator_steps=outcome.simulator_steps * has_stepped,
            metrics=outcome.metrics,
            agent_rewards={name: x for name, x in extras.items() if self._agent.is_reward(name)},
            failures_in_a_row=failures,
            misfit=outcome.misfit,
        )
        return Copies(episodes, copies.number, copies.resets + is_due, failures), record

    def _restart(self, copies: Copies, seed: Array) -> Episodes:
        """The episodes, with new ones in place of those that are over."""
        episodes = copies.episodes

        def restarted() -> Episodes:
            seeds = jax.vmap(episode_seed, (None, 0, 0))(seed, copies.number, copies.resets)
            return where_envs(episodes.is_over, self.player.start(seeds), episodes)

        # To skip it, a GPU must stop and ask the host. That pays only for a simulated reset.
        if platforms.target() == "gpu" and self._env.has_cheap_reset:
            return restarted()
        return jax.lax.cond(for_any_run(episodes.is_over.any()), restarted, lambda: episodes)

    def _batch(self, job: Job, ring: RingBuffer, key: jax.Array) -> PyTree:
        keys = iter(jax.random.split(key, len(job.listed_draws)))
        return divided(each_draw(lambda x: ring.sample(x, self._layout, next(keys)), job.draws))


def episode_seed(seed: Array, number: Array, resets: Array) -> Array:
    """The seed of an environment's episode, from its `number` and its count of `resets`."""
    key = functools.reduce(jax.random.fold_in, (number, resets), jax.random.key(seed))
    return jax.random.bits(key, dtype=np.uint32)


def first_rows(tick: Tick) -> dict[str, Array]:
    """The arrays of the resets' rows that are not zero."""
    return _named(observation=tick.first_observation, is_first=tick.has_started, extras={})


def _named(**fields: PyTree) -> dict[str, Array]:
    """Some fields of `Rows`, under the names of the replay's arrays."""
    named = Rows._make(map(fields.get, Rows._fields)).named()
    return {name: x for name, x in named.items() if x is not None}


def rows_of(tick: Tick, layout: Layout) -> tuple[dict[str, Array], Array]:
    """A tick's reset and step, [2, N, ...], and which of them happened, [2, N]."""
    parts = first_rows(tick), tick.row
    arrays = {
        name: jnp.stack([x.get(name, jnp.zeros((len(tick.has_started), *s), dtype)) for x in parts])
        for name, (s, dtype) in layout.items()
    }
    return arrays, jnp.stack([tick.has_started, tick.has_stepped])


def _loop(count: Array | int, body: PyTree, carry: PyTree) -> PyTree:
    if isinstance(count, int) and count == 1:
        return body(np.int32(0), carry)
    return jax.lax.fori_loop(0, count, body, carry)


def _zeros(like: PyTree, length: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), like)


def _put(trajectory: PyTree, index: Array, entry: PyTree) -> PyTree:
    put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
    return jax.tree.map(put, trajectory, entry)
