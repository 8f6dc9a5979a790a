"""Keeps the processes of one run in step: what they tell each other, and how they fail together.

All hosts must make the same exchanges and compiled calls in the same order. So a signal does not
stop its own host at once: it travels with the next exchange, and then all stop at the same place.
"""

import collections
import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax

from jaxwm import machine
from jaxwm.errors import Interrupted, LostHostError, RunError, UserError, summarise
from jaxwm.integers import ceil_div
from jaxwm.parallel import messages

log = logging.getLogger(__name__)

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
        self._channel = messages.channel(channel) if self.count > 1 else None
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
