"""What an agent's `report` is given, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from jaxwm.data.draws import Draw
from jaxwm.data.rows import Rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Evaluation(NamedTuple):
    """The episodes of one evaluation, each [T, ...], and the means to examine them."""

    scored: Sequence[Rows]  # In training, all of them if the agent `scores_episodes`.
    shown: Sequence[Rows]  # The first few, for pictures.
    extras: Sequence[Sequence[Mapping[str, np.ndarray]]]  # Of each decision in those.
    windows: Draw | None  # The batch of an agent that learns from windows alone.
    training_batch: Callable[[], Rows | None]  # One such batch, [B, T, ...], if there is one.
    # Plays other actions from the start of the first episode, if the environment allows it.
    replay: Callable[[Sequence[np.ndarray]], Rows] | None
    compile: Callable[[Callable], Callable]  # `jax.jit`, kept from one evaluation to the next.
    context: int  # These three are the config's `report` keys.
    plan_step: int
    frames: bool


class Video(NamedTuple):
    """Rows of clips, each uint8 [T, H, W, C], that play side by side."""

    clips: Sequence[Sequence[np.ndarray]]
    titles: Sequence[str] = ()  # Of the rows.
    fps: int = 30
    still: Literal["strip", "middle"] | None = None  # The frames that also make one PNG file.
    saves_frames: bool = False


class Traces(NamedTuple):
    """For each title, a real and a predicted value, both [T], by decision from `first`."""

    pairs: Mapping[str, tuple[np.ndarray, np.ndarray]]
    first: int = 0


class Histograms(NamedTuple):
    """For each title, values of any shape. NaN is left out."""

    samples: Mapping[str, np.ndarray]


# By name: a number, which becomes the metric `eval/<name>`, or a function that makes a picture.
# That is called only if pictures are wanted, and one that fails leaves the others.
Report = dict[str, float | Callable[[], "Video | Traces | Histograms | Figure | None"]]
