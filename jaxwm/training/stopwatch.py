"""Accounts for wall time."""

import collections
import contextlib
import time
from collections.abc import Iterator


class Stopwatch:
    """`with stopwatch("update"):` adds the block's seconds to that name."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._spent: dict[str, float] = collections.defaultdict(float)
        self.earlier_seconds = 0.0  # Those of the run's earlier processes.

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._spent[name] += time.monotonic() - start

    @property
    def seconds(self) -> float:
        """Wall time, summed over restarts."""
        return self.earlier_seconds + time.monotonic() - self._start

    def take_metrics(self) -> dict[str, float]:
        """The seconds under each name since the last call."""
        row = {f"time/{name}": round(seconds, 4) for name, seconds in sorted(self._spent.items())}
        self._spent.clear()
        return row
