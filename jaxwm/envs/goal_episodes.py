"""Turns an environment's episodes into tests of reaching a goal.

A seed gives an episode of the task's own collector, or of random actions. One of its steps is the
start, and a later one the goal. The simulator gets back to the start by repeating the actions.
"""

import functools
from collections.abc import Mapping

import numpy as np

from jaxwm.aliases import PyTree
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.environment import Environment, PhysicsFailure, Step
from jaxwm.envs.simulators import SuiteSimulator
from jaxwm.envs.spec import ACHIEVED_GOAL, Observation, as_goal
from jaxwm.errors import UserError

#: In a step's info: how far the start of the episode was from its goal.
START_DISTANCE = "goal_distance_mean"
# LeWorldModel's test for dm_control's reacher, in radians or metres for each joint.
_JOINT_TOLERANCE = 0.05
# Without a tolerance, it is this share of the median distance in this many pairs.
_USUAL_SHARE, _SURVEYED_PAIRS = 0.2, 21
_LATEST_START = 100
_MAX_TRIES = 200


class GoalEnvironment(Environment):
    """Shows the goal beside each observation. An episode ends with a reward of 1 on reaching it."""

    def __init__(self, config: EnvConfig, index: int = 0, video_size: int | None = None) -> None:
        assert config.goals
        self._goals = config.goals
        self._goal: Observation = {}
        self._state = self._goal_state = np.zeros(0)
        super().__init__(config, index, video_size)
        # A goal has a budget of its own, so the time limit only says where a pair may lie.
        limit = min(x for x in (self._step_limit, config.own_limit, 10**18) if x)
        decisions = min(limit // config.action_repeat, self._goals.offset + _LATEST_START)
        self._latest_start = max(decisions - self._goals.offset, 0)
        self._step_limit = None

    def reset(self, seed: int) -> Step | PhysicsFailure:
        """Starts from a pair that is not solved yet."""
        return self._guarded("reset", functools.partial(self._start, seed))

    def step(self, action: np.ndarray) -> Step | PhysicsFailure:
        step = super().step(action)
        if isinstance(step, PhysicsFailure):
            return step
        self._decisions += 1
        is_there = self._distance(self._state, self._goal_state) <= self.goal_tolerance()
        is_last = is_there or step.is_last or self._decisions == self._goals.decisions
        info = {"success": float(is_there), START_DISTANCE: self._start_distance}
        return Step(
            step.observation, float(is_there), step.simulator_steps, is_last, is_there, (info,)
        )

    def goal_tolerance(self, _: None = None) -> float:
        """The distance within which a goal is reached."""
        return self._tolerance

    @functools.cached_property
    def _tolerance(self) -> float:
        own = self.attribute("goal_tolerance") or self.attribute("distance_threshold")
        usual = _JOINT_TOLERANCE if isinstance(self._simulator, SuiteSimulator) else own
        if given := self._goals.tolerance or usual:
            return float(given)
        distances = [self._pair(np.random.default_rng(x), 0)[-1] for x in range(_SURVEYED_PAIRS)]
        return _USUAL_SHARE * float(np.median(distances))

    def _start(self, seed: int) -> Step:
        self._goal, self._decisions = {}, 0
        pair = self._pair(np.random.default_rng(seed), self._tolerance)
        own_seed, actions, last, self._start_distance = pair
        self._goal = as_goal(self._observe(last))
        self._goal_state = self._state
        observation = self._simulator.reset(own_seed)
        for action in actions:
            observation = self._skip(action)[0]
        first = self._observe(observation)
        if not np.isclose(self._distance(self._state, self._goal_state), self._start_distance):
            raise UserError("the same seed and actions must lead to the same state, to set goals")
        return Step(first)

    def _pair(self, rng: np.random.Generator, least: float) -> tuple[int, list, PyTree, float]:
        """A seed, the actions up to a start, the observation of the goal, and its distance.

        The simulator is left at the goal.
        """
        offset = self._goals.offset
        for _ in range(_MAX_TRIES):
            seed, start = int(rng.integers(2**32)), int(rng.integers(self._latest_start + 1))
            observation, is_over = self._simulator.reset(seed), False
            actions: list[np.ndarray] = []
            states = [self._state_at(observation)]
            while len(actions) < start + offset and not is_over:
                if (action := self.collector_action(rng)) is None:
                    break
                observation, is_over = self._skip(action)
                actions.append(action)
                states.append(self._state_at(observation))
            is_whole = len(actions) == start + offset
            if is_whole and (distance := self._distance(states[start], states[-1])) > least:
                return seed, actions[:start], observation, distance
        raise UserError(
            f"none of {_MAX_TRIES} episodes has two steps {offset} apart whose states differ by "
            f"over {least:.4g}; change evaluation.goals.offset or evaluation.goals.tolerance"
        )

    def _skip(self, action: np.ndarray) -> tuple[PyTree, bool]:
        """Takes a decision without drawing it. Returns the observation, and if it is the last."""
        for _ in range(self._config.action_repeat):
            observation, _, *ends, _ = self._simulator.step(self._spec.action.decode(action))
            if any(ends):
                break
        return observation, any(ends)

    def _observe(self, observation: object, is_last: bool = False) -> Observation:
        self._state = self._state_at(observation)
        return super()._observe(observation, is_last) | self._goal

    def _state_at(self, observation: PyTree) -> np.ndarray:
        """The numbers by which a goal is judged, [D], given the simulator's last observation."""
        if isinstance(self._simulator, SuiteSimulator):
            return self._simulator.physics.data.qpos.copy()
        if own := self.attribute("goal_state"):
            return np.array(own(), float).ravel()
        if isinstance(observation, Mapping) and ACHIEVED_GOAL in observation:
            return np.array(observation[ACHIEVED_GOAL], float).ravel()
        if self._config.renders_observations and np.ndim(observation) == 1:
            return np.array(observation, float)
        if not self._spec.vectors:
            raise UserError(
                "it shows only frames, so it needs a method goal_state() that gives the numbers by "
                "which a goal is judged. With env.name=none, only predictions are scored"
            )
        return np.hstack([entry.encode(observation) for entry in self._spec.vectors])

    def _distance(self, first: np.ndarray, second: np.ndarray) -> float:
        if not isinstance(self._simulator, SuiteSimulator):
            return float(np.linalg.norm(first - second))
        return float(np.abs(self._simulator.joint_differences(first, second)).max())


def make_environment(config: EnvConfig, index: int, video_size: int | None) -> Environment:
    """The environment of a config, which sets goals if that asks for them."""
    return (GoalEnvironment if config.goals else Environment)(config, index, video_size)
