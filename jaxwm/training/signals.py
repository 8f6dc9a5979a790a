"""Turns SIGINT and SIGTERM into a request that the loop answers when it can save."""

import signal
import threading
from typing import Any, Self

from jaxwm.errors import Interrupted


class StopRequest:
    """Notes a signal. A second Ctrl-C stops at once, but not SIGTERM, which schedulers repeat."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def check(self) -> None:
        """Raises `Interrupted` if a signal has come."""
        if self.signal is not None:
            raise Interrupted(self.signal)

    def _receive(self, number: int, _: object) -> None:
        if self.signal == number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.signal = number
