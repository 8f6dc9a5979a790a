"""A board of MinAtar's size, on which only the two bottom corners matter."""

from typing import Any

import gymnasium
import numpy as np

SHAPE = (10, 10, 4)


class Board(gymnasium.Env):
    """One corner is set, and naming its side earns 1. Chance earns 0.5.

    `clutter` is the share of the cells above the bottom row that are set at random.
    """

    observation_space = gymnasium.spaces.Box(0, 1, SHAPE, np.bool_)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, clutter: float = 0.0) -> None:
        self._clutter = clutter

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._side = self.np_random.integers(2)
        board = self.np_random.random(SHAPE) < self._clutter
        board[-1] = False
        board[-1, -self._side, 0] = True
        return board, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        return np.zeros(SHAPE, bool), float(action == self._side), True, False, {}
