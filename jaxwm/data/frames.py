"""Shrinks a dataset's frames while it is read."""

import numpy as np
from PIL import Image


def is_larger(shape: tuple[int, ...], dtype: np.dtype, side: int) -> bool:
    """Whether an array is frames, [N, H, W, C] with up to four channels, of a larger side."""
    return dtype == np.uint8 and len(shape) == 4 and shape[3] <= 4 and max(shape[1:3]) > side


def shrunk(array: np.ndarray, side: int) -> np.ndarray:
    """Frames as [N, side, side, C], by the means that rendering takes. Others stay as they are."""
    if not is_larger(array.shape, array.dtype, side):
        return array
    small = np.empty((len(array), side, side, array.shape[3]), np.uint8)
    # Pillow would take a second or a fourth channel for transparency.
    channels = [np.s_[:]] if array.shape[3] == 3 else range(array.shape[3])
    for frame, out in zip(array, small, strict=True):
        for own in channels:
            image = Image.fromarray(frame[..., own])
            out[..., own] = np.asarray(image.resize((side, side), Image.Resampling.BOX))
    return small
