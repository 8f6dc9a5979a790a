"""Turns a signal, or a callback's answer, into a request that the loop meets when it can save."""

import signal
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

from jaxwm.errors import Interrupted

Callback = Callable[[dict[str, float]], object]
# Stands for a signal's number when a callback has asked to stop.
BY_CALLBACK = 0


def asks_to_stop(answer: Any) -> bool:
    """Whether a callback's answer is True, in Python's form or in that of an array library."""
    is_scalar = getattr(answer, "shape", None) in ((), (1,))
    return (answer.item() if is_scalar else answer) is True


class StopRequest:
    """Notes a signal. A second Ctrl-C stops at once, but not SIGTERM, which schedulers repeat."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.callback: Callback | None = None
        #: What the callback has raised. It waits until the run is saved.
        self.error: BaseException | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def show(self, row: Mapping[str, float]) -> None:
        """Gives the callback a row of metrics, unless the run is stopping already."""
        if not self.callback or self.signal is not None:
            return
        try:
            answer = self.callback(dict(row))
        except BaseException as error:
            self.error, answer = error, True
        if asks_to_stop(answer):
            self.signal = BY_CALLBACK

    def check(self) -> None:
        """Raises `Interrupted` if a signal has come."""
        if self.signal is not None:
            raise Interrupted(self.signal)

    def _receive(self, number: int, _: object) -> None:
        if self.signal == number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.signal = number
