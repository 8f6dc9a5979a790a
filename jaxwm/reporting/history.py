"""A run's curves in bounded memory, so that a report costs the same however long the run is."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxwm.reporting.metrics import PHASE_MARK, Row, axis_of

# A panel is fewer pixels wide than half of this.
MAX_POINTS = 1000


class Curve(NamedTuple):
    """One metric's points, each [P]. A point stands for consecutive rows."""

    x: np.ndarray  # Of the last of them.
    mean: np.ndarray
    total: np.ndarray


class _Points:
    """One metric's points. When full, neighbours merge, and later ones take twice as many rows."""

    def __init__(self) -> None:
        self._rows_per_point = 1
        # The last row's simulator steps and updates, the sum of the values, and their count.
        self.points: list[list[float]] = []

    def add(self, steps: float, updates: float, value: float) -> None:
        if self.points and (last := self.points[-1])[3] < self._rows_per_point:
            last[:] = steps, updates, last[2] + value, last[3] + 1
        elif len(self.points) < MAX_POINTS:
            self.points.append([steps, updates, value, 1])
        else:
            pairs = zip(self.points[::2], self.points[1::2], strict=True)
            self.points = [[*b[:2], a[2] + b[2], a[3] + b[3]] for a, b in pairs]
            self._rows_per_point *= 2
            self.add(steps, updates, value)


class History:
    """The curve and the newest value of every metric, from rows that are each added once."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        #: The newest value of every name.
        self.latest: dict[str, float] = {}
        self._metrics: dict[str, _Points] = collections.defaultdict(_Points)
        for row in rows:
            self.add(row)

    def add(self, row: Row) -> None:
        """Takes in the next row."""
        self.latest.update(row)
        counters = row["env_steps"], row["updates"]
        in_phase = (row.get("phase_step", 0),) * 2
        for name, value in row.items():
            if "/" in name:
                self._metrics[name].add(*(in_phase if PHASE_MARK in name else counters), value)

    @property
    def x_label(self) -> str:
        """What the curves are drawn against, but for those of an earlier phase."""
        return axis_of([self.latest])[1]

    def curve(self, name: str) -> Curve:
        """The points of a metric that is in `latest`."""
        steps, updates, total, count = np.array(self._metrics[name].points, float).T
        return Curve(steps if self.latest["env_steps"] else updates, total / count, total)
