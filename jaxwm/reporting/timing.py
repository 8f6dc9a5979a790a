"""Where a run's time goes: the account of wall time, and a JAX trace of a few seconds."""

import collections
import contextlib
import logging
import time
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxwm.reporting.console import optional

log = logging.getLogger(__name__)


class Stopwatch:
    """`with stopwatch("update"):` adds the block's seconds to that name, and marks a trace.

    A block inside another counts only under its own name.
    """

    def __init__(self) -> None:
        self._start = self._last_taken = time.monotonic()
        self._spent: dict[str, float] = collections.defaultdict(float)
        self._open: list[str] = []
        self.earlier_seconds = 0.0  # Those of the run's earlier processes.

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        self._open.append(name)
        with jax.profiler.TraceAnnotation(name):
            yield
        seconds = time.monotonic() - start
        self._spent[self._open.pop()] += seconds
        if self._open:
            self._spent[self._open[-1]] -= seconds

    @property
    def seconds(self) -> float:
        """Wall time, summed over restarts."""
        return self.earlier_seconds + time.monotonic() - self._start

    def take_metrics(self) -> dict[str, float]:
        """The seconds under each name since the last call, and their share of the wall time."""
        now = time.monotonic()
        row = {}
        for name, seconds in sorted(self._spent.items()):
            row[f"time/{name}"] = round(seconds, 4)
            row[f"time_share/{name}"] = round(seconds / (now - self._last_taken), 4)
        self._spent.clear()
        self._last_taken = now
        return row


# A trace grows by megabytes a second, and viewers cut off a long one.
_SECONDS = 3


class Profile:
    """One trace, which starts after the first round of updates, since that one compiles."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._start: float | None = None
        self._is_tracing = False

    def note_round(self) -> None:
        """Tells it that a round of updates has ended."""
        if self._start is None:
            self._start = time.monotonic()
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # It would slow the host several times over.
            with optional("The profile"):
                jax.profiler.start_trace(self._folder, profiler_options=options)
                self._is_tracing = True
        elif time.monotonic() - self._start > _SECONDS:
            self.close()

    def close(self) -> None:
        """Writes the trace, if one is under way."""
        if self._is_tracing:
            self._is_tracing = False
            with optional("The profile"):
                jax.profiler.stop_trace()
                log.info("Wrote a trace to %s.", self._folder)
