"""Lets an agent judge the steps of an evaluation, as a model does its own errors."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxwm.agents.base import Assessor
from jaxwm.data import rows
from jaxwm.training.devices import jit
from jaxwm.training.evaluation import Episode

# Episodes of every length go through one compiled call, this many steps at a time.
_STEPS_PER_CALL = 1024


class Assessment:
    """For agents that are `Assessor`s."""

    def __init__(self, agent: Assessor, quick_compile: bool) -> None:
        self._assess = jit(agent.assess, quick_compile)

    @classmethod
    def if_possible(cls, agent: object, quick_compile: bool) -> "Assessment | None":
        """Nothing for any other agent."""
        return cls(agent, quick_compile) if isinstance(agent, Assessor) else None

    def of(self, state: Any, episodes: Sequence[Episode]) -> dict[str, float]:
        """Each metric's mean over all steps of the recorded `episodes`, if it is finite."""
        joined = rows.concatenate([episode.rows for episode in episodes])
        windows, means = np.flatnonzero(~joined.is_first)[:, None] + [-1, 0], dict[str, float]()
        for start in range(0, len(windows), _STEPS_PER_CALL):
            own = windows[start : start + _STEPS_PER_CALL]
            batch = joined.map(functools.partial(np.take, indices=own, axis=0))
            for name, x in self._assess(state, batch.padded(_STEPS_PER_CALL)).items():
                means[name] = means.get(name, 0) + float(x) * len(own) / len(windows)
        return {f"eval/{name}": mean for name, mean in means.items() if np.isfinite(mean)}
