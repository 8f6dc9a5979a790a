"""Atari 100k and Crafter, as DreamerV3 plays them."""

import collections
import importlib.util
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from PIL import Image

from jaxwm.envs.config import EnvConfig
from jaxwm.errors import UserError, unknown
from jaxwm.imports import import_object

if TYPE_CHECKING:
    from jaxwm.envs.simulators import StepResult

_MOST_NO_OPS = 30
_CRAFTER_TASKS = ("reward", "noreward")


class Atari:
    """A game with its own actions alone, none of them sticky, and up to 30 no-ops at the start.

    A step is one frame. Losing a life ends nothing, and rewards are not clipped. The state is the
    console's memory.
    """

    def __init__(self, config: EnvConfig) -> None:
        _require("ale_py", config)
        games = import_object("ale_py.roms:get_all_rom_ids")()
        if config.task not in games:
            raise unknown("env.name", config.name, [f"atari/{game}" for game in games])
        options = {"repeat_action_probability": 0.0, "max_num_frames_per_episode": 108_000}
        make = import_object("ale_py.env:AtariEnv")
        self._env = make(config.task, obs_type="ram", frameskip=1, **options | config.options)
        self._screens: collections.deque[np.ndarray] = collections.deque(maxlen=2)
        self.observation_space = self._env.observation_space
        self.action_space = self._env.action_space

    def reset(self, seed: int) -> np.ndarray:
        self._env.reset(seed=seed)
        console = self._env.ale
        for _ in range(np.random.default_rng(seed).integers(_MOST_NO_OPS + 1)):
            console.act(0)
            if console.game_over():
                console.reset_game()
        self._screens.clear()
        self._screens.append(console.getScreenRGB())
        return console.getRAM()

    def step(self, action: np.ndarray | int) -> "StepResult":
        memory, reward, terminated, truncated, _ = self._env.step(action)
        self._screens.append(self._env.ale.getScreenRGB())
        return memory, reward, terminated, truncated, {}

    def render(self, size: int) -> np.ndarray:
        # Many games draw each sprite only in every other frame.
        screen = Image.fromarray(np.max(self._screens, 0))
        return np.asarray(screen.resize((size, size), Image.Resampling.BILINEAR))

    def close(self) -> None:
        self._env.close()
        # ALE reports a console that outlives the interpreter as a leak, in 20 lines.
        self._env.ale = None


class Crafter:
    """Crafter (Hafner 2022). Its info has a 1 for each achievement, in the step that unlocks it."""

    def __init__(self, config: EnvConfig) -> None:
        _require("crafter", config)
        if config.task not in _CRAFTER_TASKS:
            raise unknown("env.name", config.name, [f"crafter/{x}" for x in _CRAFTER_TASKS])
        if not config.renders_observations:
            raise UserError("Crafter has no state to observe; set env.observation=pixels")
        self._size = config.image_size
        self._options = {"reward": config.task == "reward", "size": self._size, **config.options}
        self._env = self._make(seed=0)
        frames = gymnasium.spaces.Box(0, 255, (self._size, self._size, 3), np.uint8)
        self.observation_space: gymnasium.Space = frames
        self.action_space: gymnasium.Space = gymnasium.spaces.Discrete(self._env.action_space.n)

    def reset(self, seed: int) -> np.ndarray:
        self._env = self._make(seed)  # Only its constructor takes a seed.
        self._unlocked: set[str] = set()
        self._frame = self._env.reset()
        return self._frame

    def step(self, action: np.ndarray | int) -> "StepResult":
        self._frame, reward, is_over, info = self._env.step(action)
        before = self._unlocked
        self._unlocked = {name for name, count in info["achievements"].items() if count}
        news = {name: name in self._unlocked - before for name in info["achievements"]}
        has_died = info["discount"] == 0
        return self._frame, reward, has_died, is_over and not has_died, news

    def render(self, size: int) -> np.ndarray:
        # Drawing again would take the night's noise from the game's own generator.
        return np.asarray(Image.fromarray(self._frame).resize((size, size), Image.Resampling.BOX))

    def close(self) -> None:
        """It holds nothing."""

    def _make(self, seed: int) -> Any:
        env = import_object("crafter:Env")(seed=seed, **self._options)
        # It picks creatures from a set, whose order follows their addresses in memory.
        balance = env._balance_chunk
        env._balance_chunk = lambda chunk, held: balance(chunk, sorted(held, key=_position))
        return env


def _position(creature: Any) -> tuple[int, ...]:
    return tuple(creature.pos)


def _require(module: str, config: EnvConfig) -> None:
    if not importlib.util.find_spec(module):
        extra = config.family
        raise UserError(f'{config.name} needs the {extra} extra: pip install ".[{extra}]"')
