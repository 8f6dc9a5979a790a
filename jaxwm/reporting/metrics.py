"""`metrics.jsonl`: one JSON object a line. Only whole rows count."""

import io
import json
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np

from jaxwm import files, folders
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
        original = folders.unused_name(self._path.with_name(f"damaged-{FILE_NAME}"))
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
