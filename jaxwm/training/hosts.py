"""Keeps the processes of one run in step: what they tell each other, and how they fail together.

All hosts must make the same exchanges and compiled calls in the same order. Every compiled call
that spans hosts follows an exchange, so a host that fails always finds the others at one.
"""

import contextlib
import dataclasses
import pickle
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxwm.errors import Interrupted, LostHostError, RunError, UserError, summarise

T = TypeVar("T")

# Most messages fit in this, and need one round. It starts with the message's length.
_FIRST_BYTES, _LENGTH = 4096, np.dtype(np.int64)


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
    try:
        jax.distributed.initialize(coordinator, count, index, **options)
    except ValueError as error:
        raise UserError(
            f"JAX found no Cloud TPU, Slurm or Open MPI cluster ({error}); name the hosts with "
            "--coordinator, --hosts and --host-index"
        ) from error


@dataclasses.dataclass(frozen=True)
class _Failure:
    error: Exception


def _gravest(values: Sequence[Any]) -> Exception | None:
    """Hosts that fail at once must agree on a kind of error, which decides whether they save."""
    errors = [value.error for value in values if isinstance(value, _Failure)]
    kinds = RunError, UserError, Interrupted
    return next((error for kind in kinds for error in errors if isinstance(error, kind)), None)


class Hosts:
    """The processes that own `devices`, which are ordered by process. The first one leads."""

    def __init__(self, devices: Sequence[Any]) -> None:
        processes = sorted({device.process_index for device in devices})
        self.count, self.index = len(processes), processes.index(jax.process_index())
        mesh, self._each = Mesh(devices, "device"), len(devices) // self.count
        self._by_device = NamedSharding(mesh, PartitionSpec("device"))
        self._to_all = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))
        self._known_to_all: Exception | None = None

    @property
    def is_leader(self) -> bool:
        """Whether this host evaluates, reports and writes the weights."""
        return self.index == 0

    def own(self, envs: int) -> range:
        """The environments that this host steps and saves. The leader always has some."""
        return range(*(-(-envs * host // self.count) for host in (self.index, self.index + 1)))

    def held(self, envs: int) -> range:
        """Those whose rows it keeps. If hosts cannot have equal shards, each keeps all."""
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

    def require_same(self, value: Any, what: str) -> None:
        """Refuses what would make the hosts' copies of the state differ."""
        if any(other != value for other in self.gather(value)):
            raise UserError(f"the hosts disagree on {what}")

    def meet(self) -> None:
        """Waits for every host, and learns of any that has failed."""
        self.gather(None)

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error in the block, on any host, is raised on all of them."""
        try:
            yield
            self.meet()
        except Exception as error:
            if self.count > 1 and error is not self._known_to_all:
                self._known_to_all = error
                told = self._for_others(error)
                gravest = _gravest(self._exchange(_Failure(told)))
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

    def _exchange(self, value: Any) -> list[Any]:
        body = pickle.dumps(value)
        message = np.array(len(body), _LENGTH).tobytes() + body
        rows = self._all_gather(message, _FIRST_BYTES)
        longest = max(int(row.view(_LENGTH)[0]) for row in rows) + _LENGTH.itemsize
        if longest > _FIRST_BYTES:
            rows = self._all_gather(message, 1 << longest.bit_length())  # Few sizes to compile.
        return [pickle.loads(row[_LENGTH.itemsize :].tobytes()) for row in rows]

    def _all_gather(self, message: bytes, size: int) -> np.ndarray:
        """The first `size` bytes of each host's message, [hosts, size]."""
        pieces = np.frombuffer(message[:size].ljust(size + -size % self._each), np.uint8)
        try:
            own = jax.make_array_from_process_local_data(self._by_device, pieces)
            return np.asarray(self._to_all(own)).reshape(self.count, -1)[:, :size]
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            self._known_to_all = LostHostError(
                "contact with another host is lost. The last checkpoint is intact: start all hosts "
                f"again with the same command. ({str(error).partition(chr(10))[0][:200]})"
            )
            raise self._known_to_all from error
