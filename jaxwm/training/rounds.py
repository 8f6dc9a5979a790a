"""How much each compiled call of a JAX environment does. It follows from the counters alone."""

import math
from typing import NamedTuple

from jaxwm.agents.schedule import Job, Phase
from jaxwm.integers import ceil_div
from jaxwm.parallel.ring import Ring
from jaxwm.runs.config import Config

# A signal is heeded only between two calls.
_MAX_TICKS = 256
_MAX_UPDATES = 128
_MAX_BYTES = 64 * 2**20
# Rarer jobs lose little by having calls of their own.
_MAX_FOLDED_PERIOD = 32


class Rounds(NamedTuple):
    """What one call does: `repeats` times, it plays `ticks` ticks and then makes `updates`."""

    repeats: int
    ticks: int
    updates: int = 0
    is_random: bool = False


class RoundPlanner:
    """Divides a collecting phase into calls, which end wherever the host has something to do."""

    def __init__(
        self, config: Config, phase: Phase, first_tick: int, may_fold: bool, row_bytes: int
    ) -> None:
        self._config = config
        self._phase = phase
        self._first_tick = first_tick
        self._stride = config.env.count * config.env.action_repeat
        self._periods = config.log_every, config.eval_every, config.checkpoint_every
        self.most_updates = config.schedule.updates_per_call or _MAX_UPDATES
        #: The job that is made inside the calls, if any.
        self.job = phase.jobs[0] if may_fold and self.is_foldable else None
        # Each tick may also have a row for a reset.
        most = min(max(_MAX_BYTES // (2 * config.env.count * row_bytes), 1), _MAX_TICKS)
        #: The usual call, which is also the longest.
        self.steady = self._steady(most)
        self.most_ticks = self.steady.repeats * self.steady.ticks

    def due(self, tick: int) -> int:
        """The calls of the folded job that should have been made by this tick of the phase."""
        assert self.job
        longest = max(draw.length for draw in self.job.listed_draws)
        has_rows = self._first_tick + tick >= max(longest - 1, 1)
        return self.job.due(tick * self._stride) if has_rows else 0

    def backlog(self, tick: int, done: int) -> Rounds | None:
        """A call of updates alone, if more fell due at once than a call makes."""
        behind = self.due(tick) - done
        return Rounds(1, 0, min(behind, self.most_updates)) if behind > 0 else None

    def next(self, tick: int, position: int, done: int) -> Rounds:
        """The call at this `tick` and `position` of the phase, after `done` of the folded job."""
        steps = tick * self._stride
        gaps = [self._phase.length - position, *(x - position % x for x in self._periods)]
        if not self.job:
            gaps += [_next_round(job, steps) - steps for job in self._phase.jobs]
        random_left = self._config.schedule.random_steps - self._first_tick * self._stride - steps
        if is_random := random_left > 0:
            gaps.append(random_left)
        limit = min(ceil_div(min(gaps), self._stride), self.most_ticks)
        rounds = self._folded(tick, done, limit) if self.job else Rounds(1, limit)
        return rounds._replace(is_random=is_random)

    def _folded(self, tick: int, done: int, limit: int) -> Rounds:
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
    def is_foldable(self) -> bool:
        """Whether the phase has one job, which could be made inside the calls."""
        if len(self._phase.jobs) != 1:
            return False
        (job,) = self._phase.jobs
        ticks, updates = self._round_of(job)
        is_frequent = ticks <= _MAX_FOLDED_PERIOD and updates <= self.most_updates
        return is_frequent and not job.stops_early and all(map(Ring.can_give, job.listed_draws))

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
