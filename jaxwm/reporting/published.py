"""Reads other people's learning curves from a CSV file, to draw beside one's own runs."""

import collections
import csv
import io
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxwm.errors import UserError
from jaxwm.reporting.grouping import Curve, Groups

# The names under which each column is found, in any case.
_COLUMNS = {
    "step": ("step", "steps", "env_steps", "frame", "frames"),
    "seed": ("seed",),
    "task": ("task", "env"),
    "label": ("label", "method", "config", "agent"),
}
# The names of a metric's column, beside its own and "value".
_OTHER_NAMES = {
    "return": ("reward", "score", "episode_reward", "episode_return"),
    "success": ("success_rate", "episode_success"),
}
# Spreadsheets in many countries write 25,000 so.
_GROUPED_DIGITS = re.compile(r"[1-9][0-9]{0,2}(\.[0-9]{3})+")
_MAX_BYTES = 100 * 2**20


def add(groups: Groups, path: Path, metric: str) -> None:
    """Adds the file's curves of the tasks in `groups`, as far as the longest run of each goes."""
    ends: dict[str, float] = collections.defaultdict(float)
    for tasks in groups.values():
        for task, seeds in tasks.items():
            ends[task] = max(ends[task], *(curve.x.max() for curve in seeds))
    by_words = collections.defaultdict(list)
    for task in ends:
        by_words[_words(task)].append(task)

    # A file without tasks is of the task that it is named after, or else of the only one.
    is_named_for_task = _words(path.stem) in by_words
    usual_label = path.resolve().parent.name if is_named_for_task else path.stem
    points = collections.defaultdict(list)
    for row, step, value in _rows(path, metric):
        if "task" in row or is_named_for_task:
            tasks_meant = by_words.get(_words(row.get("task", path.stem)), [])
        elif len(tasks_meant := list(ends)) > 1:
            raise UserError(f"the figure has several tasks, so {path} needs a task column")
        for task in tasks_meant:
            if step <= ends[task]:
                points[row.get("label") or usual_label, task, row.get("seed")].append((step, value))
    if not points:
        raise UserError(f"{path} has no point of {' or '.join(ends)} within the steps of the runs")

    for label, task in {key[:2] for key in points}:
        if task in groups.get(label, ()):
            raise UserError(f"{path} would add a second line {label!r} to {task}; rename it")
    for (label, task, _), pairs in points.items():
        x, y = np.array(sorted(pairs)).T
        if len(np.unique(x)) < len(x):
            raise UserError(f"{path} repeats a step of {task}; tell its seeds apart in a column")
        curve = Curve(path, None, (), {}, {}, {}, y, True, x, is_published=True)
        groups.setdefault(label, {}).setdefault(task, []).append(curve)


def _words(task: str) -> str:
    """A task's name without its family or punctuation, as others may spell it."""
    plain = re.sub(r"[\W_]", "", re.sub(r"^(dmc|gym|atari)[/_]", "", task.strip().lower()))
    return plain.removeprefix("ballin")


def _rows(path: Path, metric: str) -> Iterator[tuple[dict[str, str], float, float]]:
    """Each row's known columns, its step and its value."""
    if not path.is_file():
        raise UserError(f"{path} is not a file")
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} is larger than the limit of {_MAX_BYTES // 2**20} MiB")
    try:
        text = path.read_bytes().decode("utf-8-sig")
        delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
        source = io.StringIO(text, newline="")
        lines = list(csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True))
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f"{path} is not a CSV file in UTF-8: {error}") from error
    filled = [
        (n, [x.strip() for x in cells])
        for n, cells in enumerate(lines, 1)
        if "".join(cells).strip()
    ]
    header = [name.lower() for name in filled[0][1]] if filled else []
    places = _places(path, header, metric)
    row: dict[str, str] = {}
    for number, cells in filled[1:]:
        if len(cells) != len(header):
            raise UserError(f"{path}, row {number}: expected {len(header)} cells, got {len(cells)}")
        above, row = row, {column: cells[place] for column, place in places.items()}
        for column in row.keys() & {"task", "seed", "label"}:
            # Merged cells are saved with their text in the first row alone.
            row[column] = row[column] or above.get(column, "")
            if above and row[column] and not above[column]:
                raise UserError(f"{path}, row {number}: the rows above it have no {column}")
        if _GROUPED_DIGITS.fullmatch(row["step"]):
            raise UserError(
                f"{path}, row {number}: the step {row['step']} is ambiguous; write it with no dot"
            )
        try:
            step, value = float(row["step"]), float(row["value"])
        except ValueError as error:
            raise UserError(f"{path}, row {number}: {error}") from error
        if not (0 <= step < math.inf and math.isfinite(value)):
            raise UserError(f"{path}, row {number}: {step} and {value} are no step and value")
        yield row, step, value


def _places(path: Path, header: list[str], metric: str) -> dict[str, int]:
    places = {}
    name = metric.rpartition("/")[2].lower()
    columns = _COLUMNS | {"value": (name, *_OTHER_NAMES.get(name, ()), metric.lower(), "value")}
    if "frame" in header:  # DrQ-v2's `step` counts decisions.
        columns["step"] = ("frame",)
    for column, names in columns.items():
        found = [place for place, name in enumerate(header) if name in names]
        if len(found) > 1 or (not found and column in ("step", "value")):
            raise UserError(
                f"{path} needs one column named {' or '.join(names)} in its first row; "
                f"that has {header[:10]}"
            )
        if found:
            places[column] = found[0]
    return places
