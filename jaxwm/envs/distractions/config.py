"""The `env.distraction` section of a config."""

import dataclasses
from typing import Literal, NamedTuple

from jaxwm.errors import UserError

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


@dataclasses.dataclass(frozen=True)
class DistractionConfig:
    """What changes in a dm_control task's frames, and never in its physics."""

    # `hard_bg` and `pse` change only the background.
    difficulty: Literal["none", "easy", "medium", "hard", "hard_bg", "pse"] = "none"
    # They change at every simulator step. Otherwise they are drawn at each reset, and held.
    dynamic: bool = True
    # Moves and rolls the camera.
    camera: bool = True
    # Shifts the colours of materials.
    colour: bool = True
    # Plays a clip in place of the sky.
    background: bool = True
    # The DAVIS 2017 folder, or one with `train` and `val` inside. By default, generated clips.
    clips: str | None = None
    # The clips that evaluations use.
    evaluate_on: Split = "val"
    # Adds the undistracted frame as `clean_image`, a target for CoRe's decoder.
    paired: bool = False

    @property
    def is_on(self) -> bool:
        """Whether there is any."""
        return self.difficulty != "none"

    def check(self) -> None:
        """Refuses a difficulty with all of its parts turned off."""
        if self.is_on and not self.background:
            moves = LEVELS[self.difficulty].scale and (self.camera or self.colour)
            if not moves:
                raise UserError(f"nothing is left of the {self.difficulty} env.distraction")

    def unused(self) -> dict[str, str]:
        """The keys that would do nothing, and why."""
        of_clips = ["clips", "evaluate_on"]
        if not self.is_on:
            keys = ["dynamic", "camera", "colour", "background", *of_clips]
            return {f"env.distraction.{key}": "its difficulty is none" for key in keys}
        unused = dict.fromkeys(of_clips * (not self.background), "the background is off")
        if not LEVELS[self.difficulty].scale:
            unused |= dict.fromkeys(("camera", "colour"), f"{self.difficulty} has only backgrounds")
        return {f"env.distraction.{key}": reason for key, reason in unused.items()}
