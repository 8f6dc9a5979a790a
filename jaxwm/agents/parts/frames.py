"""How frames are cropped and shifted, for the model-free agents and CoRe alike."""

import dataclasses
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from jaxwm.envs.config import EnvConfig
from jaxwm.maths import images
from jaxwm.settings import NoneOrSeveral, Range, Several

# 84 of 100 pixels, as in RAD (Laskin et al. 2020).
_PUBLISHED_CROP = 0.84
# DrQ's shift (Kostrikov et al. 2021). A small frame is usually a board, where each cell has its
# own meaning, and is not shifted.
_MAX_SHIFT, _PIXELS_PER_SHIFT, _MIN_SHIFTED_SIDE = 4, 16, 32


@dataclasses.dataclass(frozen=True)
class CropConfig:
    """Acting takes the centre of a frame, and training a window at a random offset."""

    # Frames of each camera that are stacked.
    frames: Several = 1
    # The share of a frame's height and width that is kept. By default all of it, but 0.84 of a
    # dm_control frame.
    crop: Annotated[float, Range(0.5, 1)] | None = None
    # Trains on windows at random offsets.
    random_crop: bool = True
    # Pixels by which the edges are repeated before a random window is taken. By default up to 4
    # around an uncropped frame of at least 32x32, and none for dm_control.
    padding: NoneOrSeveral | None = None

    def defaults_for(self, env: EnvConfig, section: str, edges_key: str) -> dict[str, Any]:
        """The published crop where frames have a margin for it. Elsewhere every pixel counts."""
        crop = self.crop or (_PUBLISHED_CROP if env.has_margin else 1.0)
        defaults: dict[str, Any] = {f"{section}.crop": crop, edges_key: crop == 1}
        if env.has_margin or crop < 1:
            defaults[f"{section}.padding"] = 0
        return defaults

    @property
    def has_room(self) -> bool:
        """Whether a window can move."""
        return (self.crop or 1) < 1 or self.padding != 0

    def size(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The window's height and width, for frames of [..., H, W, C]."""
        return tuple(round((self.crop or 1) * side) for side in shape[-3:-1])

    def shift(self, shape: tuple[int, ...]) -> int:
        """`padding`, or its default for frames of [..., H, W, C]."""
        side = min(shape[-3:-1])
        usual = min(side // _PIXELS_PER_SHIFT, _MAX_SHIFT) if side >= _MIN_SHIFTED_SIDE else 0
        return usual if self.padding is None else self.padding

    def window(self, frames: jax.Array, key: jax.Array | None) -> jax.Array:
        """[B, ..., H, W, C] to [B, ..., *size, C]. With a `key`, as in training, at B offsets."""
        size = self.size(frames.shape)
        if key is None or not self.random_crop:
            return images.crop(frames, size, None)
        edges = [(self.shift(frames.shape),) * 2] * 2
        padded = jnp.pad(frames, [*[(0, 0)] * (frames.ndim - 3), *edges, (0, 0)], mode="edge")
        return images.crop(padded, size, key)

    def describe(self, shape: tuple[int, ...]) -> str:
        """What the networks see of a frame, [H, W, C]."""
        size, shift = self.size(shape), self.shift(shape)
        notes = [str((*size, shape[2] * self.frames))]
        if size != shape[:2]:
            notes.append(f"cropped from {shape[0]}x{shape[1]}")
        if self.frames > 1:
            notes.append(f"{self.frames} frames stacked")
        if self.random_crop and shift:
            notes.append(f"shifted by up to {shift} in training")
        return ", ".join(notes)
