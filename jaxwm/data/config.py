"""Which recorded episodes a run uses."""

import dataclasses
from typing import Annotated, Literal

from jaxwm.errors import UserError
from jaxwm.settings import (
    FOR_IMAGES,
    FOR_META_RL,
    PATH,
    RESUMABLE,
    Batch,
    Count,
    Fraction,
    Needs,
    Range,
)

Quality = Literal["random", "scripted", "medium", "medium-replay", "replay", "expert"]
#: The qualities for which no policy is trained.
UNTRAINED = ("random", "scripted")

_FOR_FILES = Needs("path")
_FOR_SELECTING = Needs("agent.keeps_dataset", "this agent puts the whole dataset in its replay")
_FOR_HOLDING_OUT = Needs("run.can_hold_out", "this agent puts the whole dataset in its replay")
_FOR_LOGS = Needs("outputs", "no dataset.outputs are named")
_WITHOUT_ENV = Needs("run.env.exists", "the run is scored in its environment", one_of=(False,))
_FOR_MAKING = Needs("is_collected", "the run collects no dataset")
_FOR_NEW_EPISODES = Needs("collect", none_of=("medium-replay", "replay"))


@dataclasses.dataclass(frozen=True)
class DatasetConfig:
    """The `dataset` section of a config."""

    # Recorded episodes: demonstrations to imitate, or data to learn from. A file, folder or glob.
    path: Annotated[str | None, PATH] = None
    # Further tables of the same log: its later rows, or other columns, which are joined by time.
    more_paths: Annotated[tuple[str, ...], PATH, _FOR_LOGS] = ()
    # The columns of a log that are set, by name or by number from 1.
    inputs: Annotated[tuple[str, ...], _FOR_FILES] = ()
    # The columns of a log that are predicted.
    outputs: Annotated[tuple[str, ...], _FOR_FILES] = ()
    # The columns of a log that act on it and are measured, but cannot be set.
    disturbances: Annotated[tuple[str, ...], _FOR_FILES] = ()
    # The column of a log that holds the reward of its row's inputs, if it has one.
    reward: Annotated[str | None, _FOR_FILES] = None
    # The column with a log's clock, or those of its date and its time. By default, one with a name
    # such as `Time`. `rows` takes the rows for evenly spaced.
    time: Annotated[tuple[str, ...], _FOR_FILES] = ()
    # The column that tells a log's runs apart. By default, one with a name such as `episode`.
    episode: Annotated[str | None, _FOR_FILES] = None
    # For a run with no environment: the data on which its predictions are scored.
    test: Annotated[tuple[str, ...], PATH, _WITHOUT_ENV] = ()
    # Shrinks larger frames to this side as they are read. It also makes the readers of LeRobot's
    # and stable-worldmodel's files take the cameras, and nothing else, for the observation.
    image_size: Annotated[Annotated[int, Range(8, 1024)] | None, _FOR_FILES, FOR_IMAGES] = None
    # Leaves out faulty episodes and counts them, instead of refusing the dataset.
    skip_faulty: Annotated[bool, _FOR_FILES] = False
    # Reads pickled datasets. They can run any code, so allow only those that you trust.
    allow_pickle: Annotated[bool, _FOR_FILES] = False
    # The time limit in decisions, for a file that does not mark where it struck.
    episode_length: Annotated[Count | None, _FOR_FILES] = None
    # Takes every ending for a time limit, for a file whose writer did not tell them apart.
    terminals_are_timeouts: Annotated[bool, _FOR_FILES] = False
    # The simulator steps in each of its steps, for a file that does not say. By default it is
    # inferred from the episodes' length.
    action_repeat: Annotated[Count | None, _FOR_FILES] = None
    # Refuses a dataset whose task, options, scene or endings are not the environment's. Turn it off
    # to learn from another task on purpose.
    strict: Annotated[bool, _FOR_FILES, RESUMABLE] = True
    # The units of the dataset's actions. By default, those that its format uses.
    actions: Annotated[Literal["environment", "scaled"] | None, _FOR_FILES] = None
    # Clips actions that lie outside the environment's bounds, instead of refusing them.
    clip_actions: Annotated[bool, _FOR_FILES] = False
    # Keeps one step in this many, from a random offset in each episode.
    subsample: Annotated[Count, _FOR_SELECTING] = 1
    # Keeps the steps between these two fractions of each episode.
    span: Annotated[tuple[Fraction, Fraction], _FOR_SELECTING] = (0.0, 1.0)
    # The share of the episodes that BC validates on and never trains on. With no environment, the
    # share of the last rows on which predictions are scored: by default 0.2, or 0 beside a test.
    holdout: Annotated[Fraction, _FOR_HOLDING_OUT] = 0.0
    # Without `dataset.path`, the run first collects a dataset of this quality. `scripted` takes
    # the actions of the environment's method `scripted_action`.
    collect: Annotated[Quality | None, Needs("has_one_source", "dataset.path is set")] = None
    # Episodes in the dataset that `dataset.collect` makes.
    episodes: Annotated[Batch, _FOR_MAKING, _FOR_NEW_EPISODES] = 10
    # The config that is trained as the behaviour policy for `dataset.collect`.
    behaviour: Annotated[str, _FOR_MAKING, Needs("collect", none_of=UNTRAINED)] = "sac:cpu"
    # Tasks collected for meta-RL, each with a run of `dataset.behaviour` and `dataset.episodes`.
    tasks: Annotated[int, Range(2, 10**4), _FOR_MAKING, FOR_META_RL] = 40
    # How many of the last tasks meta-RL holds out. By default as the dataset says, or else half.
    held_out_tasks: Annotated[Count | None, FOR_META_RL] = None

    def check(self) -> None:
        """Refuses an empty span, and columns that make no log."""
        names = self.value_columns
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise UserError(f"the column {twice!r} is named twice; each has one role")
        if self.span[0] >= self.span[1]:
            raise UserError(f"dataset.span must rise, as in 0,0.5, and not be {self.span}")

    @property
    def value_columns(self) -> list[str]:
        """The columns of a log that a model learns from."""
        return [*self.outputs, *self.inputs, *self.disturbances, *filter(None, [self.reward])]

    @property
    def is_given(self) -> bool:
        """Whether the run has a dataset."""
        return bool(self.path or self.collect)

    @property
    def is_collected(self) -> bool:
        """Whether the run makes its own dataset."""
        return bool(self.collect and not self.path)

    @property
    def has_one_source(self) -> bool:
        """Whether at most one of `path` and `collect` is set."""
        return not (self.path and self.collect)
