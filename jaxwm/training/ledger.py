"""Adds up the metrics and skips of updates on the devices, so that no update waits for a fetch."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.aliases import Json
from jaxwm.errors import RunError
from jaxwm.parallel.devices import Devices, Program
from jaxwm.training.updates import Outcomes

log = logging.getLogger(__name__)

_MAX_SKIPPED_IN_A_ROW = 20


@dataclasses.dataclass
class LearnerCounters:
    """What a checkpoint keeps of the learner, beside the agent's state."""

    done: dict[str, int] = dataclasses.field(default_factory=dict)  # By "<phase>/<job>".
    updates: int = 0
    # These are as of the last `Ledger.fetch`.
    skipped: int = 0
    skipped_in_a_row: dict[str, int] = dataclasses.field(default_factory=dict)
    # By job and metric, the three moments of `Totals` since the last logged row.
    job_moments: dict[str, dict[str, list[float]]] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_json(cls, content: Mapping[str, Json]) -> Self:
        """Reads saved counters. The first release's `moments` are counts, sums and squares."""
        counters = cls(**{key: value for key, value in content.items() if key != "moments"})
        for name, (count, total, squares) in content.get("moments", {}).items():
            spread = math.sqrt(max(squares - total**2 / count, 0))
            counters.job_moments.setdefault("", {})[name] = [count, total / count, spread]
        return counters


class Totals(NamedTuple):
    """What one job's updates add up to, for M metrics."""

    # [M, 3]: the count, the mean, and the root of the summed squared deviations from that mean.
    # Sums of squares would lose a small deviation, or overflow, in float32.
    moments: jax.Array
    skipped: jax.Array
    streak: jax.Array  # Updates skipped in a row, up to the newest.
    longest_streak: jax.Array
    was_non_finite: jax.Array  # [M] bool.

    @classmethod
    def starting_from(cls, moments: Sequence[Sequence[float]], streak: int) -> "Totals":
        """Totals on the host, with no skips of their own yet."""
        counts = [np.array(count, np.int32) for count in (0, streak, 0)]
        stacked = np.array(moments, np.float32).reshape(-1, 3)
        return cls._make([stacked, *counts, np.zeros(len(stacked), bool)])


def add_up(totals: Totals, outcomes: Outcomes) -> Totals:
    """Takes in one call's updates. Moments are merged as by Chan et al. 1979."""
    count, mean, spread = totals.moments.T
    added = outcomes.is_measured.sum(0)
    own_mean = jnp.where(outcomes.is_measured, outcomes.values / jnp.maximum(added, 1), 0).sum(0)
    deviations = jnp.where(outcomes.is_measured, outcomes.values - own_mean, 0)
    scale = jnp.maximum(jnp.abs(deviations).max(0), 1)
    own_spread = scale * jnp.linalg.norm(deviations / scale, axis=0)

    share = added / jnp.maximum(count + added, 1)
    shift = own_mean - mean
    spread = jnp.hypot(jnp.hypot(spread, own_spread), shift * jnp.sqrt(count * share))

    skips = totals.streak + jnp.cumsum(outcomes.is_skipped)
    streaks = skips - jax.lax.cummax(jnp.where(outcomes.is_applied, skips, 0))
    return Totals(
        moments=jnp.stack([count + added, mean + share * shift, spread], 1),
        skipped=totals.skipped + outcomes.is_skipped.sum(),
        streak=streaks[-1],
        longest_streak=jnp.maximum(totals.longest_streak, streaks.max()),
        was_non_finite=totals.was_non_finite | ~jnp.isfinite(outcomes.values).all(0),
    )


class Ledger:
    """Every job's totals. They reach the host unrounded, so it never matters when they do."""

    def __init__(self, devices: Devices) -> None:
        self.counters = LearnerCounters()
        self._devices = devices
        self._programs: dict[str, Program] = {}
        self._totals: dict[str, Totals] = {}  # By job, on the devices.
        self._names: dict[str, tuple[str, ...]] = {}

    def add(self, job: str, outcomes: Outcomes) -> None:
        """Takes in one call of a job, without waiting for it."""
        if job not in self._programs:
            self._names[job] = outcomes.names
            self._programs[job] = self._devices.compile_update(add_up, True, f"{job}/totals")
        if job not in self._totals:
            known = self.counters.job_moments.get(job, {})
            moments = [known.get(name, (0, 0, 0)) for name in self._names[job]]
            start = Totals.starting_from(moments, self.counters.skipped_in_a_row.get(job, 0))
            self._totals[job] = self._devices.replicate(start)
        self._totals[job] = self._programs[job](self._totals[job], outcomes)

    def fetch(self) -> None:
        """Brings `counters` up to date. Raises `RunError` if learning has diverged."""
        fetched = jax.device_get(self._totals)
        self._totals = {}
        for job, totals in fetched.items():
            moments = zip(self._names[job], totals.moments.tolist(), strict=True)
            self.counters.job_moments[job] = {name: x for name, x in moments if x[0]}
            self.counters.skipped_in_a_row[job] = int(totals.streak)
            self.counters.skipped += int(totals.skipped)
            if totals.skipped:
                self._report_skips(job, totals)

    def take_metrics(self) -> dict[str, float]:
        """Each metric's mean since the last call, and for losses the standard deviation too."""
        self.fetch()
        by_name: dict[str, list[list[float]]] = {}
        for _, metrics in sorted(self.counters.job_moments.items()):
            for name, moments in metrics.items():
                by_name.setdefault(name, []).append(moments)
        self.counters.job_moments = {}
        row = {}
        for name, of_jobs in by_name.items():
            counts, means, spreads = np.array(of_jobs, float).T
            row[name] = mean = float(np.average(means, weights=counts))
            if name.startswith("loss/"):
                squares = spreads**2 + counts * (means - mean) ** 2
                row[name.replace("/", "_std/", 1)] = math.sqrt(squares.sum() / counts.sum())
        return row

    def _report_skips(self, job: str, totals: Totals) -> None:
        names = np.array(self._names[job])[totals.was_non_finite]
        culprits = ", ".join(names) or "parameters"
        done = self.counters.done[job]
        if totals.longest_streak >= _MAX_SKIPPED_IN_A_ROW:
            raise RunError(
                f"{_MAX_SKIPPED_IN_A_ROW} updates in a row, among the first {done} of {job}, gave "
                f"non-finite {culprits}; the last checkpoint is intact. Check the scale of rewards "
                "and observations, or the learning rate"
            )
        message = "Skipped %d of the updates up to number %d of %s, for non-finite %s."
        log.warning(message, totals.skipped, done, job, culprits)
