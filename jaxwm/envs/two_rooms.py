"""Two rooms with one door, as LeWorldModel's TwoRoom has them. Lengths are in pixels."""

from typing import Any, ClassVar

import gymnasium
import numpy as np

_SIDE, _BORDER = 224, 14
_RADIUS, _SPEED = 7, 5
_WALL, _HALF_WALL = 112, 5
_DOOR, _HALF_DOOR = 49, 14
# The centre passes within this of the door's middle, and otherwise stays this far from the wall's.
_OPENING, _CLEARANCE = _HALF_DOOR + 1.75, _HALF_WALL + _RADIUS
_LOW, _HIGH = _BORDER + _RADIUS, _SIDE - _BORDER - _RADIUS
# The collector's noise, and how near the door it turns to its target.
_NOISE, _AT_DOOR = 2.0, 10.5


class TwoRooms(gymnasium.Env):
    """A red dot that the action moves. Its state is its position, and nothing pays a reward."""

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 10}  # type: ignore[misc]
    observation_space = gymnasium.spaces.Box(0, _SIDE, (2,), np.float32)
    action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)
    goal_tolerance = 16.0

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self._rooms = np.full((_SIDE, _SIDE, 3), 255, np.uint8)
        self._rooms[:, _WALL - _HALF_WALL : _WALL + _HALF_WALL + 1] = 0
        self._rooms[_DOOR - _HALF_DOOR : _DOOR + _HALF_DOOR + 1] = 255
        for edge in slice(_BORDER - 4, _BORDER), slice(-_BORDER, 4 - _BORDER):
            self._rooms[edge] = self._rooms[:, edge] = 0

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position, self._target = self._free_place(), self._free_place()
        return self.position.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        x, y = (self.position + _SPEED * np.clip(action, -1, 1)).clip(_LOW, _HIGH)
        side = 1 if self.position[0] >= _WALL else -1
        if side * (x - _WALL) < _CLEARANCE and abs(y - _DOOR) > _OPENING:
            x = _WALL + side * (_CLEARANCE + 0.5)
        self.position = np.array([x, y])
        return self.position.astype(np.float32), 0.0, False, False, {}

    def render(self) -> Any:
        frame = self._rooms.copy()
        corner = np.maximum(self.position.astype(int) - 4 * _RADIUS, 0)
        columns, rows = (np.arange(x, min(x + 8 * _RADIUS + 1, _SIDE)) for x in corner)
        squares = (columns - self.position[0]) ** 2 + (rows[:, None] - self.position[1]) ** 2
        cover = np.exp(-squares / (2 * _RADIUS**2))[..., None]
        patch = frame[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        patch[:] = np.rint(patch + cover * (np.array([255, 0, 0]) - patch))
        return frame

    def goal_state(self) -> np.ndarray:
        """What a goal is judged by."""
        return self.position

    def scripted_action(self, rng: np.random.Generator) -> np.ndarray | None:
        """A noisy step towards a hidden target, through the door if need be. None once there."""
        way = self._target - self.position
        if np.linalg.norm(way) < self.goal_tolerance:
            return None
        to_door = np.array([_WALL, _DOOR]) - self.position
        is_beyond = (self._target[0] > _WALL) != (self.position[0] > _WALL)
        way = to_door if is_beyond and np.linalg.norm(to_door) > _AT_DOOR else way
        return np.clip(way / np.linalg.norm(way) + rng.normal(0, _NOISE, 2), -1, 1)

    def _free_place(self) -> np.ndarray:
        while abs((place := self.np_random.uniform(_LOW, _HIGH, 2))[0] - _WALL) <= _CLEARANCE:
            pass
        return place
