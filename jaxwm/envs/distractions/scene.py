"""Applies the distractions to a dm_control scene. They move at each step, and show at a render."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxwm.envs.config import EnvConfig
from jaxwm.envs.distractions import clips
from jaxwm.envs.distractions.camera import Camera
from jaxwm.envs.distractions.config import LEVELS
from jaxwm.errors import UserError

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
            self._clips = clips.find(self._config, env.split, side)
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
