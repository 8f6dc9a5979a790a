"""How a preset with no variant changes on a GPU or TPU."""

import dataclasses
from collections.abc import Iterable
from typing import Self

from jaxwm.aliases import Settings
from jaxwm.envs.config import EnvConfig

# One of these means nothing without the other: 100 updates every 1,000 steps, or 1 every 10.
_UPDATE_RATE = frozenset({"schedule.every", "schedule.updates"})


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """The keys that a preset's `accelerator` variant changes, with their values either way."""

    paper: Settings = dataclasses.field(default_factory=dict)
    accelerator: Settings = dataclasses.field(default_factory=dict)
    # Whether the accelerator's values hold. Until the devices or a stored run decide, it is None.
    choice: bool | None = None
    set_by_hand: frozenset[str] = frozenset()

    @classmethod
    def between(cls, paper: Settings, accelerator: Settings) -> Self:
        """From all the settings of both. `device` is left out, so that a run resumes on a CPU."""
        keys = [key for key in paper if paper[key] != accelerator[key] and key != "device"]
        return cls({key: paper[key] for key in keys}, {key: accelerator[key] for key in keys})

    @property
    def is_open(self) -> bool:
        """Whether the devices have yet to decide between the two."""
        return bool(self.accelerator) and self.choice is None

    @property
    def has_own_rate(self) -> bool:
        """Whether the rate of updates was set by hand, and so must not be spread otherwise."""
        return bool(self.set_by_hand & _UPDATE_RATE)

    def leaving(self, keys: Iterable[str]) -> Self:
        """A copy that gives no value to these keys."""
        return dataclasses.replace(self, set_by_hand=self.set_by_hand.union(keys))

    def values(self, for_accelerator: bool, env: EnvConfig) -> Settings:
        """The value of each key that has not been set by hand."""
        as_in_paper = set(_UPDATE_RATE) if self.has_own_rate else set()
        if env.workers is False:  # Overlap needs worker processes.
            as_in_paper.add("schedule.overlap")
        return {
            key: self.accelerator[key] if for_accelerator and key not in as_in_paper else value
            for key, value in self.paper.items()
            if key not in self.set_by_hand
        }

    def note(self, current: Settings) -> str | None:
        """Tells the user which of the `current` values the accelerator has changed, if any."""
        taken = [
            f"{key}={current[key]}"
            for key, value in self.paper.items()
            if key not in self.set_by_hand and current[key] != value
        ]
        if not taken:
            return None
        listed = ", ".join(taken)
        return f"Arranged for a GPU or TPU: {listed}. The `paper` variant keeps the paper's values."
