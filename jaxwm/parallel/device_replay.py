"""Copies of a replay on the devices: one that the host gathers from, and one inside a loop."""

import functools
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.aliases import Array
from jaxwm.backend.arrays import Upload
from jaxwm.data.draws import Draw
from jaxwm.data.replay import PADDING, BatchIndices, Replay, younger
from jaxwm.data.rows import Layout, Rows
from jaxwm.parallel.devices import Devices

# Bounds what a long backlog, such as a dataset, holds in flight.
_MAX_BYTES_PER_WRITE = 32 * 2**20

Arrays = dict[str, Array]


class DeviceReplay:
    """A replay's rows, on each device of this host. The NumPy replay chooses every batch.

    It has room for `length` rows of each stream, so it serves until a stream holds more. The
    arrays in `first_row_only` stay on the host, which sends their first row with each window.
    """

    def __init__(
        self,
        replay: Replay,
        devices: Devices,
        length: int | None = None,
        first_row_only: Collection[str] = (),
    ) -> None:
        self._replay = replay
        self._length = length or replay.ring_size
        self._sent = np.zeros_like(replay.written)
        self._on_host = first_row_only
        self._layout = {name: x for name, x in replay.layout.items() if name not in first_row_only}
        zeros = functools.partial(_empty_arrays, self._layout, self._length * len(self._sent))
        self.allocate = jax.jit(zeros, out_shardings=devices.on_this_host)
        self._arrays: Arrays = {}
        #: Takes the arrays and an `upload`. It returns the new arrays, and the batch if one is due.
        self.program = jax.jit(
            self._write_and_gather,
            donate_argnums=0,
            out_shardings=(devices.on_this_host, devices.over_this_host),
        )

    def gather(self, indices: BatchIndices, replaced: Arrays | None = None) -> Rows:
        """The rows of `indices`, [K, B, T], divided among the devices along B. It does not wait.

        A tick's new rows travel with its picks, since each call and each transfer costs the host.
        So do any arrays of the batch that the host has `replaced`.
        """
        self._arrays = self._arrays or self.allocate()
        slots, earlier = self._replay.slots_since(self._sent)
        self._sent = self._replay.written.copy()
        most = _power_of_two(_MAX_BYTES_PER_WRITE // (2 * self._replay.row_bytes))
        while len(slots) > most:
            self._arrays, _ = self.program(self._arrays, self.upload(slots[:most], earlier[:most]))
            slots, earlier = slots[most:], earlier[most:]
        upload = self.upload(slots, earlier, indices, replaced)
        self._arrays, batch = self.program(self._arrays, upload)
        return batch

    def upload(
        self,
        slots: np.ndarray,
        earlier: np.ndarray,
        indices: BatchIndices | None = None,
        replaced: Arrays | None = None,
    ) -> Upload:
        """New rows at `slots`, the flags of the `earlier` rows before them, and any `indices`."""
        parts: dict[str, Arrays] = {}
        if len(slots):
            slots, earlier = _padded(slots), _padded(earlier)
            was_last = self._replay.is_last_at(earlier)
            parts["rows"] = self._replay.take(slots, self._layout)
            parts["places"] = {"slots": slots, "earlier": earlier, "was_last": was_last}
        if indices is not None:
            parts["picks"] = indices._asdict() | {"slots": indices.slots.astype(np.int32)}
            del parts["picks"]["goals"]
            first_rows = self._replay.take(indices.slots[..., :1], self._on_host)
            parts["from_host"] = first_rows | (replaced or {})
        return Upload.of(parts)

    def _write_and_gather(self, arrays: Arrays, upload: Upload) -> tuple[Arrays, Rows | None]:
        parts = upload.unpack()
        if "rows" in parts:
            arrays = self._write(arrays, parts["rows"], **parts["places"])
        if "picks" not in parts:
            return arrays, None
        indices, picked = BatchIndices(**parts["picks"], goals=None), {}
        slots = self._own_slots(indices.slots)
        for name, (shape, _) in self._layout.items():
            flat = (
                arrays[name].at[slots].get(mode="fill", fill_value=0, wrap_negative_indices=False)
            )
            picked[name] = flat.reshape(*slots.shape, *shape)
        return arrays, indices.marked(picked | parts.get("from_host", {}))

    def _write(
        self, arrays: Arrays, rows: Arrays, slots: Array, earlier: Array, was_last: Array
    ) -> Arrays:
        """Stores N rows. A reset also ends the episode of the row before it."""

        def put(array: jax.Array, slots: jax.Array, values: jax.Array) -> jax.Array:
            flat = values.reshape(len(slots), *array.shape[1:])
            places = array.at[self._own_slots(slots)]
            return places.set(flat, mode="drop", wrap_negative_indices=False)

        written = {name: put(array, slots, rows[name]) for name, array in arrays.items()}
        return written | {"is_last": put(written["is_last"], earlier, was_last)}

    def _own_slots(self, slots: jax.Array) -> jax.Array:
        """The places in this copy of the replay's `slots`, or `PADDING` for those that it lacks."""
        stream, place = jnp.divmod(slots, self._replay.ring_size)
        is_held = (slots != PADDING) & (place < self._length)
        return jnp.where(is_held, stream * self._length + place, PADDING)


def _empty_arrays(layout: Layout, capacity: int) -> Arrays:
    """Zeros, each [capacity] or [capacity, X]. A TPU would pad an image's 3 channels to 128."""
    return {
        name: jnp.zeros((capacity, math.prod(shape)) if shape else capacity, dtype)
        for name, (shape, dtype) in layout.items()
    }


def _padded(slots: np.ndarray) -> np.ndarray:
    """`slots`, padded to a power of two, so that few sizes are compiled."""
    padded = np.full(_power_of_two(len(slots)), PADDING, np.int32)
    padded[: len(slots)] = slots
    return padded


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


# A replay that lives inside a compiled loop, which adds its rows and draws its batches.

# A pick that ends on a reset is no step. After so many, its place in the batch is left invalid.
_TRIES = 4


class RingBuffer(NamedTuple):
    """The rows of a `Replay`, in the same order."""

    arrays: dict[str, Array]  # [streams * ring size, X]. A TPU would pad an image's 3 channels.
    written: Array  # [streams] int32.

    @classmethod
    def of(cls, replay: Replay, length: int) -> Self:
        """A copy on the host, with room for `length` rows of each stream."""
        slots = np.arange(len(replay.written))[:, None] * replay.ring_size + np.arange(length)
        rows = replay.gather(BatchIndices.of(slots.ravel())).named()
        arrays = {name: x.reshape(len(x), -1) for name, x in rows.items()}
        return cls(arrays, replay.written.astype(np.int32))

    @staticmethod
    def can_give(draw: Draw) -> bool:
        """Whether `sample` knows this kind of draw."""
        needs_host = draw.is_partial or draw.fresh_first or draw.hindsight
        return draw.kind in ("windows", "steps") and draw.source == "replay" and not needs_host

    @property
    def size(self) -> int:
        """The rows that each stream keeps."""
        return len(self.arrays["reward"]) // len(self.written)

    def append(self, rows: Mapping[str, Array], is_kept: Array) -> Self:
        """Adds those of `rows`, [K, streams, ...], that are kept, [K, streams]."""
        numbers = self.written + jnp.cumsum(is_kept, 0) - 1
        slots = self._slots(jnp.arange(len(self.written)), numbers)
        nowhere = len(self.arrays["reward"])
        arrays = dict(self.arrays)
        for name, array in self.arrays.items():
            values = rows[name].astype(array.dtype).reshape(slots.size, -1)
            arrays[name] = array.at[jnp.where(is_kept, slots, nowhere).ravel()].set(
                values, mode="drop"
            )
        # A reset also ends the episode before it, which the physics may have cut short.
        ends_earlier = is_kept & rows["is_first"] & (numbers > 0)
        earlier = self._slots(jnp.arange(len(self.written)), numbers - 1)
        places = jnp.where(ends_earlier, earlier, nowhere).ravel()
        arrays["is_last"] = arrays["is_last"].at[places].set(True, mode="drop")
        return self._replace(arrays=arrays, written=numbers[-1] + 1)

    def sample(self, draw: Draw, layout: Layout, key: jax.Array) -> Rows:
        """One batch, [size, length, ...], from the same distribution as `Sources.draw`."""
        oldest = jnp.maximum(self.written - self.size, 0)
        first_ends = oldest + draw.length - 1
        if draw.kind == "steps":  # Row 0 fills in before the first ones.
            first_ends = jnp.where(oldest > 0, first_ends, 0)
        counts = jnp.maximum(self.written - first_ends, 0)
        ends = jnp.cumsum(counts)
        tries = _TRIES if draw.kind == "steps" else 1
        places = jax.random.randint(key, (tries, draw.size), 0, ends[-1])
        streams = jnp.searchsorted(ends, places, side="right", method="scan_unrolled")
        ages = younger(ends[streams] - 1 - places, jnp.maximum(counts[streams], 1), draw.recency)
        numbers = self.written[streams] - 1 - ages

        fits = jnp.broadcast_to(ends[-1] > 0, places.shape)
        if draw.kind == "steps":
            fits &= ~self.arrays["is_first"][self._slots(streams, numbers), 0]
        chosen = fits.argmax(0), jnp.arange(draw.size)
        window = jnp.maximum(numbers[chosen][:, None] + jnp.arange(1 - draw.length, 1), 0)
        slots = self._slots(streams[chosen][:, None], window)
        arrays = {
            name: self.arrays[name][slots].reshape(*slots.shape, *shape)
            for name, (shape, _) in layout.items()
        }
        valid = jnp.broadcast_to(fits.any(0)[:, None], slots.shape)
        return Rows.from_named(arrays)._replace(valid=valid)

    def _slots(self, streams: Array, numbers: Array) -> Array:
        return streams * self.size + numbers % self.size
