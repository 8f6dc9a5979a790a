"""Accounts for wall time."""

import collections
import contextlib
import time
from collections.abc import Iterator

import jax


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
