"""The fixed-shape batches that a job may ask for, and how each is drawn."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxwm.data.hindsight import CANDIDATES, Hindsight, Judge
from jaxwm.data.replay import PADDING, BatchIndices, Replay
from jaxwm.data.rows import Rows
from jaxwm.data.selection import Selection, TaskLogs

# The windows of a replay that no update has read yet.


class Windows(NamedTuple):
    """Windows of a replay, by their stream and their last row. Both are [N]."""

    streams: np.ndarray
    ends: np.ndarray

    def part(self, start: int, stop: int) -> "Windows":
        """The windows from `start` to `stop`, or as many as there are."""
        return Windows(self.streams[start:stop], self.ends[start:stop])


class FreshQueue:
    """Hands out each stream's rows once, in windows that do not overlap."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        #: Each stream's first row that has not been handed out, [streams].
        self.cursors = np.zeros_like(replay.written)

    def waiting(self, length: int) -> Windows:
        """The whole windows that are left, the oldest first."""
        starts = np.maximum(self.cursors, self._replay.oldest)
        counts = (self._replay.written - starts) // length
        streams = np.repeat(np.arange(len(counts)), counts)
        places = np.arange(len(streams)) - (np.cumsum(counts) - counts)[streams]
        ends = starts[streams] + (places + 1) * length - 1
        order = np.argsort(ends, kind="stable")
        return Windows(streams[order], ends[order])

    def remove(self, windows: Windows) -> None:
        """Notes that the first of those that were `waiting` have been read."""
        np.maximum.at(self.cursors, windows.streams, windows.ends + 1)


# A survey is a single batch, so with large rows it takes fewer than it was asked for.
_MAX_SURVEY_BYTES = 64 * 2**20
_SPARE_ROWS = 100
_GOLDEN_RATIO = (5**0.5 + 1) / 2


@dataclasses.dataclass(frozen=True)
class Draw:
    """A batch of `size` windows, each of `length` rows from one stream.

    A step is a window whose last two rows are one transition. Rows before those, which serve frame
    stacks, may belong to an earlier episode. The kinds are:

    - `windows`: any windows, uniformly. Those from the `dataset` have only selected steps, none of
      a held-out episode or task. The `holdout` has the others. With `fresh_first`, a batch from the
      replay starts with those that no update has read. With a `recency` above 1, it favours the
      newer ones: a window's age, as a share of the oldest's, is a uniform number to that power.
    - `steps`: steps, uniformly and with replacement.
    - `survey`: every step once, or evenly spaced ones if there are more than `size`.
    - `rollout`: each environment's newest steps, in order and one environment after another. The
      newest of each is marked `is_last`.
    - `tasks`: see `of_tasks`.
    - `tiles`: windows of a dataset, evenly spaced from a random place, so that every row is as
      likely as any other. One may run on from the last row to the first. The source `all` has the
      held-out rows too.

    Each step has a fixed place in [0, 1), spread evenly over time, and `share` keeps a range of
    places. Two ranges therefore split even a growing replay once and for all.

    Of `windows` or `steps` from the replay, the share `hindsight` gets a goal that was reached in
    the episode of its row `goal_from`, there or later. Such a draw also favours the episodes that
    changed what they achieve.

    With a `stride`, `windows` from the dataset each lie in one episode, and their rows are that
    many steps apart. Each row's action then has all those since the row before, joined. With
    `in_pairs` too, every second window is from the episode of the one before it.
    """

    kind: Literal["windows", "steps", "survey", "rollout", "tasks", "tiles"]
    size: int
    length: int = 2
    source: Literal["replay", "dataset", "holdout", "all"] = "replay"
    share: tuple[float, float] = (0, 1)
    per_task: tuple[int, int] = (0, 0)  # Steps and episodes.
    fresh_first: bool = False
    recency: float = 1.0
    hindsight: float = 0.0
    goal_from: int = -1
    stride: int | None = None
    in_pairs: bool = False

    @classmethod
    def of_tasks(cls, size: int, steps: int, episodes: int, longest: int) -> "Draw":
        """A draw whose windows are each of one training task, and hold steps as pairs of rows.

        `steps` random ones come first, and then `episodes`, each padded to the `longest`.
        """
        length = 2 * (steps + episodes * longest)
        return cls("tasks", size, length, "dataset", per_task=(steps, episodes))

    @property
    def is_partial(self) -> bool:
        """Whether its share leaves out any steps."""
        return self.share != (0, 1)

    @property
    def span(self) -> int:
        """The rows from a window's first to its last."""
        return (self.length - 1) * (self.stride or 1) + 1

    def admits(self, numbers: np.ndarray) -> np.ndarray:
        """Which of these rows lie in the share."""
        places = numbers * _GOLDEN_RATIO % 1
        return (self.share[0] <= places) & (places < self.share[1])


class Sources:
    """A run's replay, and the dataset if its agent keeps that apart."""

    def __init__(
        self, replay: Replay, dataset: Selection | None = None, judge: Judge | None = None
    ) -> None:
        self.replay = replay
        self.dataset = dataset
        self.fresh = FreshQueue(replay)
        self._hindsight = judge and Hindsight(replay, judge)
        self._streams = range(len(replay.written))
        self._chosen = functools.cache(self._choose)

    def shape(self, draw: Draw) -> tuple[int, int]:
        """The leading axes of a batch."""
        fitting = max(_MAX_SURVEY_BYTES // (draw.length * self.replay.row_bytes), 1)
        return min(draw.size, fitting) if draw.kind == "survey" else draw.size, draw.length

    def batch_bytes(self, draw: Draw) -> int:
        """The size of one batch."""
        size, length = self.shape(draw)
        return size * length * self.store(draw).row_bytes

    def store(self, draw: Draw) -> Replay:
        """The replay that holds a draw's rows."""
        return self.replay if draw.source == "replay" else self._selection.rows

    def can_draw(self, draw: Draw) -> bool:
        """Whether there is anything to draw yet."""
        if draw.source != "replay":
            return len(self._chosen(draw)) > 0
        if draw.kind == "windows":
            return bool(self.replay.windows(draw.length).any())
        if not draw.is_partial and self._newest_is_step(draw.length):
            return True
        return any(len(self._newest_steps(i, 1, draw)) for i in self._streams)

    def draw(self, draw: Draw, rngs: Sequence[np.random.Generator]) -> Rows:
        """One batch per generator, [len(rngs), *shape(draw), ...]. Padding is not valid."""
        indices = self.pick(draw, rngs)
        return self.store(draw).gather(indices, replaced=self.replaced(draw, indices))

    def replaced(self, draw: Draw, indices: BatchIndices) -> dict[str, np.ndarray]:
        """The arrays of a batch that are not as stored, since it has other goals or a stride."""
        if draw.stride:
            slots = np.maximum(indices.slots[..., None] + np.arange(1 - draw.stride, 1), PADDING)
            slots[..., 0, :] = PADDING  # What led to the first row is no part of the window.
            actions = self.store(draw).take(slots, ("action",))["action"]
            return {"action": actions.reshape(*indices.slots.shape, -1)}
        return self._hindsight.relabelled(indices) if self._hindsight and draw.hindsight else {}

    def pick(
        self, draw: Draw, rngs: Sequence[np.random.Generator], fresh: Windows | None = None
    ) -> BatchIndices:
        """Where the rows of `draw` are in its store, [len(rngs), *shape(draw)], `fresh` first."""
        if not (self._hindsight and draw.hindsight):
            return self._pick_rows(draw, rngs, fresh)
        many = self._pick_rows(dataclasses.replace(draw, size=CANDIDATES * draw.size), rngs, fresh)
        indices = self._hindsight.favouring_moves(many, draw.size, draw.goal_from)
        return self._hindsight.with_goals(indices, draw.hindsight, draw.goal_from, rngs)

    def _pick_rows(
        self, draw: Draw, rngs: Sequence[np.random.Generator], fresh: Windows | None
    ) -> BatchIndices:
        if draw.kind == "windows" and draw.source == "replay":
            indices = self.replay.sample(rngs, draw.size, draw.length, draw.recency)
            if fresh:
                places = np.divmod(np.arange(len(fresh.ends)), draw.size)
                indices.slots[places] = self.replay.ending_at(*fresh, draw.length).slots
            return indices
        if draw.kind == "tasks":
            assert isinstance(self.dataset, TaskLogs)
            batches = [self.dataset.pick(draw.size, *draw.per_task, rng) for rng in rngs]
            return BatchIndices.stack(batches).map(
                lambda x: x.reshape(len(rngs), *self.shape(draw))
            )
        if draw.kind == "tiles":
            usable = self._chosen(draw)
            starts = np.arange(draw.size) * len(usable) // draw.size
            offsets = np.array([rng.integers(len(usable)) for rng in rngs])
            places = np.add.outer(np.add.outer(offsets, starts), np.arange(draw.length))
            return BatchIndices.of(usable[places % len(usable)])
        if draw.kind in ("windows", "steps") and draw.source != "replay":
            numbers = np.array([self._dataset_ends(draw, rng) for rng in rngs])
            windows = self.store(draw).ending_at(np.zeros_like(numbers), numbers, draw.span)
            return windows.map(lambda x: x[..., :: draw.stride])
        if draw.kind == "steps":
            return self.replay.ending_at(*self._random_steps(draw, rngs), draw.length)
        batch = self._survey(draw) if draw.kind == "survey" else self._rollout(draw)
        return BatchIndices.stack([batch.padded(self.shape(draw)[0])] * len(rngs))

    def _dataset_ends(self, draw: Draw, rng: np.random.Generator) -> np.ndarray:
        """The last row of each window from the dataset, [size]."""
        allowed = self._chosen(draw)
        ends = rng.choice(allowed, draw.size)
        if draw.in_pairs:
            bounds = np.searchsorted(allowed, self._selection.episodes_of(ends[:-1:2]))
            ends[1::2] = allowed[rng.integers(*bounds)]
        return ends

    def _random_steps(
        self, draw: Draw, rngs: Sequence[np.random.Generator]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The stream and the last row of each step from the replay, both [len(rngs), size]."""
        counts = np.maximum(self.replay.written - self._first_ends(draw.length), 0)
        total = int(counts.sum())
        places = np.empty((len(rngs), 0), np.int64)
        while True:
            # Twice what is needed, since a pick that ends on a reset is no step.
            places = np.hstack([places, [rng.integers(total, size=2 * draw.size) for rng in rngs]])
            streams, numbers = self.replay.locate(places, counts)
            is_step = self._is_step(draw, streams, numbers)
            found = np.cumsum(is_step, 1)
            if found[:, -1].min() >= draw.size:
                kept = is_step & (found <= draw.size)
                return streams[kept].reshape(len(rngs), -1), numbers[kept].reshape(len(rngs), -1)

    def _survey(self, draw: Draw) -> BatchIndices:
        if draw.source == "replay":
            parts = [self._newest_steps(i, self.replay.ring_size, draw) for i in self._streams]
        else:
            parts = [self._chosen(draw)]
        streams, numbers = _joined(parts)
        size = min(self.shape(draw)[0], len(numbers))
        chosen = np.arange(size) * len(numbers) // size
        return self.store(draw).ending_at(streams[chosen], numbers[chosen], draw.length)

    def _rollout(self, draw: Draw) -> BatchIndices:
        each = draw.size // len(self._streams)
        streams, numbers = self._newest_of_all(each, draw)
        batch = self.replay.ending_at(streams, numbers, draw.length)
        batch.is_cut[np.diff(streams, append=-1) != 0, -1] = True
        return batch

    def _newest_of_all(self, count: int, draw: Draw) -> tuple[np.ndarray, np.ndarray]:
        """The streams and last rows of each stream's newest `count` steps, without a loop."""
        if draw.is_partial:
            return _joined([self._newest_steps(i, count, draw) for i in self._streams])
        # Every other row may be a reset. There are more only after failures of the physics.
        numbers = self.replay.written[:, None] + np.arange(-2 * count - 1, 0)
        streams = np.arange(len(numbers))[:, None]
        exists = numbers >= self._first_ends(draw.length)[:, None]
        is_step = exists & self._is_step(draw, streams, numbers)
        later = np.cumsum(is_step[:, ::-1], 1)[:, ::-1]
        if (exists[:, 0] & (later[:, 0] < count)).any():
            return _joined([self._newest_steps(i, count, draw) for i in self._streams])
        is_chosen = is_step & (later <= count)
        return np.nonzero(is_chosen)[0], numbers[is_chosen]

    def _newest_steps(self, stream: int, count: int, draw: Draw) -> np.ndarray:
        """The last rows of up to `count` steps, oldest first."""
        stop = self.replay.written[stream]
        limit = self._first_ends(draw.length)[stream]
        # The newest rows are nearly always enough, and spare a pass over the whole ring.
        for start in (max(stop - 2 * count - _SPARE_ROWS, limit), limit):
            numbers = np.arange(start, stop)
            numbers = numbers[self._is_step(draw, stream, numbers)]
            if len(numbers) >= count:
                break
        return numbers[-count:]

    def _is_step(self, draw: Draw, streams: np.ndarray | int, numbers: np.ndarray) -> np.ndarray:
        is_step = ~self.replay.column("is_first", streams, numbers)
        return is_step & draw.admits(numbers) if draw.is_partial else is_step

    def _newest_is_step(self, length: int) -> bool:
        """Whether stream 0's newest row ends a step. It nearly always does, sparing a search."""
        written = int(self.replay.written[0])
        is_whole = written > 0 and length <= self.replay.ring_size
        return is_whole and not self.replay.column("is_first", 0, written - 1)

    def _first_ends(self, length: int) -> np.ndarray:
        """Each stream's first row whose window has lost nothing to overwriting, [streams]."""
        oldest = self.replay.oldest
        return np.where(oldest > 0, oldest + length - 1, 0)

    def _choose(self, draw: Draw) -> np.ndarray:
        """The rows of the dataset at which a draw's windows may end."""
        if draw.kind == "tiles":
            return np.flatnonzero(~self._selection.is_held_out | (draw.source == "all"))
        if draw.kind == "windows":
            is_held_out = draw.source == "holdout"
            return self._selection.window_ends(draw.span, is_held_out, bool(draw.stride))
        numbers = self._selection.steps(held_out=draw.source == "holdout")
        numbers = numbers[draw.admits(numbers)]
        return np.unique(numbers) if draw.kind == "survey" else numbers

    @property
    def _selection(self) -> Selection:
        assert self.dataset, "only an agent with keeps_dataset may draw from the dataset"
        return self.dataset


def _joined(parts: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each stream's row numbers, as one array of streams and one of numbers."""
    return np.repeat(np.arange(len(parts)), list(map(len, parts))), np.concatenate(parts)
