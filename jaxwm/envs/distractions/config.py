"""The `env.distraction` section of a config."""

import dataclasses
from typing import Annotated, Literal, NamedTuple

from jaxwm.errors import UserError
from jaxwm.key_rules import PATH, Needs

Split = Literal["train", "val"]


class Level(NamedTuple):
    """How far camera and colours may stray, and how many clips each split uses. None is all."""

    scale: float
    train: int | None
    val: int | None


LEVELS = {
    "easy": Level(0.1, 4, 4),
    "medium": Level(0.2, 8, 8),
    "hard": Level(0.3, None, None),
    "hard_bg": Level(0, None, None),
    "pse": Level(0, 2, None),
}

_IF_ON = Needs("difficulty", none_of=("none",))
_IF_MOVING = Needs("difficulty", one_of=tuple(name for name in LEVELS if LEVELS[name].scale))


@dataclasses.dataclass(frozen=True)
class DistractionConfig:
    """What changes in a dm_control task's frames, and never in its physics."""

    # The level of the Distracting Control Suite. `hard_bg` and `pse` change only the background.
    difficulty: Literal["none", "easy", "medium", "hard", "hard_bg", "pse"] = "none"
    # Distractions change at every simulator step. Otherwise they are drawn at each reset, and held.
    dynamic: Annotated[bool, _IF_ON] = True
    # Distracts by moving and rolling the camera.
    camera: Annotated[bool, _IF_MOVING] = True
    # Distracts by shifting the colours of materials.
    colour: Annotated[bool, _IF_MOVING] = True
    # Distracts by playing a video clip in place of the sky.
    background: Annotated[bool, _IF_ON] = True
    # Background clips: the DAVIS 2017 folder, or one with `train` and `val`. By default, generated.
    clips: Annotated[str | None, _IF_ON, Needs("background"), PATH] = None
    # The split of the background clips that evaluations use.
    evaluate_on: Annotated[Split, _IF_ON, Needs("background")] = "val"
    # Adds the undistracted frame as `clean_image`, a target for CoRe's decoder.
    paired: bool = False

    @property
    def is_on(self) -> bool:
        """Whether there is any distraction."""
        return self.difficulty != "none"

    def check(self) -> None:
        """Refuses a difficulty with all of its parts turned off."""
        moves = self.is_on and LEVELS[self.difficulty].scale and (self.camera or self.colour)
        if self.is_on and not (moves or self.background):
            raise UserError(f"nothing is left of the {self.difficulty} env.distraction")
