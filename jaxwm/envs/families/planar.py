"""Point robots and a grid world, as in CORRO (Yuan and Lu 2022). Each observes its position."""

import itertools
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from jaxwm.envs.families import BOARD, PLANE
from jaxwm.errors import UserError

Result = tuple[np.ndarray, float, bool, bool, dict[str, bool]]

_FRAME = 256
_SIDE = 5
_START_CORNER = 2
_MOVES = (0, 0), (0, 1), (1, 0), (0, -1), (-1, 0)


class _Planar(gymnasium.Env):
    """An agent in the plane, which starts at the origin. Both axes of its frames span `view`."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    view: tuple[float, float]
    goal_radius: float

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self._position = np.zeros(2)
        self._goal = np.zeros(2)
        self._walls: list[tuple[int, int]] = []

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._position = np.zeros(2)
        return self._position.astype(np.float32), {}

    def render(self) -> Any:
        low, high = self.view

        def box(centre: ArrayLike, radius: float) -> list[float]:
            corners = np.concatenate([np.subtract(centre, radius), np.add(centre, radius)])
            return list(_FRAME * (corners - low) / (high - low))

        image = Image.new("RGB", (_FRAME, _FRAME), "white")
        pen = ImageDraw.Draw(image)
        for cell in self._walls:
            pen.rectangle(box(cell, 0.5), "gray")
        pen.ellipse(box(self._goal, self.goal_radius), "lightgreen")
        pen.ellipse(box(self._position, (high - low) / 50), "black")
        return np.asarray(image)[::-1]


class PointRobot(_Planar):
    """A point whose task is a goal on the upper unit semicircle. It earns minus the distance."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)
    view = PLANE
    goal_radius = 0.08
    goal_distance = 1.0

    def draw_tasks(self, rng: np.random.Generator, training: int, held_out: int) -> np.ndarray:
        """Random goals, then evenly spaced held-out ones, so that scores can be compared."""
        angles = np.pi * np.append(rng.random(training), (np.arange(held_out) + 0.5) / held_out)
        return self.goal_distance * np.stack([np.cos(angles), np.sin(angles)], 1)

    def set_task(self, vector: np.ndarray) -> None:
        self._goal = vector

    def step(self, action: np.ndarray) -> Result:
        self._position = self._position + 0.1 * action
        reward, info = self._reward(float(np.linalg.norm(self._position - self._goal)))
        return self._position.astype(np.float32), reward, False, False, info

    def _reward(self, distance: float) -> tuple[float, dict[str, bool]]:
        return -distance, {}


class SparsePointRobot(PointRobot):
    """A point that earns 1 in each step near the goal, which random actions can just reach."""

    goal_radius = 0.2
    goal_distance = 0.5

    def _reward(self, distance: float) -> tuple[float, dict[str, bool]]:
        is_near = distance <= self.goal_radius
        return float(is_near), {"success": is_near}


class Grid(_Planar):
    """A 5x5 grid. The task is the goal's x and y, the middle of a wall, and the wall's axis."""

    observation_space = gymnasium.spaces.Box(0, _SIDE - 1, (2,), np.float32)
    action_space = gymnasium.spaces.Discrete(len(_MOVES))
    view = BOARD
    goal_radius = 0.4

    def draw_tasks(self, rng: np.random.Generator, training: int, held_out: int) -> np.ndarray:
        """Random tasks, of which none comes twice."""
        if training + held_out > len(GRID_TASKS):
            raise UserError(f"the grid has only {len(GRID_TASKS)} tasks")
        return rng.choice(np.array(GRID_TASKS, float), training + held_out, replace=False)

    def set_task(self, vector: np.ndarray) -> None:
        if tuple(vector) not in GRID_TASKS:
            raise UserError(f"{vector.tolist()} is none of the grid's {len(GRID_TASKS)} tasks")
        self._goal = vector[:2]
        self._walls = _wall(*map(int, vector[2:]))

    def moved(self, cell: np.ndarray | tuple[int, ...], action: int) -> tuple[int, ...]:
        """Where an action leads. A move into the wall or off the board does nothing."""
        x, y = (int(a + b) for a, b in zip(cell, _MOVES[action], strict=True))
        is_free = 0 <= x < _SIDE and 0 <= y < _SIDE and (x, y) not in self._walls
        return (x, y) if is_free else tuple(cell)

    def step(self, action: int) -> Result:
        self._position = np.array(self.moved(self._position, action))
        is_on_goal = bool((self._position == self._goal).all())
        reward = 1.0 if is_on_goal else -0.1
        return self._position.astype(np.float32), reward, False, False, {"success": is_on_goal}


def _wall(x: int, y: int, axis: int) -> list[tuple[int, int]]:
    return [(x, y + offset) if axis else (x + offset, y) for offset in (-1, 0, 1)]


GRID_TASKS = [
    (*goal, *wall)
    for wall in itertools.product(range(1, _SIDE - 1), range(1, _SIDE - 1), range(2))
    for goal in itertools.product(range(_SIDE), repeat=2)
    if goal not in _wall(*wall) and max(goal) >= _START_CORNER
]
