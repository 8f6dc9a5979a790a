"""Applies the distractions to a dm_control scene. They move at each step, and show at a render."""

import contextlib
import functools
import importlib
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import imageio_ffmpeg
import numpy as np
from PIL import Image, ImageOps
from scipy.spatial.transform import Rotation

from jaxwm import files
from jaxwm.envs.config import LEVELS, DistractionConfig, EnvConfig, Split
from jaxwm.errors import UserError

# A camera that strays from its place, and keeps looking at the same point.

_UP = np.array([0.0, 0.0, 1.0])


class Camera:
    """A straying camera. Its pose is a radius, azimuth and polar angle, and a roll."""

    def __init__(
        self, home: np.ndarray, is_overhead: bool, scale: float, rng: np.random.Generator
    ) -> None:
        """Draws a pose near `home`, [3], the undisturbed position from the pose's origin."""
        self._scale = scale
        self._rng = rng
        self._is_overhead = is_overhead
        radius, azimuth, polar = _spherical(home)
        self._centre = np.array([radius, azimuth, polar, 0])
        reach = scale * np.pi / 2
        self.low = self._centre - [0.5 * scale * radius, reach, reach, reach]
        self.high = self._centre + np.array([1.5 * scale * radius, reach, reach, reach])
        if not is_overhead:  # It stays above the floor, and on its side of the scene.
            for axis, (low, high) in {1: (-np.pi, 0), 2: (0, np.pi / 2)}.items():
                self.low[axis] = max(self.low[axis], min(low, self._centre[axis]))
                self.high[axis] = min(self.high[axis], max(high, self._centre[axis]))
        self.pose = rng.uniform(self.low, self.high)
        direction = rng.normal(size=3)
        self._velocity = direction / np.linalg.norm(direction) * rng.uniform(0, 0.4 * scale)
        self._roll_rate = rng.uniform(-1, 1) * scale * np.pi / 50

    def advance(self) -> None:
        """One step of a random walk in its velocities."""
        unit = self._scale * self._centre[0] / 4
        velocity = self._velocity + self._rng.normal(0, 0.1 * unit, 3)
        velocity *= min(1, 0.4 * unit / np.linalg.norm(velocity))
        roll_rate = self._roll_rate + self._rng.normal(0, self._scale * np.pi / 300)
        roll_rate = np.clip(roll_rate, -self._scale * np.pi / 50, self._scale * np.pi / 50)

        before = self.pose
        radius, azimuth, polar = _spherical(_cartesian(before) + velocity)
        turn = (azimuth - self._centre[1] + np.pi) % (2 * np.pi) - np.pi
        if self._is_overhead and abs(turn) > np.pi / 2:  # It has passed over the pole.
            turn -= np.copysign(np.pi, turn)
            polar = -polar
        wanted = [radius, self._centre[1] + turn, polar, before[3] + roll_rate]
        self.pose = np.clip(wanted, self.low, self.high)
        self._velocity = _cartesian(self.pose) - _cartesian(before)
        self._roll_rate = self.pose[3] - before[3]

    def place(
        self, origin: np.ndarray, target: np.ndarray, axes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The camera's position, [3], and axes as columns, [3, 3], from its usual `axes`."""
        position = origin + _cartesian(self.pose)
        back = (position - target) / np.linalg.norm(position - target)
        if self._is_overhead:
            aimed = Rotation.align_vectors(back, axes[:, 2])[0].as_matrix() @ axes
        else:
            right = np.cross(_UP, back)
            right /= np.linalg.norm(right)
            aimed = np.column_stack([right, np.cross(back, right), back])
        return position, aimed @ Rotation.from_rotvec(self.pose[3] * _UP).as_matrix()


def _spherical(point: np.ndarray) -> tuple[float, float, float]:
    x, y, z = point
    return float(np.linalg.norm(point)), np.arctan2(y, x), np.arctan2(np.hypot(x, y), z)


def _cartesian(pose: np.ndarray) -> np.ndarray:
    radius, azimuth, polar, _ = pose
    flat = radius * np.sin(polar)
    return np.array([flat * np.cos(azimuth), flat * np.sin(azimuth), radius * np.cos(polar)])


# Background clips: from the user's folder, or generated.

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


def find_clips(config: DistractionConfig, split: Split, side: int) -> list[Callable[[], Clip]]:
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


# A frame shows under half of a face of the sky, so a larger texture would only upload more slowly.
_TEXELS_PER_PIXEL = 2.5
_FLOOR_ALPHAS = {"reacher": 0.0, "walker": 1.0, "cheetah": 1.0}
_USUAL_FLOOR_ALPHA = 0.3


class Scene:
    """A scene's distractions. Each kind has a random stream of its own, from the episode's seed."""

    def __init__(self, physics: Any, env: EnvConfig) -> None:
        self._mujoco = importlib.import_module("mujoco")
        self._physics = physics
        self._config = env.distraction
        self._camera_id = env.camera_id
        self._scale = LEVELS[self._config.difficulty].scale
        model = physics.model
        original = model.mat_rgba[:, :3]
        self._colour_limits = [np.clip(original + x, 0, 1) for x in (-self._scale, self._scale)]
        self.camera: Camera | None = None
        self._uploaded: tuple[int, int] | None = None
        if self._config.camera and self._scale:
            self._require_free_camera()
        if self._config.background:
            skies = np.flatnonzero(model.tex_type == int(self._mujoco.mjtTexture.mjTEXTURE_SKYBOX))
            if not skies.size:
                raise UserError("this task has no sky, so env.distraction.background must be false")
            self._sky = sky = int(skies[0])
            side = min(round(_TEXELS_PER_PIXEL * env.image_size), int(model.tex_width[sky]))
            model.tex_width[sky] = model.tex_height[sky] = side  # A square shows on all six faces.
            self._clips = find_clips(self._config, env.split, side)
            material = self._mujoco.mjtObj.mjOBJ_MATERIAL
            if (floor := self._mujoco.mj_name2id(model.ptr, material, "grid")) >= 0:
                domain = env.task.partition("-")[0]
                model.mat_rgba[floor, 3] = _FLOOR_ALPHAS.get(domain, _USUAL_FLOOR_ALPHA)

    def reset(self, seed: int) -> None:
        """Draws an episode's distractions. The physics must have been reset."""
        for_camera, self._for_colours, for_clip = np.random.default_rng(seed).spawn(3)
        if self._config.camera and self._scale:
            origin, self._target, axes = self._undisturbed()
            home = self._physics.data.cam_xpos[self._camera_id] - origin
            self.camera = Camera(home, axes[2, 2] > 0.99, self._scale, for_camera)
        if self._config.colour:
            self._physics.model.mat_rgba[:, :3] = self._for_colours.uniform(*self._colour_limits)
        if self._config.background:
            self._clip_number = int(for_clip.integers(len(self._clips)))
            self._clip = self._clips[self._clip_number]()
            # A position on a loop that runs to the clip's end and back gives a direction too.
            self._position = int(for_clip.integers(2 * self._clip.length))

    def advance(self) -> None:
        """Moves the distractions on by one simulator step."""
        if not self._config.dynamic:
            return
        if self.camera:
            self.camera.advance()
        if self._config.colour:
            colours = self._physics.model.mat_rgba[:, :3]
            moved = colours + self._for_colours.normal(0, 0.03 * self._scale, colours.shape)
            colours[:] = np.clip(moved, *self._colour_limits)
        if self._config.background:
            self._position += 1

    @property
    def shown(self) -> tuple[int, int]:
        """The numbers of the background's clip and frame."""
        last = self._clip.length - 1
        return self._clip_number, last - abs(self._position % max(2 * last, 1) - last)

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        """A block in which renders see the distractions."""
        if self._config.background and self._uploaded != self.shown:
            self._upload(self._clip.frame(self.shown[1]))
            self._uploaded = self.shown
        position = self._physics.data.cam_xpos[self._camera_id]
        axes = self._physics.data.cam_xmat[self._camera_id].reshape(3, 3)
        before = position.copy(), axes.copy()
        if self.camera:
            origin, target, usual_axes = self._undisturbed()
            target = target if self._tracks else self._target
            position[:], axes[:] = self.camera.place(origin, target, usual_axes)
        try:
            yield
        finally:
            position[:], axes[:] = before

    @property
    def _tracks(self) -> bool:
        fixed = int(self._mujoco.mjtCamLight.mjCAMLIGHT_FIXED)
        return self._physics.model.cam_mode[self._camera_id] != fixed

    def _require_free_camera(self) -> None:
        model = self._physics.model
        modes = self._mujoco.mjtCamLight
        is_mounted = not self._tracks and model.cam_bodyid[self._camera_id]
        if is_mounted or model.cam_mode[self._camera_id] >= int(modes.mjCAMLIGHT_TARGETBODY):
            raise UserError(
                f"camera {self._camera_id} turns with a body, so it cannot stray; choose another "
                "env.camera, or set env.distraction.camera=false"
            )

    def _undisturbed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The origin that the camera moves around, the point that it looks at, and its axes."""
        data = self._physics.data
        position = data.cam_xpos[self._camera_id]
        body = data.subtree_com[1]
        axes = data.cam_xmat[self._camera_id].reshape(3, 3).copy()
        target = position - axes[:, 2] * np.linalg.norm(body - position)
        return body.copy() if self._tracks else np.zeros(3), target, axes

    def _upload(self, frame: np.ndarray) -> None:
        model = self._physics.model
        contexts = self._physics.contexts
        model.tex_data[model.tex_adr[self._sky] :][: frame.size] = frame.ravel()
        with contexts.gl.make_current() as context:
            context.call(self._mujoco.mjr_uploadTexture, model.ptr, contexts.mujoco.ptr, self._sky)
