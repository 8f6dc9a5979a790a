"""A copy of a replay on the devices, from which a batch is gathered by its indices alone."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.data.replay import PADDING, Picks, Replay
from jaxwm.data.rows import Layout, Rows
from jaxwm.parallel.devices import Devices

# Bounds what a long backlog, such as a dataset, holds in flight.
_MAX_BYTES_PER_WRITE = 32 * 2**20

Arrays = dict[str, jax.Array]


class DeviceReplay:
    """All rows of a replay, on each device of this host. The NumPy replay chooses every batch."""

    def __init__(self, replay: Replay, devices: Devices) -> None:
        self._replay = replay
        self._devices = devices
        self._sent = np.zeros_like(replay.written)
        allocate = functools.partial(empty_arrays, replay.layout, replay.capacity)
        self._arrays = jax.jit(allocate, out_shardings=devices.on_this_host)()
        self._write = jax.jit(_write, donate_argnums=0, out_shardings=devices.on_this_host)
        self._gather = compile_gather(replay.layout, devices)

    def gather(self, picks: Picks) -> Rows:
        """The rows of `picks`, [K, B, T], divided among the devices along B. It does not wait."""
        self._send_new_rows()
        picks = picks._replace(slots=picks.slots.astype(np.int32))
        return self._gather(self._arrays, jax.device_put(picks, self._devices.over_this_host))

    def _send_new_rows(self) -> None:
        replay = self._replay
        if (self._sent == replay.written).all():
            return
        slots, earlier = replay.slots_since(self._sent)
        self._sent = replay.written.copy()
        most = _power_of_two(_MAX_BYTES_PER_WRITE // (2 * replay.row_bytes))
        for start in range(0, len(slots), most):
            own = _padded(slots[start : start + most])
            before = _padded(earlier[start : start + most])
            rows = replay.gather(Picks.of(own)).named()
            self._arrays = self._write(self._arrays, own, rows, before, replay.is_last_at(before))


def empty_arrays(layout: Layout, capacity: int) -> Arrays:
    """Zeros, each [capacity] or [capacity, X]. A TPU would pad an image's 3 channels to 128."""
    return {
        name: jnp.zeros((capacity, math.prod(shape)) if shape else capacity, dtype)
        for name, (shape, dtype) in layout.items()
    }


def compile_gather(layout: Layout, devices: Devices) -> jax.stages.Wrapped:
    """Compiles `gather(arrays, picks)`, in which each device reads only its own copy."""

    def gather(arrays: Arrays, picks: Picks) -> Rows:
        picked = {}
        for name, (shape, _) in layout.items():
            chosen = arrays[name].at[picks.slots]
            flat = chosen.get(mode="fill", fill_value=0, wrap_negative_indices=False)
            picked[name] = flat.reshape(*picks.slots.shape, *shape)
        return picks.marked(picked)

    return jax.jit(gather, out_shardings=devices.over_this_host)


def _write(
    arrays: Arrays, slots: jax.Array, rows: Arrays, earlier: jax.Array, was_last: jax.Array
) -> Arrays:
    """Stores N rows. A reset also ends the episode of the row before it, whose flag comes along."""

    def put(array: jax.Array, slots: jax.Array, values: jax.Array) -> jax.Array:
        flat = values.reshape(len(slots), *array.shape[1:])
        return array.at[slots].set(flat, mode="drop", wrap_negative_indices=False)

    written = {name: put(array, slots, rows[name]) for name, array in arrays.items()}
    return written | {"is_last": put(written["is_last"], earlier, was_last)}


def _padded(slots: np.ndarray) -> np.ndarray:
    """`slots`, padded to a power of two, so that few sizes are compiled."""
    missing = _power_of_two(len(slots)) - len(slots)
    return np.pad(slots.astype(np.int32), (0, missing), constant_values=PADDING)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
