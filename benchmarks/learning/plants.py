"""Two plants in their own units, each with a hand-written controller to compare with."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

Stepped = tuple[np.ndarray, float, bool, bool, dict]


class Tank(gymnasium.Env):
    """Water that must be held at 355 K and 420 mm, for at most 1 a step. It trips if it strays.

    It reads the kelvins of the water and of its jacket, pascals, and the level in millimetres.
    The actions are the heater's watts and the drain's opening.
    """

    action_space = spaces.Box(np.array([0, 0.1], "f"), np.array([6000, 0.9], "f"))
    observation_space = spaces.Box(-np.inf, np.inf, (4,))
    usual = np.array([350, 350, 1.2e5, 500]), np.array([10, 20, 1e4, 150])
    time_limit = 50

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.water = self.np_random.uniform(338, 360)
        self.jacket = self.water + self.np_random.uniform(0, 10)
        self.level = self.np_random.uniform(350, 650)
        return self._readings(), {}

    def step(self, action: np.ndarray) -> Stepped:
        watts, opening = map(float, action)
        flow = 0.3 * (self.jacket - self.water)
        self.jacket += watts / 600 - flow
        self.water += 0.4 * flow - 0.04 * (self.water - 300)
        self.level = max(self.level + 40 - 80 * opening * (self.level / 500) ** 0.5, 0)
        errors = np.array([(self.water - 355) / 4, (self.level - 420) / 60])
        is_safe = self.water <= 372 and 200 <= self.level <= 800
        return self._readings(), float(np.exp(-(errors**2)).mean()), not is_safe, False, {}

    def control(self) -> np.ndarray:
        watts = 3300 + 500 * (355 - self.water) + 150 * (373 - self.jacket)
        return np.array([watts, 0.546 + 0.012 * (self.level - 420)])

    def _readings(self) -> np.ndarray:
        pascals = 1.2e5 + 600 * (self.water - 350) + 25 * (self.level - 500)
        return np.array([self.water, self.jacket, pascals, self.level])


class Stage(gymnasium.Env):
    """A springy, hardly damped stage that must settle on a target. It never terminates.

    It reads its position and the target in metres, its speed, a supply voltage that never changes,
    and a laser's frequency that says nothing. The action is the drive's volts. Each step costs the
    distance from the target, which is a few millionths.
    """

    action_space = spaces.Box(0, 150, (1,))
    observation_space = spaces.Box(-np.inf, np.inf, (5,))
    usual = np.array([1e-3, 1e-3, 0, 48, 4.7e8]), np.array([5e-6, 3e-6, 2e-3, 1, 1e6])
    time_limit = 80
    _CENTRE, _METRES_PER_VOLT, _SECONDS, _RADIANS_PER_SECOND = 1e-3, 1e-7, 1e-3, 350.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position, self.target = self._CENTRE + self.np_random.uniform(-5e-6, 5e-6, 2)
        self.speed = 0.0
        return self._readings(), {}

    def step(self, action: np.ndarray) -> Stepped:
        rest = self._CENTRE + self._METRES_PER_VOLT * (float(action[0]) - 75)
        rate = self._RADIANS_PER_SECOND
        self.speed += self._SECONDS * rate * (rate * (rest - self.position) - 0.05 * self.speed)
        self.position += self._SECONDS * self.speed
        return self._readings(), -abs(self.position - self.target), False, False, {}

    def control(self) -> np.ndarray:
        lead = self.target - self.position - 2.5 * self.speed / self._RADIANS_PER_SECOND
        return np.array([75 + (self.target + lead - self._CENTRE) / self._METRES_PER_VOLT])

    def _readings(self) -> np.ndarray:
        laser = self.np_random.normal(4.7e8, 1e6)
        return np.array([self.position, self.target, self.speed, 48, laser])


PLANTS: dict[str, type[Tank | Stage]] = {"tank": Tank, "stage": Stage}


def make(plant: str = "tank", reward_scale: float = 1, unit_scaled: bool = False) -> gymnasium.Env:
    """A plant under its time limit. With `unit_scaled`, its readings are all near 1."""
    kind = PLANTS[plant]
    centre, spread = kind.usual if unit_scaled else (0, 1)
    env: gymnasium.Env = gymnasium.wrappers.TransformObservation(
        kind(), lambda x: ((x - centre) / spread).astype(np.float32), kind.observation_space
    )
    env = gymnasium.wrappers.TransformReward(env, lambda reward: reward_scale * float(reward))
    return gymnasium.wrappers.TimeLimit(env, kind.time_limit)


def controller_return(plant: str, seeds: list[int]) -> float:
    """The mean return of the plant's own controller, in the episodes of these seeds."""
    env: Any = make(plant)
    total = 0.0
    for seed in seeds:
        env.reset(seed=seed)
        is_over = False
        while not is_over:
            action = env.unwrapped.control().clip(env.action_space.low, env.action_space.high)
            _, reward, *ends, _ = env.step(action)
            total, is_over = total + reward, any(ends)
    return total / len(seeds)
