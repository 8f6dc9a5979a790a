"""A run's metrics: `metrics.jsonl`, in which only whole rows count, and their curves in memory."""

import collections
import io
import json
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

import numpy as np

from jaxwm import files
from jaxwm.errors import UserError

log = logging.getLogger(__name__)

FILE_NAME = "metrics.jsonl"
# Follows the phase's name in the metrics of one that comes before the budget is spent.
PHASE_MARK = "_phase/"
COUNTERS = ("env_steps", "updates", "seconds")

Row = Mapping[str, float]


class MetricsFile:
    """Appends rows. A checkpoint records the size, and a resumed run cuts back to it."""

    def __init__(self, folder: Path, size: int) -> None:
        self._path = folder / FILE_NAME
        self._path.touch()
        if not self._is_as_written(size):
            self._mend(size)
        elif self._path.stat().st_size > size:
            os.truncate(self._path, size)

    def write(self, row: Row) -> None:
        """Adds one row."""
        with self._path.open("ab") as file:
            file.write(_line(row))

    def sync(self) -> int:
        """Makes sure that every row is on disk, and returns the size in bytes."""
        with self._path.open("ab") as file:
            os.fsync(file.fileno())
            return file.tell()

    def _is_as_written(self, size: int) -> bool:
        """Whether the first `size` bytes are whole rows, which no other program has touched."""
        with self._path.open("rb") as file:
            while file.tell() < size:
                line = file.readline()
                if not (line.startswith(b"{") and line.endswith(b"}\n") and _parse(line)):
                    return False
            return file.tell() == size

    def _mend(self, size: int) -> None:
        original = files.unused_name(self._path.with_name(f"damaged-{FILE_NAME}"))
        files.write_bytes(original, self._path.read_bytes())
        with files.replacing(self._path) as mended, original.open("rb") as file:
            for line in map(_line, filter(None, map(_parse, file))):
                if mended.tell() + len(line) > size:
                    break
                mended.write(line)
        cause = f"{FILE_NAME} has been cut or rewritten, so the run goes on from its whole rows"
        log.warning("%s. What it held is in %s.", cause, original.name)


def each_row(folder: Path, size: float = math.inf) -> Iterator[Row]:
    """Every whole row in the first `size` bytes. A last line may still be being written."""
    path = folder / FILE_NAME
    damaged = []
    if not path.is_file():
        raise UserError(f"{folder} is not a run folder: it has no {FILE_NAME}")
    opened = path.open("rb") if files.is_local(path) else io.BytesIO(path.read_bytes())
    with cast(BinaryIO, opened) as file:
        for number, line in enumerate(file, 1):
            if (size := size - len(line)) < 0:
                break
            if row := _parse(line):
                yield row
            elif line.strip() and line.endswith(b"\n"):
                damaged.append(number)
    if damaged:
        message = "%s: left out %d lines that are no whole rows, from line %d on."
        log.warning(message, path, len(damaged), damaged[0])


def read_metrics(run: str | os.PathLike[str]) -> list[Row]:
    """The rows that a run has logged, each a dict of metrics, as `pandas.DataFrame` takes."""
    return list(each_row(files.as_path(run)))


def axis_of(rows: Sequence[Row]) -> tuple[str, str]:
    """The column that a run's curves are drawn against, and its label."""
    collects = any(row["env_steps"] for row in rows)
    return ("env_steps", "simulator steps") if collects else ("updates", "updates")


def series(rows: Sequence[Row], name: str, x: str = "env_steps") -> tuple[np.ndarray, np.ndarray]:
    """The x and the value of each row that has the metric."""
    points = np.array([(row[x], row[name]) for row in rows if name in row]).reshape(-1, 2)
    return points[:, 0], points[:, 1]


def _line(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    has_counters = isinstance(row, dict) and all(name in row for name in COUNTERS)
    return row if has_counters and all(isinstance(x, int | float) for x in row.values()) else None


# A run's curves in bounded memory, so that a report costs the same however long the run is.

# A panel is fewer pixels wide than half of this.
MAX_POINTS = 1000


class LiveCurve(NamedTuple):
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

    def curve(self, name: str) -> LiveCurve:
        """The points of a metric that is in `latest`."""
        steps, updates, total, count = np.array(self._metrics[name].points, float).T
        return LiveCurve(steps if self.latest["env_steps"] else updates, total / count, total)
