"""Text for people: messages, numbers, the progress bar, and tables of results."""

import collections
import contextlib
import contextvars
import csv
import io
import logging
import math
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from jaxwm import files

log = logging.getLogger(__name__)

# Without a terminal, the bar becomes a line in the log this often.
_SECONDS_PER_LINE = 30.0
_SECONDS_PER_FRAME = 0.05
_SECONDS_PER_MARK = 0.5
_BAR_WIDTH = 6
# Further runs of one process print lines.
_MAX_ROWS = 16

# What messages start with, and the lowest level that is printed.
_speaker = contextvars.ContextVar("speaker", default=("", logging.NOTSET))


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A closed pipe or a full log disk must not stop a run from saving.
        prefix, level = _speaker.get()
        with contextlib.suppress(OSError):
            if record.levelno >= logging.WARNING:
                print(f"warning: {prefix}{record.getMessage()}", file=sys.stderr, flush=True)
            elif record.levelno >= level:
                print(f"{prefix}{record.getMessage()}", flush=True)


def show_messages() -> None:
    """Prints the `jaxwm` logger's messages, unless the user has given it a handler."""
    logger = logging.getLogger("jaxwm")
    if not logger.handlers:
        logger.addHandler(_Printer())
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False


@contextlib.contextmanager
def speaking_as(name: str, level: int = logging.NOTSET) -> Iterator[None]:
    """Puts a name before the block's messages, and hides those below `level`."""
    token = _speaker.set((f"{name}: ", level))
    try:
        yield
    finally:
        _speaker.reset(token)


@contextlib.contextmanager
def optional(what: str) -> Iterator[None]:
    """Turns a failure into a warning: a picture or a dashboard is not worth a run."""
    try:
        yield
    except Exception as error:
        log.warning("%s failed: %s: %s", what, type(error).__name__, str(error).partition("\n")[0])


def spelt(value: float) -> str:
    """A return for people to read, in any units: 846.2, 4.42 or 0.000442."""
    return f"{value:.1f}" if 10 <= abs(value) < 1e9 else f"{value:.3g}"


def spelt_alike(*values: float) -> list[str]:
    """Numbers with the same decimals, which give the largest of them three digits or more."""
    largest = max((abs(x) for x in values if math.isfinite(x)), default=0)
    decimals = max(2 - math.floor(math.log10(largest)), 0) if largest else 0
    return [f"{value:.{decimals}f}" for value in values]


def goal_summary(row: Mapping[str, float], emphasis: str = "{}") -> str:
    """The end of a sentence on an evaluation's goals."""
    success = emphasis.format(f"{row.get('eval/success', 0):.0%}")
    return (
        f"reaches {success} of the goals, and random actions {row['eval/random_success']:.0%}. A "
        f"goal is {row['eval/goal_offset']:.0f} decisions on, at a mean distance of "
        f"{row['eval/goal_distance']:.3g}, and counts within {row['eval/goal_tolerance']:.3g}."
    )


def error_table(by_column: Mapping[str, Mapping[str, float]]) -> list[list[str]]:
    """A header, and a row for each predicted column, from each figure's values by column."""
    titles = {
        "rmse": "RMSE",
        "linear_rmse": "linear model",
        "unchanged_rmse": "nothing changes",
        "coverage": "within the 90% interval",
    }
    shown = [name for name in titles if by_column.get(name)]
    table = [["column", *(titles[name] for name in shown)]]
    for column in by_column["rmse"]:
        values = ((name, by_column[name].get(column)) for name in shown)
        texts = (
            "" if x is None else f"{x:.0%}" if k == "coverage" else f"{x:.3g}" for k, x in values
        )
        table.append([column if column.isprintable() else ascii(column), *texts])
    return table


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Rows of cells as lines of text."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def duration(seconds: float) -> str:
    """A length of time in words, such as "40 s", "12 min", "3.5 h" or "9.1 days"."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 48 * 3600 else f"{seconds / 86400:.1f} days"


class ProgressBar:
    """A phase's progress, the latest return, throughput and the time left."""

    # The runs of a process share one display, in which each has a row.
    _display: ClassVar[Progress | None] = None

    def __init__(self) -> None:
        self._row: TaskID | None = None  # Without one, it prints lines.
        self._last_shown = time.monotonic()
        self._marks: collections.deque[tuple[float, int]] = collections.deque(maxlen=20)
        self.start("", 0, "")
        self.latest_return: float | None = None

    def __enter__(self) -> Self:
        if not ProgressBar._display and (console := Console()).is_terminal:
            text = TextColumn("{task.description}", markup=False)
            ProgressBar._display = Progress(BarColumn(_BAR_WIDTH), text, console=console)
            ProgressBar._display.start()
        if self._display and len(self._display.tasks) < _MAX_ROWS:
            self._row = self._display.add_task(_speaker.get()[0])
        return self

    def __exit__(self, *_: object) -> None:
        if self._display and self._row is not None:
            self._display.stop_task(self._row)
            if all(task.stop_time is not None for task in self._display.tasks):
                self._display.stop()
                ProgressBar._display = None
        self._row = None

    def start(self, phase: str, total: int, unit: str) -> None:
        """Begins the bar anew."""
        self._phase = phase
        self._total = total
        self._unit = unit
        self._marks.clear()

    def mark_round(self, position: int) -> None:
        """Notes a round's end. Throughput spans whole rounds, as steps stand still in updates."""
        now = time.monotonic()
        if not self._marks or now - self._marks[-1][0] > _SECONDS_PER_MARK:
            self._marks.append((now, position))

    def show(self, activity: str, position: int, updates: int) -> None:
        """Redraws the bar, unless it has just been drawn."""
        period = _SECONDS_PER_LINE if self._row is None else _SECONDS_PER_FRAME
        if time.monotonic() - self._last_shown < period:
            return
        self._last_shown = time.monotonic()
        parts = {"position": f"{self._phase}: {position:,}/{self._total:,} {self._unit}"}
        if self._unit == "steps":
            parts["updates"] = f"{updates:,} updates"
        if self.latest_return is not None:
            parts["return"] = f"return {spelt(self.latest_return)}"
        if self._marks and self._marks[-1][1] > self._marks[0][1]:
            start, first = self._marks[0]
            end, last = self._marks[-1]
            rate = (last - first) / (end - start)
            parts["rate"] = f"{rate:,.{0 if rate >= 10 else 2}f} {self._unit}/s"
            parts["left"] = f"{duration(max(self._total - position, 0) / rate)} left"
        parts["activity"] = activity
        if not self._display or self._row is None:
            log.info("%s", ", ".join(parts.values()))
            return
        text = _fitted(_speaker.get()[0], parts, self._display.console.width - _BAR_WIDTH - 1)
        self._display.update(self._row, total=self._total, completed=position, description=text)


def _fitted(name: str, parts: dict[str, str], width: int) -> str:
    """The parts after `name`, without the least useful ones where they would not fit."""
    for spare in ("updates", "activity", "rate", "return"):
        if len(name + ", ".join(parts.values())) > width:
            parts.pop(spare, None)
    return name + ", ".join(parts.values())


# Tables: one to analyse, and one to paste into a paper.

_LATEX_WORDS = {
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
}


def write_results(
    folder: Path, seeds: Sequence[int], columns: Mapping[str, Sequence[float | None]]
) -> None:
    """Writes `episodes.csv`, a row per episode, and `summary.tsv`, a row per metric."""
    episodes = zip(range(len(seeds)), seeds, *columns.values(), strict=True)
    write_table(folder / "episodes.csv", [("episode", "seed", *map(as_text, columns)), *episodes])
    known = {name: [x for x in values if x is not None] for name, values in columns.items()}
    summary = [
        (as_latex(name), r" $\pm$ ".join(spelt_alike(float(np.mean(x)), float(np.std(x)))))
        for name, x in known.items()
    ]
    write_table(folder / "summary.tsv", summary, "\t")


def write_table(path: Path, rows: Iterable[Iterable[object]], delimiter: str = ",") -> None:
    """Writes a whole CSV file."""
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    files.write_bytes(path, text.getvalue().encode())


def as_latex(name: str) -> str:
    """Keeps LaTeX from reading any part of a name as a command."""

    def escaped(match: re.Match) -> str:
        return rf"\{_LATEX_WORDS[match[0]]}{{}}" if match[0] in _LATEX_WORDS else rf"\{match[0]}"

    text = re.sub(r"[\\~^<>|&%$#_{}]", escaped, " ".join(name.split()))
    # Without braces, a leading bracket or star would be an option of the line break before it.
    return text if text[:1].isalnum() else f"{{{text}}}"


def as_text(name: str) -> str:
    """Keeps a spreadsheet from reading a name as a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
