"""Lays frames out side by side, and writes them as MP4 and PNG."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import imageio_ffmpeg
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from jaxwm import files

# Small frames are enlarged to about this height, since players blur when they scale.
_SHOWN_HEIGHT = 128
# A video is built in memory, so it shows only this much of a longer episode.
MAX_FRAMES = 1001
FPS = 30
_TITLE_WIDTH = 72
_CAPTION_WIDTH = 256
_LINE_HEIGHT = 14
_MAX_LINES = 24


def as_rgb(frames: np.ndarray) -> np.ndarray:
    """uint8 [T, H, W, C] as enlarged RGB: the last three channels, or the last one in grey."""
    rgb = frames[..., -3:] if frames.shape[-1] % 3 == 0 else frames[..., -1:].repeat(3, -1)
    scale = max(1, _SHOWN_HEIGHT // frames.shape[1])
    return rgb.repeat(scale, 1).repeat(scale, 2)


def grid(rows: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """Tiles clips, each [T, H, W, 3], into one. A short clip holds its last frame."""
    largest = np.max([clip.shape for row in rows for clip in row], axis=0)
    length, height, width = np.add(largest[:3], (0, 2, 2))  # A cell has a border of one pixel.
    canvas = np.full((length, len(rows) * height, max(map(len, rows)) * width, 3), 255, np.uint8)
    for i, row in enumerate(rows):
        for j, clip in enumerate(row):
            cell = canvas[:, i * height + 1 :, j * width + 1 :][:, :, : clip.shape[2]]
            cell[:, : clip.shape[1]] = clip[np.minimum(np.arange(length), len(clip) - 1)]
    return canvas


def titled_grid(rows: Sequence[tuple[str, Sequence[np.ndarray]]]) -> np.ndarray:
    """`grid`, with each row's title on its left."""
    tiles = grid([clips for _, clips in rows])
    length, height, _, _ = tiles.shape
    margin = Image.new("RGB", (_TITLE_WIDTH, height), "white")
    font = ImageFont.load_default(13)
    for index, (title, _) in enumerate(rows):
        middle = (index + 0.5) * height / len(rows)
        ImageDraw.Draw(margin).text((4, middle), title, "black", font, anchor="lm")
    return np.concatenate([np.asarray(margin)[None].repeat(length, 0), tiles], 2)


def captioned(
    frames: Sequence[np.ndarray], captions: Sequence[Mapping[str, float]]
) -> list[np.ndarray]:
    """Puts each frame, [H, W, 3], above a black panel with a line for each name of any caption."""
    names = list(dict.fromkeys(name for caption in captions for name in caption))[:_MAX_LINES]
    height, width, _ = frames[0].shape
    font = ImageFont.load_default(_LINE_HEIGHT - 3)
    size = max(width, _CAPTION_WIDTH), height + _LINE_HEIGHT * len(names) + 8
    tops = {name: height + 4 + _LINE_HEIGHT * line for line, name in enumerate(names)}
    panel = Image.new("RGB", size)
    result = []
    for name, top in tops.items():
        ImageDraw.Draw(panel).text((6, top), " ".join(name.split())[:32], "silver", font)
    for frame, caption in zip(frames, captions, strict=True):
        image = panel.copy()
        image.paste(Image.fromarray(frame), ((size[0] - width) // 2, 0))
        for name in tops.keys() & caption.keys():
            text = f"{caption[name]:.5g}"
            ImageDraw.Draw(image).text((size[0] - 6, tops[name]), text, "white", font, anchor="ra")
        result.append(np.asarray(image))
    return result


def write_video(path: Path, frames: Sequence[np.ndarray] | np.ndarray, fps: int = FPS) -> None:
    """Writes RGB frames, each [H, W, 3], as H.264."""
    height, width, _ = frames[0].shape
    partial = path.with_name(f".{path.name}.partial")
    # imageio's own writer forks Python, which can deadlock beside JAX's threads.
    command = [
        imageio_ffmpeg.get_ffmpeg_exe(),
        *f"-y -v error -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {fps} -i -".split(),
        *("-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-pix_fmt", "yuv420p", "-preset", "veryfast"),
        *("-f", "mp4", str(partial.resolve())),
    ]
    pixels = np.asarray(frames).tobytes()
    result = subprocess.run(command, input=pixels, capture_output=True, start_new_session=True)
    if result.returncode:
        partial.unlink(missing_ok=True)
        said = result.stderr.decode(errors="replace")
        raise OSError(f"ffmpeg exited with {result.returncode}: {said}")
    partial.replace(path)


def write_frames(folder: Path, frames: np.ndarray) -> None:
    """Writes [T, H, W, 3] as numbered PNG files."""
    folder.mkdir(exist_ok=True)
    for number, frame in enumerate(frames):
        _write_png(folder / f"{number:04d}.png", frame)


def write_strip(path: Path, frames: np.ndarray, count: int = 13) -> None:
    """Writes up to `count` evenly spaced frames of [T, H, W, 3], left to right, as one PNG."""
    chosen = np.unique(np.linspace(0, len(frames) - 1, count).round().astype(int))
    _write_png(path, np.concatenate(frames[chosen], axis=1))


def _write_png(path: Path, frame: np.ndarray) -> None:
    with files.replacing(path) as file:
        Image.fromarray(frame).save(file, "png")
