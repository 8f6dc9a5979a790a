"""MinAtar's games (Young and Tian 2019), which need `pip install minatar`."""

import gymnasium
import numpy as np

from jaxwm.imports import import_object


class MinAtar(gymnasium.Env):
    """A game with its own actions alone, sticky in a tenth of steps. Its board is one vector."""

    def __init__(self, game: str = "breakout") -> None:
        self._name = game
        self._start(seed=0)
        self._actions = self._game.minimal_action_set()
        self.action_space = gymnasium.spaces.Discrete(len(self._actions))
        self.observation_space = gymnasium.spaces.MultiBinary(self._game.state().size)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._start(int(self.np_random.integers(2**32)))
        return self._board(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward, is_over = self._game.act(self._actions[action])
        return self._board(), float(reward), bool(is_over), False, {}

    def _start(self, seed: int) -> None:
        # A game remembers its last action across resets, so each episode gets a new one.
        self._game = import_object("minatar:Environment")(self._name)
        self._game.seed(seed)
        self._game.reset()

    def _board(self) -> np.ndarray:
        return self._game.state().ravel().astype(np.int8)
