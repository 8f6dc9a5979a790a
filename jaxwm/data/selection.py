"""A dataset held apart from the replay, and the steps of it that an agent may use."""

import zlib
from collections.abc import Iterable

import numpy as np

from jaxwm.data.config import DatasetConfig
from jaxwm.data.replay import Replay
from jaxwm.data.rows import Layout, Rows
from jaxwm.errors import UserError


class Selection:
    """Every row is kept, since frame stacks need the rows between chosen steps.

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
        waiting = list(blocks)[::-1]
        count = sum(len(block.reward) for block in waiting)
        self.rows, self.checksum = Replay(layout, count, 1), 0
        while waiting:  # Each block is freed as soon as it is copied.
            block = waiting.pop()
            self.rows.extend(0, block)
            for array in block.named().values():
                self.checksum = zlib.crc32(np.ascontiguousarray(array), self.checksum)

        numbers = np.arange(count)
        is_first, is_terminal = (
            self.rows.column(k, 0, numbers) for k in ("is_first", "is_terminal")
        )
        starts, episode = np.flatnonzero(is_first), np.cumsum(is_first) - 1
        step, steps = numbers - starts[episode] - 1, np.diff(starts, append=count)[episode] - 1
        low, high = (np.round(fraction * steps) for fraction in config.span)
        offsets = rng.integers(config.subsample, size=len(starts))
        is_kept = (step % config.subsample == offsets[episode]) | is_terminal
        copies = ((low <= step) & (step < high) & is_kept) * np.where(
            is_terminal, 1, config.subsample
        )

        held = max(round(config.holdout * len(starts)), config.holdout > 0)
        is_held = rng.permutation(len(starts))[episode] < held
        self.training = np.repeat(numbers, copies * ~is_held)
        self.holdout = np.repeat(numbers, copies * is_held)
        if not len(self.training) or (held and not len(self.holdout)):
            raise UserError(
                f"of the dataset's {len(starts)} episodes, dataset.holdout, dataset.subsample and "
                f"dataset.span leave no step to {'validate' if len(self.training) else 'train'} on"
            )

    @property
    def sizes(self) -> tuple[int, int]:
        """The distinct steps for training, and those held out."""
        return len(np.unique(self.training)), len(np.unique(self.holdout))
