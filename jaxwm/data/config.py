"""Which recorded episodes a run uses."""

import dataclasses
from typing import Annotated, Literal

from jaxwm.errors import UserError
from jaxwm.settings import (
    Batch,
    Count,
    Fraction,
    Range,
)

Quality = Literal["random", "medium", "medium-replay", "replay", "expert"]
READING_KEYS = (
    "skip_faulty", "allow_pickle", "episode_length", "terminals_are_timeouts", "actions",
    "clip_actions",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class DatasetConfig:
    """The `dataset` section of a config."""

    # Recorded episodes: demonstrations to imitate, or data to learn from. A file, folder or glob.
    path: str | None = None
    # Leaves out faulty episodes and counts them, instead of refusing the dataset.
    skip_faulty: bool = False
    # Reads pickled files. They can run any code, so allow only those that you trust.
    allow_pickle: bool = False
    # The time limit in decisions, for a file that does not mark where it struck.
    episode_length: Count | None = None
    # Takes every ending for a time limit, for a file whose writer did not tell them apart.
    terminals_are_timeouts: bool = False
    # The units of the file's actions. By default, those that its format uses.
    actions: Literal["environment", "scaled"] | None = None
    # Clips actions that lie outside the environment's bounds, instead of refusing them.
    clip_actions: bool = False
    # Keeps one step in this many, from a random offset in each episode.
    subsample: Count = 1
    # Keeps the steps between these two fractions of each episode.
    span: tuple[Fraction, Fraction] = (0.0, 1.0)
    # The share of the episodes that BC validates on and never trains on.
    holdout: Fraction = 0.0
    # Without a path, the run first collects a dataset of this quality.
    collect: Quality | None = None
    # Episodes in that dataset.
    episodes: Batch = 10
    # The config that is trained to collect it.
    behaviour: str = "sac:cpu"
    # For meta-RL, the tasks that are collected. Each gets a run of that config, and those episodes.
    tasks: Annotated[int, Range(2, 10**4)] = 40
    # How many of the last tasks are held out. By default as the dataset says, or else half.
    held_out_tasks: Count | None = None

    def check(self) -> None:
        """Refuses an empty span."""
        if self.span[0] >= self.span[1]:
            raise UserError(f"dataset.span must rise, as in 0,0.5, and not be {self.span}")

    @property
    def is_given(self) -> bool:
        """Whether the run has a dataset."""
        return bool(self.path or self.collect)

    def unused(self) -> dict[str, str]:
        """The keys that would do nothing, and why."""
        reading = [f"dataset.{key}" for key in READING_KEYS]
        collecting = ("dataset.episodes", "dataset.behaviour", "dataset.tasks")
        if self.path:
            needless = (*collecting, *(["dataset.collect"] if self.collect else []))
            return dict.fromkeys(needless, "dataset.path is set")
        keys = dict.fromkeys(reading, "there is no dataset.path")
        if self.collect == "random":
            return keys | {"dataset.behaviour": "random actions need no training"}
        if self.collect in ("medium-replay", "replay"):
            return keys | {"dataset.episodes": f"{self.collect} is all that training has seen"}
        return keys | dict.fromkeys(
            () if self.collect else collecting, "dataset.collect is not set"
        )
