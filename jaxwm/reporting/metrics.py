"""`metrics.jsonl`: one JSON object a line."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxwm.errors import UserError

FILE_NAME = "metrics.jsonl"
# Follows the phase's name in the metrics of one that comes before the budget is spent.
PHASE_MARK = "_phase/"

Row = Mapping[str, float]


class MetricsFile:
    """Appends rows. A checkpoint records the size, and a resumed run cuts back to it."""

    def __init__(self, folder: Path, size: int) -> None:
        self._path = folder / FILE_NAME
        with self._path.open("ab") as file:
            file.truncate(min(size, file.tell()))

    def write(self, row: Row) -> None:
        """Adds one row."""
        with self._path.open("ab") as file:
            file.write(json.dumps(row).encode() + b"\n")

    def sync(self) -> int:
        """Makes sure that every row is on disk, and returns the size in bytes."""
        with self._path.open("ab") as file:
            os.fsync(file.fileno())
            return file.tell()


def read_metrics(folder: Path) -> list[Row]:
    """Every row. A last line that is still being written is left out."""
    path, rows = folder / FILE_NAME, list[Row]()
    if not path.is_file():
        raise UserError(f"{folder} is not a run folder: it has no {FILE_NAME}")
    lines = path.read_bytes().split(b"\n")
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
            if not isinstance(row, dict) or not {"env_steps", "updates", "seconds"} <= row.keys():
                raise ValueError("expected an object with env_steps, updates and seconds")
            rows.append(row)
        except ValueError as error:
            if line.strip() and number < len(lines):
                raise UserError(f"{path}, line {number}: {error}") from error
    return rows


def axis_of(rows: Sequence[Row]) -> tuple[str, str]:
    """The column that a run's curves are drawn against, and its label."""
    collects = any(row["env_steps"] for row in rows)
    return ("env_steps", "simulator steps") if collects else ("updates", "updates")


def series(rows: Sequence[Row], name: str, x: str = "env_steps") -> tuple[np.ndarray, np.ndarray]:
    """The x and the value of each row that has the metric."""
    points = np.array([(row[x], row[name]) for row in rows if name in row]).reshape(-1, 2)
    return points[:, 0], points[:, 1]
