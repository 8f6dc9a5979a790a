"""Asks one of Gymnasium's goal environments what its steps would have earned for other goals."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import gymnasium
import numpy as np

from jaxwm.envs.simulators import GymSimulator
from jaxwm.envs.spec import ACHIEVED_GOAL, DESIRED_GOAL, Spec


class GoalSteps(NamedTuple):
    """N steps as the replay holds them, each with another goal. All arrays are [N, ...]."""

    achieved: np.ndarray
    own_goal: np.ndarray
    new_goal: np.ndarray
    is_terminal: np.ndarray


class Verdicts(NamedTuple):
    """What the environment says of `GoalSteps`. All arrays are [N]."""

    own_reward: np.ndarray
    reward: np.ndarray
    is_terminal: np.ndarray


def is_goal_environment(simulator: object, spec: Spec) -> bool:
    """Whether it observes two goals of one kind, and has `compute_reward` to compare them."""
    forms = {x.key: (x.kind, x.source_shape, x.choices) for x in spec.entries}
    has_both = forms.get(ACHIEVED_GOAL, 0) == forms.get(DESIRED_GOAL, 1)
    is_gym = isinstance(simulator, GymSimulator)
    return has_both and is_gym and callable(simulator.method("compute_reward"))  # type: ignore[attr-defined]


class GoalJudge:
    """Calls `compute_reward`, and `compute_terminated` if there is one, with empty infos."""

    def __init__(self, simulator: GymSimulator, spec: Spec) -> None:
        self._entry = next(x for x in spec.entries if x.key == ACHIEVED_GOAL)
        assert isinstance(simulator.observation_space, gymnasium.spaces.Dict)
        self._dtype = simulator.observation_space[ACHIEVED_GOAL].dtype
        self._simulator = simulator

    def __call__(self, steps: GoalSteps) -> Verdicts:
        achieved, own, new = (self._entry.for_environment(x).astype(self._dtype) for x in steps[:3])
        both = np.concatenate([achieved, achieved]), np.concatenate([own, new])
        own_reward, reward = np.split(self._rewards(*both), 2)
        ended = np.flatnonzero(steps.is_terminal)
        is_terminal = steps.is_terminal.copy()
        if terminates := self._terminates_at_goal(achieved[0]):
            is_terminal[ended] = ~_one_by_one(terminates, achieved[ended], own[ended]).astype(bool)
            is_terminal |= _one_by_one(terminates, achieved, new).astype(bool)
        elif len(ended) and not self._method("compute_terminated"):
            # An ending that came with the reward of a perfect match was for the goal alone.
            best = self._rewards(achieved[ended], achieved[ended])
            is_terminal[ended] = (own_reward[ended] != best) | (reward[ended] == best)
        return Verdicts(own_reward, reward, is_terminal)

    def _terminates_at_goal(self, goal: np.ndarray) -> Callable | None:
        """`compute_terminated`, if reaching a goal ends an episode. It seldom takes a batch."""
        function = self._method("compute_terminated")
        return function if function and np.all(function(goal, goal, {})) else None

    def _rewards(self, achieved: np.ndarray, goals: np.ndarray) -> np.ndarray:
        function = self._method("compute_reward")
        assert function
        # Gymnasium does not say whether it must take a batch. Most do, and are far quicker so.
        with contextlib.suppress(TypeError, ValueError, AttributeError):
            rewards = np.asarray(function(achieved, goals, np.full(len(goals), {})), np.float32)
            if rewards.shape == (len(goals),):
                return rewards
        return _one_by_one(function, achieved, goals)

    def _method(self, name: str) -> Callable | None:
        return self._simulator.method(name)


def _one_by_one(function: Callable, achieved: np.ndarray, goals: np.ndarray) -> np.ndarray:
    values = [function(x, goal, {}) for x, goal in zip(achieved, goals, strict=True)]
    return np.array(values, np.float32).reshape(len(goals))
