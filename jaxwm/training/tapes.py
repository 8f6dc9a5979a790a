"""Adds up the episodes on a tape of ticks, for all environments at once."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxwm.envs.environment import FINAL_SUCCESS, SUCCESS_KEYS
from jaxwm.evaluation.episodes import Tally
from jaxwm.training.rollouts import Tick

# Thousands of environments end more episodes than a file of metrics should have rows.
_MAX_ROWS_PER_CALL = 16
_AGENT = "agent/"
_INFO = "info/"

Totals = dict[str, np.ndarray]


class Ended(NamedTuple):
    """The E episodes that have ended on a tape, in order."""

    ticks: np.ndarray  # [E].
    totals: Totals  # [E] each.


def add_up(running: Totals, tape: Tick, is_random: bool) -> tuple[Totals, Ended]:
    """Goes on from the `running` totals, [N], of the episodes that were under way."""
    # As on the host, an episode with random actions has no return by the agent's rewards.
    blank = np.nan if is_random else 0
    values = {
        "reward": tape.row["reward"],
        "simulator_steps": tape.simulator_steps,
        **{_INFO + name: x for name, x in tape.metrics.items()},
        **{_AGENT + name: x + blank for name, x in tape.agent_rewards.items()},
    }
    ticks, count = tape.has_started.shape
    # Each environment has a bin for its old episode, and one for each that could have started.
    bins = np.cumsum(tape.has_started, 0) + np.arange(count) * (ticks + 1)
    has_ended = tape.row["is_last"] & tape.has_stepped
    last_bins = bins[has_ended]
    later, ended = {}, {}
    for name, x in values.items():
        counted = np.where(tape.has_stepped, x, 0)
        sums = np.bincount(bins.ravel(), counted.ravel(), minlength=count * (ticks + 1))
        sums[:: ticks + 1] += running.get(name, 0)
        later[name] = sums[bins[-1]]
        ended[name] = sums[last_bins]
    return later, Ended(np.nonzero(has_ended)[0], ended)


def rows_of_metrics(of_hosts: Sequence[Ended]) -> list[tuple[int, dict[str, float]]]:
    """A row for each episode, or one with their means if they are many, and its last tick."""
    ticks = np.concatenate([x.ticks for x in of_hosts])
    if not len(ticks):
        return []
    totals = {
        name: np.concatenate([x.totals[name] for x in of_hosts]) for name in of_hosts[0].totals
    }
    order = np.argsort(ticks, kind="stable")
    groups = order[:, None] if len(order) <= _MAX_ROWS_PER_CALL else order[None]
    return [(int(ticks[x[-1]]), _means({k: v[x] for k, v in totals.items()})) for x in groups]


def _means(totals: Mapping[str, np.ndarray]) -> dict[str, float]:
    def under(prefix: str) -> Totals:
        return {k.removeprefix(prefix): x for k, x in totals.items() if k.startswith(prefix)}

    length = float(totals["simulator_steps"].mean())
    info = under(_INFO)
    successes = [info.pop(key) > 0 for key in SUCCESS_KEYS & info.keys()]
    final = info.pop(FINAL_SUCCESS, np.zeros(1))
    rewards = {name: float(x.mean()) for name, x in under(_AGENT).items()}
    tally = Tally(
        seed=0,
        reward=float(totals["reward"].mean()),
        agent_returns={name: x for name, x in rewards.items() if np.isfinite(x)},
        info={name: [float(x.mean()), length] for name, x in info.items()},
    )
    row = tally.values() | {"length": length, "episodes": len(totals["reward"])}
    if successes:
        row |= {FINAL_SUCCESS: float(final.mean()), "success": float(np.any(successes, 0).mean())}
    return row
