"""The logs of several tasks, split into those for training and those held out."""

import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from jaxwm.data.config import DatasetConfig
from jaxwm.data.recording import Task
from jaxwm.data.replay import Picks
from jaxwm.data.rows import TASK, Layout, Rows
from jaxwm.data.selection import Selection
from jaxwm.errors import UserError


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

    def pick(self, size: int, steps: int, episodes: int, rng: np.random.Generator) -> Picks:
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

    def _pairs(self, numbers: np.ndarray, valid: np.ndarray) -> Picks:
        pairs = self.rows.ending_at(np.zeros_like(numbers), numbers, 2)
        return pairs._replace(valid=valid[..., None].repeat(2, -1))


def _within(
    edges: np.ndarray, parts: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """`count` numbers, with replacement, between the edges of each of `parts`: [B, count]."""
    return rng.integers(edges[parts, None], edges[parts + 1, None], (len(parts), count))
