"""Lets an agent judge the steps of an evaluation, as a model does its own errors."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxwm.agents.base import Assessor
from jaxwm.data import rows
from jaxwm.data.draws import Draw
from jaxwm.evaluation.evaluator import Episode
from jaxwm.parallel.devices import jit

# Episodes of every length go through one compiled call, this many steps at a time.
_STEPS_PER_CALL = 1024


class Assessment:
    """For agents that are `Assessor`s. One that learns from `windows` is given those."""

    def __init__(self, agent: Assessor, quick_compile: bool, windows: Draw | None = None) -> None:
        self._assess, self._windows = jit(agent.assess, quick_compile), windows

    @classmethod
    def if_possible(cls, agent: object, quick_compile: bool, windows: Draw | None) -> Self | None:
        """Nothing for any other agent."""
        return cls(agent, quick_compile, windows) if isinstance(agent, Assessor) else None

    def of(self, state: Any, episodes: Sequence[Episode]) -> dict[str, float]:
        """Each metric's mean over the recorded `episodes`, if it is finite."""
        joined = rows.concatenate([episode.rows for episode in episodes])
        windows: np.ndarray = np.flatnonzero(~joined.is_first)[:, None] + [-1, 0]
        size = _STEPS_PER_CALL
        if draw := self._windows:
            # One batch of the training size, since a contrastive loss depends on it. Windows that
            # overlapped would offer a frame as its own negative.
            size, count = draw.size, len(joined.reward) // draw.length
            chosen = np.arange(min(size, count)) * count // max(min(size, count), 1)
            windows = chosen[:, None] * draw.length + np.arange(draw.length)
        means = dict[str, float]()
        for start in range(0, len(windows), size):
            own = windows[start : start + size]
            batch = joined.map(functools.partial(np.take, indices=own, axis=0))
            for name, x in self._assess(state, batch.padded(size)).items():
                means[name] = means.get(name, 0) + float(x) * len(own) / len(windows)
        return {f"eval/{name}": mean for name, mean in means.items() if np.isfinite(mean)}
