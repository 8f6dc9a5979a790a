"""Host-side replay: one ring of rows per environment."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxwm.data.rows import Rows, layout, row_bytes
from jaxwm.envs.spec import Spec
from jaxwm.settings import Count


@dataclasses.dataclass(frozen=True)
class ReplayConfig:
    """The `replay` section of a config."""

    # Rows kept, shared evenly among the environments. The oldest are overwritten.
    capacity: Count = 1_000_000


class Replay:
    """Rows are numbered per stream from 0 for ever; a stream keeps its newest `ring_size`."""

    def __init__(self, spec: Spec, capacity: int, streams: int) -> None:
        self.ring_size = capacity // streams
        self.row_bytes = row_bytes(spec)
        self.written = np.zeros(streams, np.int64)
        # Untouched pages of zeros take no memory, so the process grows only as rows arrive.
        self._arrays = {
            name: np.zeros((streams * self.ring_size, *shape), dtype)
            for name, (shape, dtype) in layout(spec).items()
        }

    @property
    def oldest(self) -> np.ndarray:
        """The number of each stream's oldest surviving row, [streams]."""
        return np.maximum(self.written - self.ring_size, 0)

    def extend(self, stream: int, rows: Rows) -> None:
        """Appends `rows`, [N, ...], to one stream."""
        start, count = self.written[stream], len(rows.reward)
        if start and count and rows.is_first[0]:
            # An episode that was cut short learns here that it has ended.
            self._arrays["is_last"][self._slots(stream, start - 1)] = True
        kept = min(count, self.ring_size)
        slots = self._slots(stream, np.arange(start + count - kept, start + count))
        for name, array in rows.named().items():
            self._arrays[name][slots] = array[count - kept :]
        self.written[stream] += count

    def read(self, stream: int, start: int, stop: int) -> Rows:
        """A copy of rows `start` to `stop` of one stream, [stop - start, ...]."""
        if not self.oldest[stream] <= start <= stop <= self.written[stream]:
            raise IndexError(f"stream {stream} does not hold rows {start} to {stop}")
        return self._gather(self._slots(stream, np.arange(start, stop)))

    def windows(self, length: int) -> np.ndarray:
        """How many runs of `length` rows each stream holds, [streams]."""
        return np.maximum(self.written - self.oldest - length + 1, 0)

    def sample(self, rngs: Sequence[np.random.Generator], size: int, length: int) -> Rows:
        """One batch per generator, [len(rngs), size, length, ...], uniform over all windows.

        A window stays in one stream and never spans the write head. It may hold the start of a new
        episode, which `is_first` marks.
        """
        windows = self.windows(length)
        ends = np.cumsum(windows)
        picks = np.stack([rng.integers(ends[-1], size=size) for rng in rngs])
        streams = np.searchsorted(ends, picks, side="right")
        starts = picks + (self.oldest + windows - ends)[streams]
        return self._gather(self._slots(streams[..., None], starts[..., None] + np.arange(length)))

    def _slots(self, stream: int | np.ndarray, numbers: np.ndarray) -> np.ndarray:
        return stream * self.ring_size + numbers % self.ring_size

    def _gather(self, slots: np.ndarray) -> Rows:
        return Rows.from_named({name: x.take(slots, axis=0) for name, x in self._arrays.items()})
