"""Carries messages between hosts through the key-value store of JAX's coordinator.

Unlike a collective, that needs no device, so it never queues behind updates, and it can time out.
"""

import atexit
import contextlib
import functools
import itertools
import json
import os
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
from jax._src import distributed

from jaxwm.errors import LostHostError

# A host may take any time to answer, as long as its pulse goes on. JAX aborts after 100 s without.
SILENT_SECONDS = 60.0
_PULSE_SECONDS = 1
# If no exchange has reported a silent host this much later, this one is stuck in a compiled call.
_STUCK_SECONDS = 20.0
# A host that is a call ahead may yet fail in that call too, and then answer.
_AHEAD_SECONDS = 10.0
_PULSES = "jaxwm/pulse"
_ENDINGS = "jaxwm/ending"
_HOW_TO_RESUME = "The last checkpoint is intact: start all hosts again with the same command."

_channels: dict[str, "Channel"] = {}
_ending = threading.Lock()


class Channel:
    """A series of exchanges, which every process must make in the same order."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._rounds = itertools.count()
        self._store: Any = distributed.global_state.client
        self._process = jax.process_index()
        #: The compiled calls across hosts that this channel's thread has made, or is making.
        self.calls = 0
        _start_pulse(self._store, self._process)

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Counts a call from its start, since it may never return. One that raises was not made."""
        self.calls += 1
        try:
            yield
        except Exception:
            self.calls -= 1
            raise

    def end_all(self, cause: str) -> NoReturn:
        """Ends every process with this message, even one that waits in a compiled call."""
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Then the others have gone.
            self._store.key_value_set(f"{_ENDINGS}/{self._process}", cause, allow_overwrite=True)
        _end(cause)

    def exchange(self, value: object, seconds: float | None = None) -> list[Any]:
        """Every process's value.

        Raises:
            LostHostError: if a process falls silent.
            TimeoutError: if `seconds` are given, after them. It comes sooner if a process has
                begun a compiled call that this one has not made.
        """
        number = next(self._rounds)
        message = pickle.dumps(value)
        deadline = None if seconds is None else time.monotonic() + seconds
        try:
            if self._process == 0:
                messages = self._collect(number, message, deadline)
            else:
                self._store.key_value_set_bytes(f"{self._folder(number)}/{self._process}", message)
                messages = pickle.loads(self._await(f"{self._folder(number)}/all", deadline))
        except jax.errors.JaxRuntimeError as error:
            raise _lost(str(error).partition("\n")[0][:200]) from error
        return [pickle.loads(message) for message in messages]

    def _collect(self, number: int, own: bytes, deadline: float | None) -> list[bytes]:
        """All messages, which the first process passes on so that requests grow as hosts do."""
        folder = self._folder(number)
        others = range(1, jax.process_count())
        messages = [own, *(self._await(f"{folder}/{other}", deadline) for other in others)]
        self._store.key_value_set_bytes(f"{folder}/all", pickle.dumps(messages))
        # All have come this far, and so have read the round before.
        self._store.key_value_delete(self._folder(number - 1))
        return messages

    def _await(self, key: str, deadline: float | None) -> bytes:
        first_seen: dict[tuple[str, str], float] = {}
        last_level = time.monotonic()  # When no process was ahead of this one.
        while True:
            try:
                return self._store.blocking_key_value_get_bytes(key, 1000 * _PULSE_SECONDS)
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
            now = time.monotonic()
            pulses = self._store.key_value_dir_get(_PULSES)
            calls = [json.loads(pulse)["calls"].get(self._name, 0) for _, pulse in pulses]
            if max(calls, default=0) <= self.calls:
                last_level = now
            if deadline is not None and now > min(deadline, last_level + _AHEAD_SECONDS):
                raise TimeoutError
            first_seen = {pulse: first_seen.get(pulse, now) for pulse in pulses}
            for (name, _), since in first_seen.items():
                if now - since > SILENT_SECONDS:
                    raise _lost(_silence(name))

    def _folder(self, number: int) -> str:
        return f"jaxwm/{self._name}/{number}"


def channel(name: str) -> Channel:
    """The process's one channel of this name. Each thread that exchanges needs its own."""
    if name not in _channels:
        _channels[name] = Channel(name)
    return _channels[name]


@functools.cache
def _start_pulse(store: Any, process: int) -> None:
    has_ended = threading.Event()

    def publish(count: int) -> None:
        calls = {name: each.calls for name, each in _channels.copy().items()}
        pulse = {"count": count, "calls": calls, "has_ended": has_ended.is_set()}
        store.key_value_set(f"{_PULSES}/{process}", json.dumps(pulse), allow_overwrite=True)

    def beat() -> None:
        first_seen: dict[tuple[str, str], int] = {}
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # An exchange will report it.
            for count in itertools.count():
                publish(count)
                for _, cause in store.key_value_dir_get(_ENDINGS):
                    _end(cause)
                pulses = store.key_value_dir_get(_PULSES)
                first_seen = {pulse: first_seen.get(pulse, count) for pulse in pulses}
                for (name, pulse), since in first_seen.items():
                    is_lost = (count - since) * _PULSE_SECONDS > SILENT_SECONDS + _STUCK_SECONDS
                    if is_lost and not json.loads(pulse)["has_ended"]:
                        _end(f"contact with another host is lost ({_silence(name)})")
                if has_ended.wait(_PULSE_SECONDS):
                    publish(count)
                    return

    thread = threading.Thread(target=beat, name="pulse", daemon=True)
    thread.start()
    # These run in reverse, and before JAX shuts its client down.
    atexit.register(thread.join, _PULSE_SECONDS)
    atexit.register(has_ended.set)


def _end(cause: str) -> NoReturn:
    """Exits the process, since no exception can reach a thread that waits for a device."""
    _ending.acquire()  # A second thread waits here, and the message appears once.
    print(f"error: {cause}\n{_HOW_TO_RESUME}", file=sys.stderr, flush=True)
    # All must read the cause before any leaves. Host 0 leaves last, or JAX would abort the others.
    pulses = 5 if distributed.global_state.process_id == 0 else 2
    time.sleep(pulses * _PULSE_SECONDS)
    os._exit(1)


def _silence(pulse_key: str) -> str:
    host = pulse_key.rpartition("/")[2]
    return f"host {host} has been silent for {SILENT_SECONDS:.0f} s"


def _lost(cause: str) -> LostHostError:
    return LostHostError(f"contact with another host is lost. {_HOW_TO_RESUME} ({cause})")
