"""An episode under way, and the rule for physics errors. Collection and evaluation share both."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence

import numpy as np

from jaxwm.envs.environment import PhysicsFailure, Step
from jaxwm.errors import RunError, UserError

log = logging.getLogger(__name__)

_MAX_FAILURES_IN_A_ROW = 10


@dataclasses.dataclass
class Tally:
    """An episode's seed and running totals."""

    seed: int
    decisions: int = 0
    simulator_steps: int = 0
    reward: float = 0.0
    predicted_reward: float | None = None

    def add(self, step: Step, extras: Mapping[str, np.ndarray]) -> None:
        """Counts one decision. `extras` are the agent's, for this environment."""
        self.decisions += 1
        self.simulator_steps += step.simulator_steps
        self.reward += step.reward
        if "predicted_reward" in extras and (
            self.decisions == 1 or self.predicted_reward is not None
        ):
            self.predicted_reward = (self.predicted_reward or 0) + float(extras["predicted_reward"])


def count_failure(in_a_row: int, failure: PhysicsFailure) -> int:
    """Counts an episode that physics cut short, and stops the run if that keeps happening."""
    if in_a_row + 1 >= _MAX_FAILURES_IN_A_ROW:
        raise UserError(f"physics failed in {in_a_row + 1} episodes in a row: {failure.message}")
    log.warning("Physics failed, so the episode is truncated: %s", failure.message)
    return in_a_row + 1


def require_finite(actions: np.ndarray | Sequence[np.ndarray]) -> None:
    """Keeps a broken action away from the environment and the replay."""
    if not np.isfinite(actions).all():
        raise RunError("the agent chose a non-finite action; the last checkpoint is intact")
