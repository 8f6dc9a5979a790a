"""The windows of a replay that no update has read yet."""

from typing import NamedTuple

import numpy as np

from jaxwm.data.replay import Replay


class Windows(NamedTuple):
    """Windows of a replay, by their stream and their last row. Both are [N]."""

    streams: np.ndarray
    ends: np.ndarray

    def part(self, start: int, stop: int) -> "Windows":
        """Those from `start` to `stop`, or as many as there are."""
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
