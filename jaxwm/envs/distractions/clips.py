"""Background clips: from the user's folder, or generated."""

import functools
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import imageio_ffmpeg
import numpy as np
from PIL import Image, ImageOps

from jaxwm import files
from jaxwm.envs.distractions.config import LEVELS, DistractionConfig, Split
from jaxwm.errors import UserError

_IMAGES = {".jpg", ".jpeg", ".png", ".bmp", ".webp"}
_VIDEOS = {".mp4", ".avi", ".mov", ".mkv", ".webm", ".gif"}
# A video file is decoded into memory.
MAX_VIDEO_FRAMES = 1000
# As in DAVIS 2017.
_GENERATED_CLIPS = {"train": 60, "val": 30}
_GENERATED_FRAMES = 70


class Clip(NamedTuple):
    """A background video, whose `frame(number)` is uint8 [side, side, 3]."""

    length: int
    frame: Callable[[int], np.ndarray]


def find(config: DistractionConfig, split: Split, side: int) -> list[Callable[[], Clip]]:
    """An opener for each clip that the difficulty uses."""
    wanted = getattr(LEVELS[config.difficulty], split)
    if not config.clips:
        numbers = range(wanted or _GENERATED_CLIPS[split])
        return [functools.partial(_generated, (split == "val", n), side) for n in numbers]
    root = Path(config.clips).expanduser()
    found = {name: _paths(root, name) for name in _GENERATED_CLIPS}
    held_out = {_sample(path): path for path in found["val"]}
    for path in found["train"]:
        if other := held_out.get(_sample(path)):
            raise UserError(f"{path} and {other} are one clip, which is in both train and val")
    for name, paths in found.items():
        if len(paths) < (needed := getattr(LEVELS[config.difficulty], name) or 1):
            raise UserError(
                f"{root} has {len(paths)} {name} clips, and {config.difficulty} needs {needed}"
            )
    return [functools.partial(_open, path, side) for path in found[split][:wanted]]


def _paths(root: Path, split: str) -> list[Path]:
    if (names := root / "ImageSets/2017" / f"{split}.txt").is_file():
        listed = sorted(names.read_text(encoding="utf-8-sig").split())
        paths = [root / "JPEGImages/480p" / name for name in listed]
    elif (root / split).is_dir():
        kinds = _IMAGES | _VIDEOS
        paths = [x for x in _visible(root / split) if x.is_dir() or x.suffix.lower() in kinds]
    else:
        raise UserError(
            f"env.distraction.clips: {root} has neither ImageSets/2017/{split}.txt, as DAVIS does, "
            f"nor a folder {split}"
        )
    if empty := next((path for path in paths if not _files(path)), None):
        raise UserError(f"the clip {empty} has no frames")
    return paths


def _visible(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*"), key=files.by_number)


def _files(clip: Path) -> Sequence[Path]:
    return [clip] if clip.is_file() else [x for x in _visible(clip) if x.suffix.lower() in _IMAGES]


def _sample(path: Path) -> tuple[int, bytes]:
    """A clip's length and middle frame. This also finds a faulty video before training does."""
    clip = _open(path, 16)
    return clip.length, clip.frame(clip.length // 2).tobytes()


@functools.lru_cache(4)
def _open(path: Path, side: int) -> Clip:
    if path.is_file() and path.suffix.lower() in _VIDEOS:
        frames = _decode(path, side)
        return Clip(len(frames), frames.__getitem__)
    paths = _files(path)
    return Clip(len(paths), lambda number: _read(paths[number], side))


def _read(path: Path, side: int) -> np.ndarray:
    try:
        with Image.open(path) as image:
            if image.mode.startswith(("I", "F")):
                raise UserError(f"{path} has more than 8 bits of grey; save it with 8")
            upright = ImageOps.exif_transpose(image).convert("RGB")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error}") from error
    return np.asarray(upright.resize((side, side), Image.Resampling.BILINEAR))


def _decode(path: Path, side: int) -> np.ndarray:
    options = f"-frames:v {MAX_VIDEO_FRAMES + 1} -s {side}x{side} -pix_fmt rgb24 -f rawvideo -"
    ffmpeg = imageio_ffmpeg.get_ffmpeg_exe()
    command = [ffmpeg, "-v", "error", "-i", path.resolve(), *options.split()]
    result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    if result.returncode or not result.stdout:
        cause = " ".join(result.stderr.decode(errors="replace").split())
        raise UserError(f"cannot read {path}: {cause}")
    frames = np.frombuffer(result.stdout, np.uint8).reshape(-1, side, side, 3)
    if len(frames) > MAX_VIDEO_FRAMES:
        raise UserError(f"{path} has over {MAX_VIDEO_FRAMES} frames; cut it, or save it as images")
    return frames


def _generated(identity: tuple[int, int], side: int) -> Clip:
    """A generated clip: discs that drift over travelling waves of colour."""
    rng = np.random.default_rng([int(x) for x in identity])
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 96, dtype=np.float32)] * 2), -1)
    base = rng.uniform(60, 190, 3)
    tints = rng.normal(0, 35, (6, 3))
    phases = grid @ rng.normal(0, 14, (2, 6))
    rates = rng.normal(0, 0.15, 6)
    starts = rng.random((24, 2))
    velocities = rng.normal(0, 0.006, (24, 2))
    radii = rng.uniform(0.02, 0.07, 24)
    colours = rng.uniform(0, 255, (24, 3))

    def frame(number: int) -> np.ndarray:
        pixels = base + np.sin(phases + rates * number) @ tints
        centres = (starts + velocities * number) % 1
        for centre, radius, colour in zip(centres, radii, colours, strict=True):
            left, top = np.maximum(((centre - radius) * 95).astype(int), 0)
            patch = np.s_[top : top + 16, left : left + 16]
            pixels[patch][((grid[patch] - centre) ** 2).sum(-1) < radius**2] = colour
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))

    return Clip(_GENERATED_FRAMES, frame)
