"""Tables with one row per step: those of D4RL, OGBench, MBRL-Lib, PTGOOD and CORRO.

Row t holds an observation, the action taken there, and its reward.
"""

import functools
import glob
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxwm import files
from jaxwm.data import recording, rows, stored
from jaxwm.data.config import DatasetConfig
from jaxwm.data.frames import is_larger
from jaxwm.data.recording import Contents, Part, Recording, Task
from jaxwm.data.rows import Rows
from jaxwm.data.stored import Stored
from jaxwm.errors import UserError

# A table is converted in pieces of about this many rows, so that it is never in memory twice.
# A run's checksum of its dataset depends on where the pieces end.
_ROWS_PER_PIECE = 2**16
# Parsing takes several times a file's size in memory.
_MAX_JSON_BYTES = 2**30
_NEXT = "next_observations"
_KEYS = ("observations", "actions", "rewards", "terminals")
_MARKS = ("terminals", "timeouts", "episode_terminals", "masks")
_OPTIONAL_KEYS = (_NEXT, *_MARKS[1:])
# MBRL-Lib's names, of which `done` is from before it told the two endings apart.
_OTHER_NAMES = {
    "obs": "observations", "next_obs": _NEXT, "action": "actions", "reward": "rewards",
    "terminated": "terminals", "done": "terminals", "truncated": "timeouts",
}  # fmt: skip


def read_hdf5(paths: Sequence[Path], config: DatasetConfig) -> Contents:
    """Reads HDF5 files of one table each."""

    def parts(path: Path) -> Iterator[Part]:
        with stored.open_hdf5(path) as file:
            arrays = stored.hdf5(path, file)
            table, left_out = recording.select(path, arrays, _KEYS, _OPTIONAL_KEYS)
            yield from pieces(path, table, config.episode_length, left_out)

    return Contents("D4RL HDF5", recording.parts_of(paths, parts), takes_episode_length=True)


def read_npz(paths: Sequence[Path], config: DatasetConfig) -> Contents:
    """Reads npz files of one table each."""

    def parts(path: Path) -> Iterator[Part]:
        with stored.npz(path) as arrays:
            names = {key: _OTHER_NAMES.get(key.lower(), key) for key in arrays}
            if len(set(names.values())) < len(names):
                raise recording.unknown_format(path, arrays)
            named = {names[key]: array for key, array in arrays.items()}
            needed = [key for key in _KEYS if key != "rewards"]
            own, left_out = recording.select(path, named, needed, ("rewards", *_OPTIONAL_KEYS))
            for key, x in own.items():
                if (side := config.image_size) and x.pieces and is_larger(x.shape, x.dtype, side):
                    own[key] = Stored.of(stored.read_shrunk(path, key, x, side))
            table = {key: Stored.of(x) for key, x in stored.read(path, own).items()}
        if not (has_rewards := "rewards" in table):
            count = recording.rows_in(path, "actions", table["actions"])
            table["rewards"] = Stored.of(np.zeros(count))
            if "timeouts" not in table:  # OGBench's own files, in which nothing terminates.
                table.setdefault("masks", Stored.of(np.ones(count)))
        yield from pieces(path, table, config.episode_length, left_out, has_rewards)

    return Contents("npz table", recording.parts_of(paths, parts), takes_episode_length=True)


def read_json(paths: Sequence[Path], config: DatasetConfig) -> Contents:
    """Reads one JSON file, which holds one object of nested lists."""
    (path,) = paths
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise UserError(f"{path} is over 1 GiB, the limit for JSON; store the same keys as HDF5")
    stored.MemoryBudget().claim_file(path)
    with stored.reading(f"{path} as JSON"):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object, with keys such as 'observations'")
    if not recording.spelt(path, content, _KEYS):
        raise recording.unknown_format(path, content)
    lists, left_out = recording.select(path, content, _KEYS, _OPTIONAL_KEYS)
    table = {key: Stored.of(recording.numbers(path, key, x)) for key, x in lists.items()}
    parts = pieces(path, table, config.episode_length, left_out)
    return Contents("PTGOOD JSON", parts, takes_episode_length=True)


def pieces(
    path: Path,
    table: Mapping[str, Stored],
    limit: int | None,
    left_out: tuple[str, ...] = (),
    has_rewards: bool = True,
) -> Iterator[Part]:
    """Readers of consecutive runs of whole episodes."""
    count = recording.rows_in(path, "rewards", table["rewards"])
    steps = {key: x for key, x in table.items() if key not in _MARKS}
    for key, array in steps.items():
        if recording.rows_in(path, key, array) != count:
            raise UserError(
                f"{path}: {key!r} has shape {array.shape}, but 'rewards' has {count} rows"
            )
    if _NEXT in table and table[_NEXT].shape != table["observations"].shape:
        raise UserError(f"{path}: {_NEXT!r} and 'observations' differ in shape")
    if not count:
        return
    is_terminal, is_end = _endings(path, table, count, limit)
    is_unmarked = not (limit or _NEXT in table or (is_end & ~is_terminal)[:-1].any())
    marks_no_end = is_unmarked and not is_end.any()
    is_end[-1] = True
    stops = np.flatnonzero(is_end) + 1
    wanted = np.append(np.arange(_ROWS_PER_PIECE, count, _ROWS_PER_PIECE), count)
    cuts = np.unique(stops[np.searchsorted(stops, wanted)])

    def read(start: int, stop: int) -> Recording:
        span = slice(start, stop)
        rows = _rows(path, stored.read(path, steps, span), is_terminal[span], is_end[span])
        first = int(np.searchsorted(stops, start, side="right"))
        found = Recording(str(path), rows, first_episode=first, left_out=left_out)
        found = found._replace(may_hide_resets=is_unmarked, marks_no_end=marks_no_end)
        return found._replace(has_rewards=has_rewards)

    for start, stop in itertools.pairwise([0, *cuts.tolist()]):
        yield functools.partial(read, start, stop)


def _endings(
    path: Path, table: Mapping[str, Stored], count: int, limit: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """The steps that terminate, and the rows that are marked as an episode's last, both [N]."""
    keys = [key for key in _MARKS if key in table]
    values = stored.read(path, {key: table[key] for key in keys})
    marks = {key: recording.flags(path, key, x, count) for key, x in values.items()}
    if "masks" in marks:
        # As in OGBench, `terminals` then ends every trajectory, and a mask of 0 terminates.
        marks["timeouts"] = marks["terminals"] | marks.get("timeouts", False)
        marks["terminals"] = ~marks.pop("masks")
        keys = list(marks)
    is_terminal = marks["terminals"]
    is_end = np.logical_or.reduce(list(marks.values()))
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
    return is_terminal, is_end


def at_limit(is_end: np.ndarray, limit: int) -> np.ndarray:
    """The steps, [N], at which a time limit strikes, counting from each known end."""
    numbers = np.arange(1, len(is_end) + 1)
    since_start = numbers - np.maximum.accumulate(np.append(0, np.where(is_end, numbers, 0)[:-1]))
    return since_start % limit == 0


def are_same(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Which rows are equal in the coarser precision, [N]. A faulty value marks no reset."""
    if first.dtype.kind == second.dtype.kind == "f":
        coarser = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(over="ignore"):
            first = first.astype(coarser, copy=False)
            second = second.astype(coarser, copy=False)
    differs = (first != second) & np.isfinite(first) & np.isfinite(second)
    return ~differs.any(tuple(range(1, differs.ndim)))


def _rows(
    path: Path, table: Mapping[str, np.ndarray], is_terminal: np.ndarray, is_end: np.ndarray
) -> Rows:
    """The steps of whole episodes, [N, ...], as rows."""
    obs = table["observations"]
    rewards = recording.scalars(path, "rewards", table["rewards"])
    if _NEXT in table:
        next_obs = table[_NEXT]
        is_chained = np.append(are_same(next_obs[:-1], obs[1:]), False)
        is_end = is_end | ~is_chained
        is_kept = np.ones_like(is_end)
        # D4RL's own converter puts the next episode's first observation after a terminal step.
        is_unseen = is_terminal & is_chained
        next_obs[is_unseen] = obs[is_unseen]
        # Of a chained pair only the outcome is kept, which must not hide the other's fault.
        is_faulty = ~np.isfinite(obs).reshape(len(obs), -1).all(1)
        next_obs = next_obs.astype(np.result_type(next_obs, obs), copy=False)
        next_obs[is_faulty] = obs[is_faulty]
    else:
        # What followed an episode's last row is lost. A terminal step can do without it.
        next_obs = obs[np.arange(len(obs)) + ~is_end]
        is_kept = is_terminal | ~is_end
        is_unseen = is_terminal & is_end

    # Each step gives a row for its outcome, and an episode's first gives one more before that.
    is_start = np.roll(is_end, 1)
    steps, is_outcome = np.nonzero(np.stack([is_start, is_kept], 1))
    is_first = is_outcome == 0
    seen = next_obs[steps]
    seen[is_first] = obs[is_start]
    action = table["actions"][steps]
    reward = rewards[steps].astype(np.float64)
    terminates = is_terminal[steps] & ~is_first
    rows = recording.stream({"observations": seen}, action, reward, is_first, terminates)
    extras = {"dropped": np.zeros(len(steps)), "dropped_reward": np.zeros(len(steps))}
    extras["dropped"][rows.is_last] = ~is_kept[is_end]
    extras["dropped_reward"][rows.is_last] = np.where(is_kept, 0, rewards)[is_end]
    return rows._replace(is_unseen=is_unseen[steps] & ~is_first, extras=extras)


# CORRO's logs: a folder of .npy files for each task, named `seed_<n>_goal_<g1>_<g2>...`.

_FILES = {
    "observations": "obs.npy",
    "next_observations": "next_obs.npy",
    "actions": "actions.npy",
    "rewards": "rewards.npy",
    "terminals": "terminals.npy",
}


def find_task_folders(path: Path) -> list[Path]:
    """The task folders in `path` or its `data` folder, or that `path` names, by number."""
    for parent in filter(Path.is_dir, (path, path / "data")):
        if found := [x for x in parent.iterdir() if _is_task(x)]:
            return sorted(found, key=files.by_number)
    matches = [path] if path.exists() else map(Path, glob.glob(str(path)))
    return sorted((x for x in matches if _is_task(x.resolve())), key=files.by_number)


def read_task_folders(path: Path, folders: Sequence[Path], horizon: int | None) -> Contents:
    """Reads the `folders` found at `path`. `horizon` is the time limit in decisions, if known."""
    parts = [functools.partial(_log, x, index, horizon) for index, x in enumerate(folders)]
    tasks = [_task(folder.resolve()) for folder in folders]
    parent = folders[0].parent
    beside = parent.iterdir() if parent in (path, path / "data") else ()
    strays = recording.strays(beside, folders)
    contents = Contents("CORRO task folders", parts, True, {"action_repeat": 1}, tasks=tasks)
    return contents._replace(strays=strays, takes_episode_length=True)


def _is_task(path: Path) -> bool:
    return path.is_dir() and bool(re.match(r"(seed_\d+_)?goal_", path.name.lower()))


def _task(folder: Path) -> Task:
    try:
        vector = tuple(map(float, folder.name.lower().rpartition("goal_")[2].split("_")))
    except ValueError:
        vector = (np.nan,)
    if not np.isfinite(vector).all():
        raise UserError(f"{folder} should end in its task's numbers, as seed_1_goal_0.5_-1.0 does")
    return Task(folder.name, vector)


def _log(folder: Path, task: int, horizon: int | None) -> Recording:
    held = {path.name: path for path in folder.iterdir() if not path.name.startswith(".")}
    paths, others = recording.select(folder, held, _FILES.values())
    values = stored.read(folder, {name: stored.npy(path) for name, path in paths.items()})
    table = {key: recording.numbers(folder, name, values[name]) for key, name in _FILES.items()}
    length = len(table["observations"])
    if table["observations"].ndim == 3:  # [steps, episodes, ...]
        horizon = horizon or length
        for key, name in _FILES.items():
            if table[key].shape[:2] != table["observations"].shape[:2] or not length:
                raise UserError(f"{folder}: {name} has shape {table[key].shape}, unlike obs.npy")
        table = {k: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]) for k, x in table.items()}
    count = len(table["observations"])
    for key, name in _FILES.items():
        recording.numbers(folder, name, table[key], count)
    obs = table["observations"]
    next_obs = table["next_observations"]
    if obs.shape != next_obs.shape or not count:
        shapes = f"obs.npy has shape {obs.shape}, and next_obs.npy {next_obs.shape}"
        raise UserError(f"{folder}: {shapes}")

    is_break = np.append(~are_same(next_obs[:-1], obs[1:]), True)
    is_break[length - 1 :: length] = True
    is_timeout = at_limit(is_break, horizon) if horizon else np.zeros(count, bool)
    is_flagged = recording.flags(folder, "terminals.npy", table["terminals"], count)
    # Where play goes on after a flag, flags mean "on the goal", and nothing terminates.
    plays_on = (is_flagged & ~is_break & ~is_timeout).any()
    table |= {"terminals": is_flagged & ~is_timeout & ~plays_on, "timeouts": is_break | is_timeout}
    parts = pieces(folder, {key: Stored.of(x) for key, x in table.items()}, None)
    joined = rows.concatenate([read_part().rows for read_part in parts])
    return Recording(str(folder), joined, first_episode=0, task=task, left_out=others)
