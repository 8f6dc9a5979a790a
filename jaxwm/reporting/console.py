"""Messages and the progress bar."""

import collections
import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

log = logging.getLogger(__name__)

# Without a terminal, the bar becomes a line in the log this often.
_SECONDS_PER_LINE = 30.0


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A closed pipe or a full log disk must not stop a run from saving.
        with contextlib.suppress(OSError):
            if record.levelno >= logging.WARNING:
                print(f"warning: {record.getMessage()}", file=sys.stderr, flush=True)
            else:
                print(record.getMessage(), flush=True)


def show_messages() -> None:
    """Prints the `jaxwm` logger's messages, unless the user has given it a handler."""
    logger = logging.getLogger("jaxwm")
    if not logger.handlers:
        logger.addHandler(_Printer())
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False


@contextlib.contextmanager
def optional(what: str) -> Iterator[None]:
    """Turns a failure into a warning: a picture or a dashboard is not worth a run."""
    try:
        yield
    except Exception as error:
        log.warning("%s failed: %s: %s", what, type(error).__name__, str(error).partition("\n")[0])


def duration(seconds: float) -> str:
    """For example "40 s", "12 min", "3.5 h" or "9.1 days"."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 48 * 3600 else f"{seconds / 86400:.1f} days"


class ProgressBar:
    """Steps, updates, the latest return, throughput and the time left."""

    def __init__(self, total: int) -> None:
        self._total, self._console = total, Console()
        text = TextColumn("{task.description}", markup=False)
        self._bar = Progress(
            BarColumn(12), text, console=self._console, disable=not self._console.is_terminal
        )
        self._task = self._bar.add_task("", total=total)
        self._last_line = time.monotonic()
        self._marks: collections.deque[tuple[float, int]] = collections.deque(maxlen=20)
        self.latest_return: float | None = None

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def mark_round(self, steps: int) -> None:
        """Throughput is measured over whole rounds, since steps stand still during updates."""
        self._marks.append((time.monotonic(), steps))

    def show(self, activity: str, steps: int, updates: int) -> None:
        """Redraws the bar."""
        parts = [f"{steps:,}/{self._total:,} steps", f"{updates:,} updates"]
        if self.latest_return is not None:
            parts.append(f"return {self.latest_return:.1f}")
        if self._marks and self._marks[-1][1] > self._marks[0][1]:
            (start, first), (end, last) = self._marks[0], self._marks[-1]
            rate = (last - first) / (end - start)
            parts += [
                f"{rate:,.0f} steps/s",
                f"{duration(max(self._total - steps, 0) / rate)} left",
            ]
        text = ", ".join([*parts, activity])
        if self._console.is_terminal:
            self._bar.update(self._task, completed=steps, description=text)
        elif time.monotonic() - self._last_line > _SECONDS_PER_LINE:
            self._last_line = time.monotonic()
            log.info("%s", text)
