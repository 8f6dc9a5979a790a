"""Host-side replay: one ring of rows per environment."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, NamedTuple

import numpy as np

from jaxwm.aliases import Array
from jaxwm.data.rows import Layout, Rows, row_bytes
from jaxwm.integers import round_up
from jaxwm.settings import RESUMABLE, Count, Fraction, Needs

# The slot of a row that is all zeros.
PADDING = -1

_IF_RELABELLED = Needs("agent.takes_hindsight", "this agent does not relabel its goals")
_FOR_GOALS = Needs(
    "spec.judges_goals",
    "it needs achieved_goal, desired_goal, a method compute_reward, and no action repeat",
)


@dataclasses.dataclass(frozen=True)
class ReplayConfig:
    """The `replay` section of a config."""

    # Rows that the replay keeps, shared evenly among the environments. The oldest are overwritten.
    capacity: Annotated[Count, Needs("run.has_replay", "steps is 0")] = 1_000_000
    # Keeps a copy of the replay and of the dataset on each device, so that a batch is sent as its
    # indices. By default it does on an accelerator, if they fit in half of a device's memory.
    # The copy has room for the rows that the budget will bring, and grows if there are more.
    on_device: Annotated[bool | None, RESUMABLE] = None
    # In a goal environment, the share of a batch whose goal is replaced by one that its episode
    # went on to reach. SAC, TD3, DDPG, DQN and TD-MPC2 take it.
    hindsight: Annotated[Fraction, _IF_RELABELLED, _FOR_GOALS] = 0.8


class BatchIndices(NamedTuple):
    """A batch as the places of its rows in a replay. All arrays have one shape, such as [B, T]."""

    slots: Array  # Indices into the replay's arrays, or `PADDING`.
    valid: Array  # Becomes the rows' `valid`.
    is_cut: Array  # Marks a row `is_last`, although its episode goes on.
    goals: Array  # The slots whose achieved goals replace the rows' own goals, or `PADDING`.

    @classmethod
    def of(cls, slots: np.ndarray) -> "BatchIndices":
        """The picks that give the rows at `slots` as they are stored."""
        return cls(
            slots, slots != PADDING, np.zeros(slots.shape, bool), np.full_like(slots, PADDING)
        )

    @classmethod
    def stack(cls, parts: Sequence["BatchIndices"]) -> "BatchIndices":
        """Joins batches along a new first axis."""
        return cls._make(map(np.stack, zip(*parts, strict=True)))

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "BatchIndices":
        """Applies `function` to every array."""
        return BatchIndices._make(map(function, self))

    def padded(self, length: int, axis: int = 0) -> "BatchIndices":
        """Grows an axis to `length` with rows of zeros, which are not valid."""
        missing = length - self.slots.shape[axis]
        if not missing:
            return self
        widths = [(0, missing if i == axis else 0) for i in range(self.slots.ndim)]
        return self.map(lambda x: np.pad(x, widths, constant_values=PADDING * (x.dtype != bool)))

    def divisible(self, parts: int) -> "BatchIndices":
        """Pads batches, [K, B, T], until `parts` divides B."""
        return self.padded(round_up(self.slots.shape[1], parts), axis=1)

    def marked(self, arrays: Mapping[str, Array]) -> Rows:
        """The batch, given the stored `arrays` at these slots."""
        rows = Rows.from_named(arrays)
        return rows._replace(valid=self.valid, is_last=rows.is_last | self.is_cut)


def younger(ages: Array, counts: Array, recency: float) -> Array:
    """For `ages` that are uniform below `counts`, those whose shares have the power `recency`."""
    return (
        ages if recency == 1 else (((ages + 0.5) / counts) ** recency * counts).astype(ages.dtype)
    )


class Replay:
    """A replay buffer with one stream of rows per environment, which keeps its newest `ring_size`.

    A stream's rows are numbered from 0 for ever. Stream 0 is that of environment `first`, since a
    host may hold a part of a run's.
    """

    def __init__(self, layout: Layout, capacity: int, streams: int, first: int = 0) -> None:
        self.layout = layout
        self.row_bytes = row_bytes(layout)
        self.first = first
        self.ring_size = capacity // streams
        self.written = np.zeros(streams, np.int64)
        # Untouched pages of zeros take no memory, so the process grows only as rows arrive.
        self._arrays = {
            name: np.zeros((streams * self.ring_size, *shape), dtype)
            for name, (shape, dtype) in layout.items()
        }

    @property
    def capacity(self) -> int:
        """The rows that all streams can hold."""
        return self.ring_size * len(self.written)

    @property
    def oldest(self) -> np.ndarray:
        """The number of each stream's oldest surviving row, [streams]."""
        return np.maximum(self.written - self.ring_size, 0)

    def append(self, stream: int, row: Rows) -> None:
        """Adds one row, with no leading axis, to a stream. Extras that it lacks are zero."""
        if row.is_first:
            self._end_episode(stream)
        slot = self._slots(stream, int(self.written[stream]))
        values = row.named()
        for name, array in self._arrays.items():
            array[slot] = values.get(name, 0)
        self.written[stream] += 1

    def extend(self, stream: int, rows: Rows) -> None:
        """Adds `rows`, [N, ...], to one stream."""
        count = len(rows.reward)
        if count and rows.is_first[0]:
            self._end_episode(stream)
        kept = min(count, self.ring_size)
        slots = self._slots(stream, self.written[stream] + np.arange(count - kept, count))
        for name, array in rows.named().items():
            self._arrays[name][slots] = array[count - kept :]
        self.written[stream] += count

    def extend_all(self, parts: Sequence[tuple[Mapping[str, np.ndarray], np.ndarray]]) -> None:
        """Adds T ticks to all streams at once. In a tick, each part may give each stream a row.

        A part is named arrays, [T, streams, ...], and which rows are kept, [T, streams]. The arrays
        that it lacks are zero.
        """
        kept = np.stack([is_kept for _, is_kept in parts], 1)
        counts = np.cumsum(kept.reshape(-1, len(self.written)), 0).reshape(kept.shape)
        numbers = self.written + counts - 1
        self.written += counts[-1, -1]
        kept &= numbers >= self.oldest
        slots = self._slots(np.arange(len(self.written)), numbers)
        for index, (arrays, _) in enumerate(parts):
            places = np.flatnonzero(kept[:, index])
            own = slots[:, index].ravel()[places]
            for name, array in self._arrays.items():
                given = arrays.get(name)
                array[own] = (
                    0 if given is None else given.reshape(-1, *array.shape[1:]).take(places, 0)
                )
        ends_earlier = kept & self._arrays["is_first"][slots] & (numbers > self.oldest)
        streams = np.nonzero(ends_earlier)[-1]
        self._arrays["is_last"][self._slots(streams, numbers[ends_earlier] - 1)] = True

    def put(self, streams: np.ndarray, numbers: np.ndarray, rows: Rows) -> None:
        """Restores `rows`, [N, ...], in any order. `written` must already be that of the end."""
        survives = numbers >= self.oldest[streams]
        slots = self._slots(streams, numbers)[survives]
        for name, array in rows.named().items():
            self._arrays[name][slots] = array if survives.all() else array[survives]

    def end_episodes_before(self, streams: np.ndarray, numbers: np.ndarray) -> None:
        """Marks as `is_last` the row before each of these that starts an episode."""
        is_cut = (numbers > self.oldest[streams]) & self.column("is_first", streams, numbers)
        self._arrays["is_last"][self._slots(streams, numbers - 1)[is_cut]] = True

    def grow(self, count: int) -> None:
        """Makes room, in place, in the one stream of a replay that has never wrapped."""
        assert self.written.shape == (1,) and self.written[0] <= self.ring_size
        self.ring_size += count
        for array in self._arrays.values():
            array.resize((self.ring_size, *array.shape[1:]), refcheck=False)

    def read(self, stream: int, start: int, stop: int) -> Rows:
        """A copy of rows `start` to `stop` of one stream, [stop - start, ...]."""
        if not self.oldest[stream] <= start <= stop <= self.written[stream]:
            raise IndexError(f"stream {stream} does not hold rows {start} to {stop}")
        return self.gather(BatchIndices.of(self._slots(stream, np.arange(start, stop))))

    def column(self, name: str, streams: np.ndarray | int, numbers: np.ndarray | int) -> np.ndarray:
        """One stored array, at the given rows."""
        return self._arrays[name][self._slots(streams, numbers)]

    def ending_at(self, streams: np.ndarray, numbers: np.ndarray, length: int) -> BatchIndices:
        """The windows, [..., length], whose last rows are given. Row 0 fills in before it."""
        window = np.maximum(numbers[..., None] + np.arange(1 - length, 1), 0)
        return BatchIndices.of(self._slots(streams[..., None], window))

    def rows_at(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The stream and the number of the row in each of `slots`."""
        streams, places = np.divmod(slots, self.ring_size)
        newest = self.written[streams] - 1
        return streams, newest - (newest - places) % self.ring_size

    def gather(
        self,
        indices: BatchIndices,
        first_row_only: Collection[str] = (),
        replaced: Mapping[str, np.ndarray] | None = None,
    ) -> Rows:
        """A copy of the picked rows. Of the arrays `first_row_only`, a window has just one row."""
        whole = [name for name in self._arrays if name not in first_row_only]
        arrays = self.take(indices.slots, whole) | self.take(indices.slots[..., :1], first_row_only)
        return indices.marked(arrays | dict(replaced or {}))

    def take(self, slots: np.ndarray, names: Collection[str]) -> dict[str, np.ndarray]:
        """A copy of the named arrays at `slots`."""
        arrays = {name: self._arrays[name].take(slots, axis=0) for name in names}
        if arrays and (is_padding := slots == PADDING).any():
            for array in arrays.values():
                array[is_padding] = 0
        return arrays

    def slots_since(self, written: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slots of the rows after each stream's first `written`, and of the row before each."""
        counts = self.written - np.maximum(written, self.oldest)
        streams, numbers = self.locate(np.arange(counts.sum()), counts)
        return self._slots(streams, numbers), self._slots(streams, numbers - 1)

    def is_last_at(self, slots: np.ndarray) -> np.ndarray:
        """`is_last` at `slots`: the one stored value that may change after its row was added."""
        return self._arrays["is_last"][slots]

    def windows(self, length: int) -> np.ndarray:
        """How many runs of `length` rows each stream holds, [streams]."""
        return np.maximum(self.written - self.oldest - length + 1, 0)

    def sample(
        self, rngs: Sequence[np.random.Generator], size: int, length: int, recency: float = 1
    ) -> BatchIndices:
        """One batch per generator, [len(rngs), size, length], uniform but for its `recency`.

        A window stays in one stream and never spans the write head. It may hold the start of a new
        episode, which `is_first` marks.
        """
        windows = self.windows(length)
        total = int(windows.sum())
        places = np.array([rng.integers(total, size=size) for rng in rngs])
        streams, numbers = self.locate(places, windows)
        newest = self.written[streams] - 1
        ends = newest - younger(newest - numbers, windows[streams], recency)
        return self.ending_at(streams, ends, length)

    def locate(self, places: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The stream and number of each place among the newest `counts`, [streams], end to end."""
        ends = np.cumsum(counts)
        streams = np.searchsorted(ends, places, side="right")
        return streams, places + (self.written - ends)[streams]

    def _end_episode(self, stream: int) -> None:
        """Marks a stream's newest row `is_last`, which it lacks if its episode was cut short."""
        if self.written[stream]:
            self._arrays["is_last"][self._slots(stream, self.written[stream] - 1)] = True

    def _slots(self, stream: int | np.ndarray, numbers: int | np.ndarray) -> Array:
        return stream * self.ring_size + numbers % self.ring_size
