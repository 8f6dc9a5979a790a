"""An episode under way, and the rule for physics errors. Collection and evaluation share both."""

import dataclasses
import logging
from collections.abc import Mapping

from jaxwm.envs.environment import FINAL_SUCCESS, SUCCESS_KEYS, PhysicsFailure, Step
from jaxwm.errors import UserError

log = logging.getLogger(__name__)

_MAX_FAILURES_IN_A_ROW = 10
# An episode's metrics of success: at its last step, and at any.
SUCCESSES = FINAL_SUCCESS, "success"
_MAX_INFO_KEYS = 100


@dataclasses.dataclass
class Tally:
    """An episode's seed and running totals."""

    seed: int
    decisions: int = 0
    simulator_steps: int = 0
    reward: float = 0.0
    # Sums of the agent's own rewards, if it gave them from the first decision on.
    agent_returns: dict[str, float] = dataclasses.field(default_factory=dict)
    # Per number in the environment's info: its sum, and the steps that had it.
    info: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    success: bool | None = None
    final_success: bool = False

    def add(self, step: Step, rewards: Mapping[str, float]) -> None:
        """Counts one decision. `rewards` are the agent's own, such as a model's prediction."""
        self.decisions += 1
        self.simulator_steps += step.simulator_steps
        self.reward += step.reward
        for name, value in rewards.items():
            if self.decisions == 1 or name in self.agent_returns:
                self.agent_returns[name] = self.agent_returns.get(name, 0) + value
        for info in step.infos:
            keys = info.keys() & {FINAL_SUCCESS} or info.keys() & SUCCESS_KEYS
            self.final_success = any(info[key] > 0 for key in keys)
            for key, number in info.items():
                if key in SUCCESS_KEYS:
                    self.success = self.success or number > 0
                elif key != FINAL_SUCCESS and (key in self.info or len(self.info) < _MAX_INFO_KEYS):
                    total, count = self.info.get(key, (0, 0))
                    self.info[key] = [total + number, count + 1]

    def values(self) -> dict[str, float]:
        """The episode's metrics. Info is summed, or averaged if its key contains `_mean`."""
        values = {"return": self.reward, "length": self.simulator_steps}
        if self.success is not None:
            values |= {FINAL_SUCCESS: int(self.final_success), "success": int(self.success)}
        for name, total in self.agent_returns.items():
            values[f"{name.removesuffix('reward')}return"] = total
        for key, (total, count) in self.info.items():
            values[f"info/{key}"] = total / count if "_mean" in key else total
        return values


def count_failure(in_a_row: int, failure: PhysicsFailure) -> int:
    """Counts an episode that physics cut short, and stops the run if that keeps happening."""
    if in_a_row + 1 >= _MAX_FAILURES_IN_A_ROW:
        raise UserError(f"physics failed in {in_a_row + 1} episodes in a row: {failure.message}")
    log.warning("Physics failed, so the episode is truncated: %s", failure.message)
    return in_a_row + 1
