"""Hindsight relabelling (Andrychowicz et al. 2017): windows get goals that their episode reached.

The replay keeps the real goals and rewards. A batch's new ones follow from its generator and the
rows, so nothing more needs to be saved.
"""

import threading
from collections.abc import Callable, Sequence

import numpy as np

from jaxwm.data.replay import PADDING, BatchIndices, Replay
from jaxwm.data.rows import observation_name
from jaxwm.envs.goals import GoalSteps, Verdicts
from jaxwm.envs.spec import ACHIEVED_GOAL, DESIRED_GOAL
from jaxwm.errors import UserError

_ACHIEVED, _DESIRED = observation_name(ACHIEVED_GOAL), observation_name(DESIRED_GOAL)
# Rounding can put a step on the other side of a threshold, and a task may move a goal once met.
_ODD_SHARE, _ODD_STEPS = 0.1, 3
_TOLERANCE = 1e-3
# A row's key is its number plus this times its stream, so that one sorted array serves them all.
_STREAM_SPAN = 2**46
# The windows that are drawn for each that a batch gets.
CANDIDATES = 8
# An episode is idle if what it achieves has changed by less than this share of the way to its goal.
_LEAST_MOVE = 0.1

Judge = Callable[[GoalSteps], Verdicts]


class Hindsight:
    """Chooses later goals for a replay's windows, and has a `judge` say what they then earn."""

    def __init__(self, replay: Replay, judge: Judge) -> None:
        self._replay = replay
        self._judge = judge
        self._lock = threading.Lock()  # Batches may be gathered on threads.
        self._starts = np.zeros(0, np.int64)  # The keys of the rows that begin an episode.
        self._seen = np.zeros_like(replay.written)

    def favouring_moves(self, candidates: BatchIndices, size: int, step: int) -> BatchIndices:
        """The first `size` windows of [K, B, T], passing over most of those from idle episodes.

        Where a robot seldom touches its object, nearly every new goal would be met from the start,
        and teach nothing. The first quarter is taken as it comes, so that no episode goes unseen.
        """
        streams, numbers = self._replay.rows_at(candidates.slots[..., step])
        first, last = self._episodes(streams, numbers)
        start, end, goal = (
            self._replay.column(name, streams, rows).reshape(*rows.shape, -1).astype(np.float32)
            for name, rows in ((_ACHIEVED, first), (_ACHIEVED, last), (_DESIRED, first))
        )
        moved, way = (np.linalg.norm(x - start, axis=-1) for x in (end, goal))
        is_idle = moved < _LEAST_MOVE * way
        is_idle[:, : size // 4] = False
        chosen = np.argsort(is_idle, kind="stable")[:, :size, None]
        return candidates.map(lambda x: np.take_along_axis(x, chosen, 1))

    def with_goals(
        self, indices: BatchIndices, share: float, step: int, rngs: Sequence[np.random.Generator]
    ) -> BatchIndices:
        """Gives a `share` of the windows, [K, B, T], a goal from their row `step` or later."""
        streams, numbers = self._replay.rows_at(indices.slots[..., step])
        draws = np.array([rng.random((2, numbers.shape[1])) for rng in rngs])
        choices = self._episodes(streams, numbers)[1] - numbers + 1
        later = numbers + (draws[:, 0] * choices).astype(int)
        slots = self._replay.ending_at(streams, later, 1).slots
        goals = np.where(draws[:, 1, :, None] < share, slots, PADDING)
        return indices._replace(goals=np.broadcast_to(goals, indices.slots.shape))

    def relabelled(self, indices: BatchIndices) -> dict[str, np.ndarray]:
        """The stored arrays that the new goals change, for all of `indices`."""
        arrays = self._replay.take(indices.slots, (_DESIRED, "reward", "is_terminal"))
        has_new = indices.goals != PADDING
        if not has_new.any():
            return arrays
        own = self._replay.take(indices.slots[has_new], (_ACHIEVED, "is_first"))
        goals = self._replay.take(indices.goals[has_new], (_ACHIEVED,))[_ACHIEVED]
        own_goals, rewards, ends = (x[has_new] for x in arrays.values())
        with self._lock:
            verdicts = self._judge(GoalSteps(own[_ACHIEVED], own_goals, goals, ends))
        is_step = ~own["is_first"]
        _require_same_rewards(rewards[is_step], verdicts.own_reward[is_step])
        arrays[_DESIRED][has_new] = goals
        arrays["reward"][has_new] = verdicts.reward * is_step
        arrays["is_terminal"][has_new] = verdicts.is_terminal & is_step
        return arrays

    def _episodes(self, streams: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last row that the replay has of the episode of each of these rows."""
        with self._lock:
            self._note_new_episodes()
            starts = self._starts
        origins = streams * _STREAM_SPAN
        places = np.searchsorted(starts, origins + numbers, side="right")
        edges = np.concatenate([[0], starts, [np.iinfo(np.int64).max]])
        first = np.maximum(edges[places] - origins, self._replay.oldest[streams])
        return first, np.minimum(edges[places + 1] - origins, self._replay.written[streams]) - 1

    def _note_new_episodes(self) -> None:
        replay = self._replay
        counts = replay.written - np.maximum(self._seen, replay.oldest)
        streams, numbers = replay.locate(np.arange(counts.sum()), counts)
        self._seen = replay.written.copy()
        if (is_first := replay.column("is_first", streams, numbers)).any():
            owners, earlier = np.divmod(self._starts, _STREAM_SPAN)
            kept = self._starts[earlier >= replay.oldest[owners]]
            self._starts = np.union1d(kept, (streams * _STREAM_SPAN + numbers)[is_first])


def _require_same_rewards(stored: np.ndarray, computed: np.ndarray) -> None:
    """Refuses rewards that are not those of `compute_reward`, since relabelling would mix two."""
    largest = np.abs(stored).max(initial=0)
    odd = np.flatnonzero(~(np.abs(computed - stored) <= _TOLERANCE * largest))
    if len(odd) > max(_ODD_SHARE * len(stored), _ODD_STEPS):
        raise UserError(
            f"hindsight needs rewards that follow from the two goals alone, but a step earned "
            f"{stored[odd[0]]:.4g} where compute_reward gives {computed[odd[0]]:.4g}. Leave out "
            "any wrapper or term that changes the reward, or set replay.hindsight=0"
        )
