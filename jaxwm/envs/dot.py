"""A dot to steer to the centre, among distractions. NumPy draws it, so steps cost little."""

import gymnasium
import numpy as np

_STEPS = 50
_SPEED = 0.15
_BLOBS = 6
# In pixels. The dot stays inside every crop of 32.
_SIDE = 36
_REACH = 11.5
_RADII = np.array([4.0] * _BLOBS + [2.5])  # Of the blobs, and then of the dot.


class Dot(gymnasium.Env):
    """A white dot in [-1, 1]^2, on a new texture in each episode, beside blobs that jump about."""

    observation_space = gymnasium.spaces.Box(0, 255, (_SIDE, _SIDE, 3), np.uint8)
    action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self) -> None:
        pixels = np.arange(_SIDE, dtype=np.float32) - (_SIDE - 1) / 2
        self._grid = np.stack(np.meshgrid(pixels, pixels), -1)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        rng = self.np_random
        self._steps = 0
        self.position = rng.uniform(-1, 1, 2)
        waves = np.sin(self._grid @ rng.normal(0, 0.15, (2, 4)) + rng.uniform(0, 2 * np.pi, 4))
        self._texture = np.clip(rng.uniform(50, 130, 3) + waves @ rng.normal(0, 20, (4, 3)), 0, 180)
        # Each lacks one channel, so none is white.
        self._colours = rng.uniform(80, 255, (_BLOBS, 3))
        self._colours[np.arange(_BLOBS), np.arange(_BLOBS) % 3] = 0
        return self._draw(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.position = np.clip(self.position + _SPEED * action, -1, 1)
        self._steps += 1
        reward = float(np.exp(-4 * self.position @ self.position))
        return self._draw(), reward, False, self._steps == _STEPS, {}

    def straight_to_centre(self) -> np.ndarray:
        """The best action, which heads straight for the centre."""
        return np.clip(-self.position / _SPEED, -1, 1).astype(np.float32)

    def _draw(self) -> np.ndarray:
        self.blobs = self.np_random.uniform(-1, 1, (_BLOBS, 2))
        centres = _REACH * np.vstack([self.blobs, self.position])
        distances = np.linalg.norm(self._grid - centres[:, None, None], axis=-1)
        covers = np.clip(_RADII[:, None, None] + 0.5 - distances, 0, 1)
        frame = self._texture
        for cover, colour in zip(covers, (*self._colours, 255), strict=True):
            frame = frame + cover[..., None] * (colour - frame)
        return frame.round().astype(np.uint8)
