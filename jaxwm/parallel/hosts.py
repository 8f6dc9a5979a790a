"""Keeps the processes of one run in step: what they tell each other, and how they fail together.

All hosts must make the same exchanges and compiled calls in the same order. So a signal does not
stop its own host at once: it travels with the next exchange, and then all stop at the same place.
"""

import atexit
import collections
import contextlib
import functools
import itertools
import json
import logging
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import jax
from jax._src import distributed

from jaxwm import machine
from jaxwm.errors import Interrupted, LostHostError, RunError, UserError, summarise
from jaxwm.integers import ceil_div

log = logging.getLogger(__name__)

# Carries messages between hosts through the key-value store of JAX's coordinator.
#
# Unlike a collective, that needs no device, so it never queues behind updates, and it can time out.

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


def open_channel(name: str) -> Channel:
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

    publish(0)  # Otherwise a host that dies at once would have no pulse to miss.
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


T = TypeVar("T")

# Where there is nothing else to exchange, as between updates, hosts meet after this many checks.
_CHECKS_APART = 16
# How long a host that has failed waits for others that may only be busy, as with compiling.
_FAILURE_SECONDS = 300


def join(
    coordinator: str | None = None, count: int | None = None, index: int | None = None
) -> None:
    """Starts JAX's distributed runtime. Without arguments, JAX detects the cluster."""
    # That service would take over SIGTERM, which the loop answers itself.
    jax.config.update("jax_enable_preemption_service", False)
    options: dict[str, Any] = {}
    if coordinator:
        options["cluster_detection_method"] = "deactivate"
        if coordinator.startswith(("127.", "localhost:")):
            options["coordinator_bind_address"] = coordinator
    else:
        # JAX would take the one GPU whose number is the task's, whatever the task was given.
        options["local_device_ids"] = machine.own_gpus()
    try:
        jax.distributed.initialize(coordinator, count, index, **options)
    except ValueError as error:
        raise UserError(
            f"JAX found no Cloud TPU, Slurm or Open MPI cluster ({error}); name the hosts with "
            "--coordinator, --hosts and --host-index"
        ) from error


def equal_shares(devices: Sequence[jax.Device]) -> list[jax.Device]:
    """The devices in order of process, and as many from each, since hosts split a batch evenly."""
    by_process = collections.defaultdict(list)
    for device in devices:
        by_process[device.process_index].append(device)
    share = min(map(len, by_process.values()))
    if idle := len(devices) - share * len(by_process):
        log.warning("One host has only %d of the devices, so %d others stay idle.", share, idle)
    return [device for process in sorted(by_process) for device in by_process[process][:share]]


def _gravest(values: Sequence[object]) -> Exception | None:
    """The worst error among the hosts' values. All must agree on it: it decides if they save."""
    kinds = RunError, UserError, Interrupted
    return next((value for kind in kinds for value in values if isinstance(value, kind)), None)


class Hosts:
    """The processes that own `devices`, which are ordered by process. The first one leads."""

    def __init__(self, devices: Sequence[jax.Device], channel: str = "loop") -> None:
        processes = sorted({device.process_index for device in devices})
        self.count = len(processes)
        self.index = processes.index(jax.process_index())
        #: Whether this host evaluates, reports and writes the weights.
        self.is_leader = self.index == 0
        self._devices = devices
        self._channel = open_channel(channel) if self.count > 1 else None
        self._known_to_all: Exception | None = None
        self._own_stop: Interrupted | None = None
        self._agreed_stop: Interrupted | None = None
        self._checks = 0  # Since the last exchange.

    def on_channel(self, name: str) -> "Hosts":
        """The same hosts, for a thread whose exchanges must not mix with these."""
        return Hosts(self._devices, name)

    def own(self, envs: int) -> range:
        """The environments that this host steps and saves. The leader always has some."""
        first = ceil_div(envs * self.index, self.count)
        return range(first, ceil_div(envs * (self.index + 1), self.count))

    def held(self, envs: int) -> range:
        """The environments whose rows this host keeps: all, if hosts cannot have equal shards."""
        return range(envs) if envs % self.count else self.own(envs)

    def gather(self, value: T) -> list[T]:
        """Every host's value. If one of them has failed instead, its error is raised."""
        if self.count == 1:
            return [value]
        values = self._exchange(value)
        if failure := _gravest(values):
            self._known_to_all = failure
            raise failure
        return values

    def require_same(self, value: object, what: str) -> None:
        """Refuses what would make the hosts' copies of the state differ."""
        if any(other != value for other in self.gather(value)):
            raise UserError(f"the hosts disagree on {what}")

    def meet(self) -> None:
        """Waits for every host, and learns of any that has failed."""
        self.gather(None)

    def check_in(self, check: Callable[[], None]) -> None:
        """Raises `Interrupted` on all hosts at once, soon after `check` has raised it on any."""
        if self.count == 1:
            check()
            return
        try:
            check()
        except Interrupted as stop:
            self._own_stop = stop
        self._checks += 1
        if self._checks >= _CHECKS_APART:
            self.meet()
        if self._agreed_stop:
            raise self._agreed_stop

    def calling(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds a compiled call that cannot end unless every host makes it."""
        return self._channel.calling() if self._channel else contextlib.nullcontext()

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error in the block, on any host, is raised on all of them.

        If it leaves another host waiting in a compiled call, it ends every process instead.
        """
        try:
            yield
            self.meet()
        except Exception as error:
            is_news = error is not self._known_to_all and not isinstance(error, LostHostError)
            if self.count > 1 and is_news:
                self._known_to_all = error
                told = self._for_others(error)
                gravest = _gravest(self._exchange(told))
                if gravest and type(gravest) is not type(told):
                    self._known_to_all = gravest
                    raise gravest from error
            raise

    def _for_others(self, error: Exception) -> Exception:
        if isinstance(error, Interrupted):
            return error
        if isinstance(error, UserError | RunError):
            return type(error)(f"host {self.index}: {error}")
        return RunError(f"host {self.index} failed with {summarise(error)}")

    def _exchange(self, value: T) -> list[T]:
        """Every host's value. A host that has failed sends its error instead."""
        assert self._channel
        has_failed = isinstance(value, Exception)
        message = value, self._own_stop, self._channel.calls
        try:
            received = self._channel.exchange(message, _FAILURE_SECONDS if has_failed else None)
        except TimeoutError:
            self._channel.end_all(str(value))
        except LostHostError:
            if has_failed:
                log.warning("This host had failed: %s", value)
            raise
        values, stops, calls = zip(*received, strict=True)
        if (failure := _gravest(values)) and len(set(calls)) > 1:
            # A queued call will never end, and a save would wait for it.
            self._channel.end_all(str(failure))
        self._checks = 0
        self._agreed_stop = next(filter(None, stops), None)
        return list(values)
