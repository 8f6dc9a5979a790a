"""A dataset that is held apart from the replay, and its steps and tasks that an agent may use."""

import dataclasses
import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxwm.data.config import DatasetConfig
from jaxwm.data.recording import Task
from jaxwm.data.replay import BatchIndices, Replay
from jaxwm.data.rows import PLACE, TASK, Layout, Rows
from jaxwm.errors import UserError


class Selection:
    """A dataset in memory, with its steps split into those for training and those held out.

    Every row is kept, since frame stacks need the rows between chosen steps.
    `training` and `holdout` hold the number of each step's last row. Under subsampling, a terminal
    step is never dropped; the others appear `subsample` times, which keeps their proportion.
    """

    def __init__(
        self,
        blocks: Iterable[Rows],
        layout: Layout,
        config: DatasetConfig,
        rng: np.random.Generator,
    ) -> None:
        self.rows = Replay(layout, 0, 1)
        self.checksum = 0
        counts = []
        for block in blocks:
            self.rows.grow(len(block.reward))
            self.rows.extend(0, block)
            for array in block.named().values():
                self.checksum = zlib.crc32(np.ascontiguousarray(array).data, self.checksum)
            counts.append(_copies(block, config, rng))

        copies = np.concatenate(counts)
        self._is_chosen = copies > 0
        numbers = np.arange(len(copies))
        self._starts = np.flatnonzero(self.rows.column("is_first", 0, numbers))
        lengths = np.diff(self._starts, append=len(numbers))
        held = max(round(config.holdout * len(lengths)), 1) if config.holdout else 0
        #: Whether each row belongs to an episode that is never trained on, [N].
        self.is_held_out = np.repeat(rng.permutation(len(lengths)) < held, lengths)
        parts = np.where(self.is_held_out, 0, copies), np.where(self.is_held_out, copies, 0)
        #: The distinct steps for training, and those held out.
        self.sizes: tuple[int, ...] = tuple(int(np.count_nonzero(part)) for part in parts)
        self.training, self.holdout = (np.repeat(numbers, part) for part in parts)
        if not len(self.training) or (held and not len(self.holdout)):
            raise UserError(
                f"of the dataset's {len(lengths)} episodes, dataset.holdout, dataset.subsample and "
                f"dataset.span leave no step to {'validate' if len(self.training) else 'train'} on"
            )

    def steps(self, held_out: bool) -> np.ndarray:
        """The last row of each step that is held out, or else for training."""
        numbers = np.concatenate([self.training, self.holdout])
        return numbers[self.is_held_out[numbers] == held_out]

    def episodes_of(self, numbers: np.ndarray) -> np.ndarray:
        """Where the episode of each of these N rows starts and stops, [2, N]."""
        edges = np.append(self._starts, len(self.is_held_out))
        after = np.searchsorted(edges, numbers, "right")
        return edges[np.stack([after - 1, after])]

    def window_ends(self, length: int, held_out: bool, in_one_episode: bool = False) -> np.ndarray:
        """The last row of each window whose steps are all held out, or else all for training."""
        is_barred = self.is_held_out != held_out
        is_skipped = ~self._is_chosen
        is_skipped[self._starts] = in_one_episode
        # The step that led to a window's first row is not part of it.
        skips = _in_windows(is_skipped[1:], length - 1) if length > 1 else is_skipped
        return np.flatnonzero(~(_in_windows(is_barred, length) | skips)) + length - 1


def _in_windows(flags: np.ndarray, length: int) -> np.ndarray:
    """Whether each run of `length` holds any of the `flags`, [N - length + 1]."""
    before = np.append(0, np.cumsum(flags))
    return before[length:] > before[:-length]


def _copies(block: Rows, config: DatasetConfig, rng: np.random.Generator) -> np.ndarray:
    """How often the step that ends at each row is listed, [N]."""
    starts = np.flatnonzero(block.is_first)
    episode = np.cumsum(block.is_first) - 1
    step = np.arange(len(episode)) - starts[episode] - 1
    steps = np.diff(starts, append=len(episode))[episode] - 1
    low, high = (np.round(fraction * steps) for fraction in config.span)
    is_picked = step % config.subsample == rng.integers(config.subsample, size=len(starts))[episode]
    copies = np.where(block.is_terminal, 1, np.where(is_picked, config.subsample, 0))
    return np.where((low <= step) & (step < high), copies, 0).astype(np.int32)


# The data of a run with no environment, whose last rows are held out.

# The cut moves to the start of an episode, if that changes the held-out rows by at most this share.
_CUT_SLACK = 0.25


class TailSplit(Selection):
    """A dataset whose rows from `cut` on are held out. `layout` has the extra `PLACE`."""

    def __init__(
        self,
        blocks: Iterable[Rows],
        layout: Layout,
        config: DatasetConfig,
        rng: np.random.Generator,
    ) -> None:
        super().__init__(_numbered(blocks), layout, dataclasses.replace(config, holdout=0), rng)
        count = len(self.is_held_out)
        #: The rows of each episode.
        self.lengths = np.diff(self._starts, append=count)
        held = round(config.holdout * count)
        nearest = int(self._starts[np.abs(self._starts - (count - held)).argmin()])
        is_near = abs(count - held - nearest) <= _CUT_SLACK * held
        self.cut = nearest if is_near else count - held
        self.is_held_out[self.cut :] = True
        self.training, self.holdout = self.steps(held_out=False), self.steps(held_out=True)
        self.sizes = tuple(len(np.unique(part)) for part in (self.training, self.holdout))
        if not len(self.training):
            raise UserError(f"of the {count:,} rows, dataset.holdout leaves no step to train on")

    def training_rows(self, most: int | None = None) -> Rows:
        """The rows before the cut, [N, ...], or the first `most` of them."""
        return self.rows.read(0, 0, min(self.cut, most or self.cut))._replace(extras={})

    def held_out_rows(self, context: int) -> Rows:
        """The rows from the cut on, after up to `context` rows of the episode that it divides."""
        start = max(self._starts[self._starts <= self.cut][-1], self.cut - context)
        rows = self.rows.read(0, start, len(self.is_held_out))._replace(extras={})
        rows.is_first[:1] = True
        return rows


def _numbered(blocks: Iterable[Rows]) -> Iterator[Rows]:
    count = 0
    for block in blocks:
        yield block._replace(extras={PLACE: np.arange(count, count := count + len(block.reward))})


# The logs of several tasks, split into those for training and those held out.


class TaskLogs(Selection):
    """A dataset of `tasks`, whose last `held_out` are not trained on. `blocks` come in order."""

    def __init__(
        self,
        blocks: Iterable[Rows],
        layout: Layout,
        config: DatasetConfig,
        rng: np.random.Generator,
        tasks: Sequence[Task],
        held_out: int,
    ) -> None:
        self.tasks = tasks
        training = len(tasks) - held_out
        if training < 1 or held_out < 1:
            raise UserError(
                f"of {len(tasks)} tasks, dataset.held_out_tasks leaves {max(training, 0)} to train "
                f"on and holds out {held_out}; each must be at least 1"
            )
        self.splits = {"held_out": range(training, len(tasks)), "training": range(training)}
        super().__init__(blocks, layout, config, rng)
        split = repr((training, *(task.vector for task in tasks)))
        self.checksum = zlib.crc32(split.encode(), self.checksum)

        task_of = self.rows.column(f"extras/{TASK}", 0, np.arange(self.rows.written[0]))
        self.is_held_out |= task_of >= training
        self._lengths = np.diff(self._starts, append=len(task_of)) - 1
        # Where each task's part of the episodes, and of the chosen steps, begins.
        edges = np.arange(len(tasks) + 1)
        self._first_episode = np.searchsorted(task_of[self._starts], edges)
        self._first_step = np.searchsorted(task_of[self.training], edges)
        if not (counts := np.diff(self._first_step)).all():
            raise UserError(f"the task {tasks[int(counts.argmin())].name} has no usable step")
        self.longest_episode = int(self._lengths.max())
        used = len(np.unique(self.training[: self._first_step[training]]))
        self.sizes = used, self.sizes[0] - used, training, self.longest_episode

    def pick(self, size: int, steps: int, episodes: int, rng: np.random.Generator) -> BatchIndices:
        """Random steps and then a context for `size` training tasks, [size, N, 2]."""
        tasks = rng.integers(len(self.splits["training"]), size=size)
        chosen = self.training[_within(self._first_step, tasks, steps, rng)]
        context, valid = self._episodes(tasks, episodes, rng)
        return self._pairs(np.hstack([chosen, context]), np.hstack([chosen > 0, valid]))

    def contexts(self, tasks: np.ndarray, episodes: int, rng: np.random.Generator) -> Rows:
        """Random episodes of each of `tasks`, [B], each padded to the longest: [B, T, 2, ...]."""
        return self.rows.gather(self._pairs(*self._episodes(tasks, episodes, rng)))

    def _episodes(
        self, tasks: np.ndarray, count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The last row of each step, and whether there is such a step, both [B, T]."""
        chosen = _within(self._first_episode, tasks, count, rng)[..., None]
        steps = np.arange(self.longest_episode) + 1
        lengths = self._lengths[chosen]
        numbers = self._starts[chosen] + np.minimum(steps, lengths)
        return numbers.reshape(len(tasks), -1), (steps <= lengths).reshape(len(tasks), -1)

    def _pairs(self, numbers: np.ndarray, valid: np.ndarray) -> BatchIndices:
        pairs = self.rows.ending_at(np.zeros_like(numbers), numbers, 2)
        return pairs._replace(valid=valid[..., None].repeat(2, -1))


def _within(
    edges: np.ndarray, parts: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """`count` numbers, with replacement, between the edges of each of `parts`: [B, count]."""
    return rng.integers(edges[parts, None], edges[parts + 1, None], (len(parts), count))
