"""Evaluates an agent that is given its goals, beside random actions on the same pairs."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from jaxwm.agents.base import Report, Video
from jaxwm.aliases import PyTree
from jaxwm.envs.goal_episodes import START_DISTANCE
from jaxwm.envs.spec import GOAL_PREFIX
from jaxwm.evaluation.evaluator import Episode, Evaluator
from jaxwm.reporting import figures


@dataclasses.dataclass
class GoalEvaluator(Evaluator):
    """Its pool's environments draw the pairs, each from an episode's seed."""

    def __post_init__(self) -> None:
        self._random: dict[int, list[Episode]] = {}
        self._outcomes: dict[str, list[Episode]] = {}

    def at_random(self, count: int) -> Iterator[Episode]:
        if count not in self._random:
            self._random[count] = list(super().at_random(count))
        return iter(self._random[count])

    def further_scores(self, policy: PyTree, count: int, ended: list[Episode]) -> dict[str, float]:
        random = list(self.at_random(count))
        self._outcomes = {"the policy": ended, "random actions": random}
        assert self.pool.config.goals
        return {
            "eval/random_success": float(np.mean(_table(random)[1])),
            "eval/goal_offset": self.pool.config.goals.offset,
            "eval/goal_distance": float(np.mean(_table(ended)[0])),
            "eval/goal_tolerance": self.pool.call("goal_tolerance", {0: None})[0],
        }

    def pictures(self, state: PyTree, shown: Sequence[Episode]) -> Report:
        tables = {name: _table(episodes) for name, episodes in self._outcomes.items()}
        return {
            "attempts": lambda: self._attempts(shown),
            "success_by_distance": lambda: figures.success_by_distance(tables),
        }

    def _attempts(self, shown: Sequence[Episode]) -> PyTree:
        spec = self.pool.spec
        key = (spec.images or spec.vectors)[0].key
        paths = [episode.rows.observation[key] for episode in shown]
        goals = [episode.observation[GOAL_PREFIX + key] for episode in shown]
        if spec.images:
            clips = [[goal[None] for goal in goals], paths]
            return Video(clips, ["goal", "attempt"], fps=10)
        return figures.gaps_to_goals(key, [x - goal for x, goal in zip(paths, goals, strict=True)])


def _table(episodes: Sequence[Episode]) -> np.ndarray:
    """[2, N]: how far each began from its goal, and whether it got there."""
    values = (episode.stats.values() for episode in episodes)
    return np.array([(x[f"info/{START_DISTANCE}"], x["success"]) for x in values if x["length"]]).T
