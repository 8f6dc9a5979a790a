"""Environments whose every value is known. This module imports no JAX, so workers can load it."""

import os
import random
import time
from pathlib import Path

import dm_env
import gymnasium
import numpy as np
from gymnasium import spaces

from jaxwm.envs.two_rooms import TwoRooms


class PhysicsError(RuntimeError):
    pass


class Counter(gymnasium.Env):
    """Observes (seed, episode, t), pays 1 per simulator step and records its actions.

    `fault` strikes at step `at` (0 is the reset) of the episodes in `during`, or of all.
    """

    observation_space = spaces.Dict({"count": spaces.Box(0, np.inf, (3,), np.float64)})
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, lengths=(10,), terminates=False, fault=None, at=0, during=None, pids=None):
        self.lengths, self.terminates = lengths, terminates
        self.fault, self.at, self.during = fault, at, during
        self.episode, self.actions = -1, []
        if pids:
            (Path(pids) / str(os.getpid())).touch()

    def reset(self, *, seed=None, options=None):
        self.seed, self.episode, self.t = seed % 1000, self.episode + 1, 0
        self.length = self.lengths[self.episode % len(self.lengths)]
        return self._result()[0], {}

    def step(self, action):
        assert self.t < self.length, "stepped past the end"
        self.t += 1
        self.actions.append(action)
        return self._result()

    def _result(self):
        observation, ended = (
            {"count": np.array([self.seed, self.episode, self.t])},
            self.t == self.length,
        )
        result = observation, 1.0, ended and self.terminates, ended and not self.terminates, {}
        if self.t != self.at or (self.during and self.episode not in self.during):
            return result
        match self.fault:
            case "physics":
                raise PhysicsError("unstable")
            case "raise":
                raise KeyError("gripper")
            case "no gl":
                raise RuntimeError("No OpenGL rendering backend is available.")
            case "die":
                os._exit(3)
            case "hang":
                time.sleep(600)
            case "nan reward":
                return observation, float("nan"), *result[2:]
            case "old api":
                return observation, 1.0, ended, {}
            case "vanish":
                return {"other": 0}, *result[1:]
            case "shape":
                return {"count": np.zeros(2)}, *result[1:]
            case "overflow":
                return {"count": np.array([0, 1e300, 0])}, *result[1:]
        return result


class DiscreteCounter(Counter):
    action_space = spaces.Discrete(2)


class Echo(gymnasium.Env):
    """The reward is the action just taken, and the observation is noise."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=10, pause=0.0, greeting=""):
        os.write(1, greeting.encode())
        self.length, self.pause = length, pause

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.np_random.uniform(-1, 1, 2), {}

    def step(self, action):
        if self.pause:
            time.sleep(self.pause)
        self.t += 1
        return self.np_random.uniform(-1, 1, 2), self.pay(action), False, self.t == self.length, {}

    def pay(self, action):
        return float(action[0])


class Lock(Echo):
    """Pays 1 for the one right discrete action."""

    action_space = spaces.MultiDiscrete([2, 3], start=[0, -1])

    def pay(self, action):
        assert self.action_space.contains(action)
        return float(action.tolist() == [1, -1])


class Cliff(Echo):
    """Pays 1 a step. A positive action pays 2 once, but terminates, which the observation shows."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2), {}

    def step(self, action):
        self.t += 1
        fell = bool(action[0] > 0.3)
        return np.full(2, float(fell)), 1.0 + fell, fell, self.t == self.length, {}


class Bandit(Echo):
    """Pays 1 for the choice that the first observation's sign names."""

    action_space = spaces.Discrete(2, start=-1)

    def reset(self, *, seed=None, options=None):
        self.shown, info = super().reset(seed=seed)
        return self.shown, info

    def step(self, action):
        self.shown, *rest = super().step(action)
        return self.shown, *rest

    def pay(self, action):
        return float(action + 1 == (self.shown[0] > 0))


class GlobalNoise(Bandit):
    """Seeds the global generators and draws from them, as older code does."""

    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        random.seed(seed)
        return super().reset(seed=seed)

    def pay(self, action):
        return np.random.random() + random.random()


class DmPoint(dm_env.Environment):
    """A dm_env environment that terminates after two steps."""

    def observation_spec(self):
        return {"x": dm_env.specs.Array((), float), "mode": dm_env.specs.DiscreteArray(3)}

    def action_spec(self):
        return dm_env.specs.BoundedArray((2,), float, 0, [1, 4])

    def reset(self):
        self.t = 0
        return dm_env.restart({"x": 0.0, "mode": 0})

    def step(self, action):
        self.t += 1
        make = dm_env.termination if self.t == 2 else dm_env.transition
        return make(action[1], {"x": action[0], "mode": self.t})


class Mirror(Echo):
    """Pays for an action near the first observation, in units that are not [-1, 1]."""

    action_space = spaces.Box(0, 4, (1,))

    def reset(self, *, seed=None, options=None):
        self.shown, info = super().reset(seed=seed)
        return self.shown, info

    def step(self, action):
        self.shown, *rest = super().step(action)
        return self.shown, *rest

    def pay(self, action):
        return 1 - abs(float(action[0]) / 2 - 1 - self.shown[0])


class Flash(gymnasium.Env):
    """Pays at the second step for naming the first frame's brightness, which is gone by then."""

    observation_space = spaces.Box(0, 255, (8, 8, 1), np.uint8)
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.t = self.np_random.choice([-1, 1]), 0
        return np.full((8, 8, 1), 128 + 127 * self.sign, np.uint8), {}

    def step(self, action):
        self.t += 1
        reward = float(action[0]) * self.sign * (self.t == 2)
        return np.full((8, 8, 1), 128, np.uint8), reward, self.t == 2, False, {}


class Reporting(Echo):
    """Succeeds at its second step, in episodes with an even seed."""

    def reset(self, *, seed=None, options=None):
        self.is_even = seed % 2 == 0
        return super().reset(seed=seed)

    def step(self, action):
        *rest, _ = super().step(action)
        info = {"cost": np.float32(2), "speed_mean": np.array([self.t]), "=a,\tb": 1}
        unusable = {"name": "text", "pose": np.zeros(3), "nested": {"x": 1}, "broken": np.nan}
        success = {"is_success": self.t == 2} if self.is_even else {}
        return *rest, info | unusable | success

    def render(self):
        return np.full((20, 20, 3), 200, np.uint8)


def has_fallen(observation):
    """Cliff's termination rule."""
    return observation["state"][:, 0] > 0.5


class Sides(gymnasium.Env):
    """A user's own family. Each of 4 steps earns the task's hidden sign times (action + 1)."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)

    def __init__(self, discrete=False):
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-2, 2, (1,), np.float32)
        self._sign = 1

    def draw_tasks(self, rng, training, held_out):
        return [[(-1) ** n * (1 + 1e-9)] for n in range(training + held_out)]

    def set_task(self, vector):
        self._sign = round(vector[0])

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self._steps += 1
        side = action[0] / 2 if self.action_space.shape else 2 * action - 1
        reward = self._sign * (side + 1)
        return np.full(1, self._steps / 4, np.float32), reward, False, self._steps == 4, {}


class Unseeded(Echo):
    """Ignores the seed of a reset, as Meta-World does."""

    def reset(self, *, seed=None, options=None):
        return super().reset()


class Cart(gymnasium.Env):
    """Moves by its action, far from zero and with uneven bounds. It is paid for being near 103."""

    action_space = spaces.Box(-0.5, 1.5, (1,), np.float32)

    def __init__(self, origin=0):
        self.origin = origin
        places = spaces.Box(94 - origin, 106 - origin, (1,), np.float64)
        self.observation_space = spaces.Dict({"place": places})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.t = self.np_random.uniform(95, 101, 1), 0
        return {"place": self.place - self.origin}, {}

    def step(self, action):
        self.place, self.t = np.clip(self.place + action, 94, 106), self.t + 1
        reward = 1 - abs(self.place[0] - 103) / 4
        return {"place": self.place - self.origin}, reward, False, self.t == 10, {}


class Doors(gymnasium.Env):
    """Pays the number of the door that is opened. The observation says which one is locked.

    A locked door raises an error. `source` is where the mask is given.
    """

    action_space = spaces.Discrete(4)

    def __init__(self, source="observation"):
        self.source = source
        self.observation_space = shown = spaces.Box(0, 1, (4,))
        if source == "observation":
            parts = {"locked": shown, "action_mask": spaces.MultiBinary(4)}
            self.observation_space = spaces.Dict(parts)
        if source == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe()

    def step(self, action):
        assert self.mask[action], "locked"
        self.t += 1
        observation, info = self._observe()
        return observation, float(action), False, self.t == 10, info

    def _observe(self):
        self.mask = np.arange(4) != self.np_random.choice([0, 3, 3])
        locked = np.float32(~self.mask)
        if self.source == "observation":
            return {"locked": locked, "action_mask": self.mask}, {}
        return locked, {"action_mask": self.mask} if self.source == "info" else {}


class Wind(Echo):
    """Pays the action plus a wind, which only `privileged_state` shows."""

    observation_space = spaces.Dict(
        state=spaces.Box(-1, 1, (2,)),
        privileged_state=spaces.Box(-9, 9, (1,)),
        debug=spaces.Dict(clock=spaces.Box(0, 99, (1,))),
    )

    def reset(self, *, seed=None, options=None):
        state, info = super().reset(seed=seed)
        return self._with_wind(state), info

    def step(self, action):
        state, reward, *rest = super().step(action)
        reward += self.wind[0]
        return self._with_wind(state), reward, *rest

    def _with_wind(self, state):
        self.wind = self.np_random.uniform(-9, 9, 1)
        return {"state": state, "privileged_state": self.wind, "debug": {"clock": [self.t]}}


def limited(steps):
    return gymnasium.wrappers.TimeLimit(Echo(length=10**9), steps)


class Slider(gymnasium.Env):
    """A goal environment: a point on a line is to come within 0.1 of a goal, in 10 steps."""

    observation_space = spaces.Dict(
        dict.fromkeys(("observation", "achieved_goal", "desired_goal"), spaces.Box(-9, 9, (1,)))
    )

    def __init__(self, is_discrete=False, ends_at_goal=False, action_cost=0.0, takes_batches=True):
        self.action_space = spaces.Discrete(3) if is_discrete else spaces.Box(-1, 1, (1,))
        self.ends_at_goal, self.action_cost = ends_at_goal, action_cost
        self.axis = -1 if takes_batches else None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.place = 0, np.zeros(1, np.float32)
        self.goal = self.np_random.choice([-1.5, -1, 1, 1.5], 1).astype(np.float32)
        return self._observe(), {}

    def step(self, action):
        push = action - 1 if isinstance(self.action_space, spaces.Discrete) else action[0]
        self.t, self.place = self.t + 1, self.place + np.float32(0.5 * push)
        reward = self.compute_reward(self.place, self.goal, {})
        ends, info = self.ends_at_goal and reward == 0, {"is_success": reward == 0}
        return self._observe(), reward - self.action_cost * push**2, ends, self.t == 10, info

    def compute_reward(self, achieved, goal, info):
        return -(np.linalg.norm(achieved - goal, axis=self.axis) > 0.1).astype(float)

    def _observe(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": self.goal}


class EndingSlider(Slider):
    """It says for which goals an episode would have ended."""

    def compute_terminated(self, achieved, goal, info):
        return self.ends_at_goal and bool(np.linalg.norm(achieved - goal) <= 0.1)


class Decorated(TwoRooms):
    """The two rooms, beside 30 readings that each episode draws once."""

    observation_space = spaces.Box(-999, 999, (32,))

    def reset(self, *, seed=None, options=None):
        position, info = super().reset(seed=seed)
        self.t, self.decor = 0, self.np_random.normal(size=30).astype(np.float32)
        return np.append(position, self.decor), info

    def step(self, action):
        position, reward, ends, _, info = super().step(action)
        self.t += 1
        return np.append(position, self.decor), reward, ends, self.t == 200, info


class PicturedSlider(Slider):
    """Its goals are frames, in which a bar shows the place."""

    observation_space = spaces.Dict(
        dict.fromkeys(Slider.observation_space, spaces.Box(0, 255, (24, 24, 3), np.uint8))
    )

    def compute_reward(self, achieved, goal, info):
        if np.ndim(achieved) == 1:  # Its own steps pass places.
            achieved, goal = self._draw(achieved), self._draw(goal)
        return -(achieved != goal).any((-3, -2, -1)).astype(float)

    def _observe(self):
        return {key: self._draw(x) for key, x in super()._observe().items()}

    def _draw(self, place):
        frame = np.zeros((24, 24, 3), np.uint8)
        frame[:, round(12 + 2 * place[0])] = 255
        return frame
