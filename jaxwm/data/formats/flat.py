"""Tables with one row per step: D4RL's HDF5, its `episode_terminals` look-alike, and PTGOOD's JSON.

Row t holds an observation, the action taken there, and its reward.
"""

import functools
import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxwm.data import recording
from jaxwm.data.config import DatasetConfig
from jaxwm.data.recording import Contents, Recording
from jaxwm.data.rows import Rows
from jaxwm.errors import UserError

# A table is converted in pieces of about this many rows, so that it is never in memory twice.
_ROWS_PER_PIECE = 2**16
# Parsing takes several times a file's size in memory.
_MAX_JSON_BYTES = 2**30
_NEXT = "next_observations"


def read_json(path: Path, config: DatasetConfig) -> Contents:
    """One object of nested lists."""
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise UserError(f"{path} is over 1 GiB, the limit for JSON; store the same keys as HDF5")
    try:
        table = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"cannot read {path} as JSON: {error}") from error
    if not isinstance(table, dict):
        raise UserError(f"{path} must hold one JSON object, with keys such as 'observations'")
    keys = ("observations", "actions", "rewards", "terminals", "timeouts", _NEXT)
    arrays = {key: recording.numbers(path, key, table[key]) for key in keys if key in table}
    return Contents("PTGOOD JSON", pieces(path, arrays, config.episode_length))


def pieces(path: Path, table: Mapping[str, Any], limit: int | None) -> Iterator[Any]:
    """Readers of consecutive runs of whole episodes. `table` may be an open HDF5 file."""
    recording.require(path, table, "observations", "actions", "rewards", "terminals")
    count = len(recording.scalars(path, "rewards", table["rewards"]))
    for key in ("observations", "actions", _NEXT):
        shape = getattr(table.get(key), "shape", None) or (None,)
        if key in table and shape[0] != count:
            raise UserError(f"{path}: {key!r} has shape {shape}, but 'rewards' has {count} rows")
    if _NEXT in table and table[_NEXT].shape != table["observations"].shape:
        raise UserError(f"{path}: {_NEXT!r} and 'observations' differ in shape")
    if not count:
        return
    is_terminal, is_end = _endings(path, table, count, limit)
    stops = np.flatnonzero(is_end) + 1
    cuts = np.unique(
        stops[np.searchsorted(stops, [*range(_ROWS_PER_PIECE, count, _ROWS_PER_PIECE), count])]
    )
    for start, stop in itertools.pairwise([0, *cuts]):
        ends = is_terminal[start:stop], is_end[start:stop]
        yield functools.partial(
            _piece, path, table, slice(start, stop), *ends, int(is_end[:start].sum())
        )


def _endings(
    path: Path, table: Mapping[str, Any], count: int, limit: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """The steps that terminate, and the rows after which another episode begins, both [N]."""
    keys = [key for key in ("terminals", "timeouts", "episode_terminals") if key in table]
    marks = {key: recording.flags(path, key, table[key], count) for key in keys}
    is_terminal, is_end = marks["terminals"], np.logical_or.reduce(list(marks.values()))
    if "episode_terminals" in marks:
        # AgileRL's files also flag the row before a terminal step. Play goes on after that row.
        is_final = is_terminal & marks["episode_terminals"]
        is_early = is_terminal & ~is_final & np.append(is_final[1:], False)
        is_terminal = is_terminal & ~is_early
        is_end &= ~is_early
    if limit:
        if used := [key for key in keys[1:] if (marks[key] & ~marks["terminals"])[:-1].any()]:
            raise UserError(f"dataset.episode_length would do nothing: {path} has {used[0]!r}")
        is_end |= at_limit(is_end, limit)
    elif len(marks) == 1 and _NEXT not in table:
        raise UserError(
            f"{path} has neither 'timeouts' nor {_NEXT!r}, so its time limits are unmarked; set "
            "dataset.episode_length to the limit in decisions"
        )
    is_end[-1] = True
    return is_terminal, is_end


def at_limit(is_end: np.ndarray, limit: int) -> np.ndarray:
    """The steps, [N], at which a time limit strikes, counting from each known end."""
    numbers = np.arange(1, len(is_end) + 1)
    since_start = numbers - np.maximum.accumulate(np.append(0, (numbers * is_end)[:-1]))
    return since_start % limit == 0


def are_same(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Which rows are equal in the coarser precision, [N]. A faulty value marks no reset."""
    if first.dtype.kind == second.dtype.kind == "f":
        coarser = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(over="ignore"):
            first, second = first.astype(coarser, copy=False), second.astype(coarser, copy=False)
    differs = (first != second) & np.isfinite(first) & np.isfinite(second)
    return ~differs.any(tuple(range(1, differs.ndim)))


def _piece(
    path: Path, table: Any, span: slice, is_terminal: np.ndarray, is_end: np.ndarray, first: int
) -> Recording:
    def read(key: str) -> np.ndarray:
        return recording.part(path, key, table[key], span)

    observation, action, reward = read("observations"), read("actions"), read("rewards").reshape(-1)
    if _NEXT in table:
        following = read(_NEXT)
        is_chained = np.append(are_same(following[:-1], observation[1:]), False)
        is_end, is_kept = is_end | ~is_chained, np.ones_like(is_end)
        # D4RL's own converter puts the next episode's first observation after a terminal step.
        is_unseen = is_terminal & is_chained
        following[is_unseen] = observation[is_unseen]
        # Of a chained pair only the outcome is kept, which must not hide the other's fault.
        is_faulty = ~np.isfinite(observation).reshape(len(observation), -1).all(1)
        following = following.astype(np.result_type(following, observation), copy=False)
        following[is_faulty] = observation[is_faulty]
    else:
        # What followed an episode's last row is lost. A terminal step can do without it.
        following = observation[np.arange(len(observation)) + ~is_end]
        is_kept, is_unseen = is_terminal | ~is_end, is_terminal & is_end

    # Each step gives a row for its outcome, and an episode's first gives one more before that.
    is_start = np.roll(is_end, 1)
    steps, is_outcome = np.nonzero(np.stack([is_start, is_kept], 1))
    is_first = is_outcome == 0
    seen, action, reward = following[steps], action[steps], reward[steps].astype(np.float64)
    seen[is_first], action[is_first], reward[is_first] = observation[is_start], 0, 0
    is_last = np.roll(is_first, -1)
    lost = np.zeros((2, len(steps)))
    lost[:, is_last] = ~is_kept[is_end], np.where(is_kept, 0, read("rewards").reshape(-1))[is_end]
    flags = is_first, is_last, is_terminal[steps] & ~is_first, is_unseen[steps] & ~is_first
    extras = dict(zip(("dropped", "dropped_reward"), lost, strict=True))
    rows = Rows({"observations": seen}, action, reward, *flags, np.ones_like(is_first), extras)
    return Recording(str(path), rows, first_episode=first)
