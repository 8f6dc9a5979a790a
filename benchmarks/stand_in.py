"""Runs a jaxwm command on a CPU, along the path that it would take on a GPU.

    python -m benchmarks.stand_in --config configs/planet.py [--config.KEY=VALUE ...]

The presets, the forms of scans and convolutions, and the replay on the device are a GPU's. It shows
whether that path runs and learns, and says nothing of its speed.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from unittest import mock

import jax

from jaxwm import machine
from jaxwm.main import main
from jaxwm.parallel.devices import Devices

# JAX takes three quarters of a 16 GB chip.
MEMORY_LIMIT = 12 * 10**9


@contextlib.contextmanager
def cpu_as_gpu() -> Iterator[None]:
    """Makes jaxwm treat this machine's devices as GPUs of 16 GB."""
    initialise = Devices.__init__

    def as_gpus(self: Devices, devices: Sequence[jax.Device] | None = None) -> None:
        initialise(self, devices)
        self.platform = "gpu"

    with (
        mock.patch.object(Devices, "__init__", as_gpus),
        mock.patch.object(Devices, "memory_limit", MEMORY_LIMIT),
        mock.patch("jaxwm.backend.platforms.target", lambda: "gpu"),
    ):
        yield


if __name__ == "__main__":
    machine.keep_freed_memory()
    with cpu_as_gpu():
        sys.exit(main())
