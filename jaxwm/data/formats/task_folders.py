"""CORRO's logs: a folder of .npy files for each task, named `seed_<n>_goal_<g1>_<g2>...`."""

import functools
import glob
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxwm import files
from jaxwm.data import recording, rows, stored
from jaxwm.data.formats import flat
from jaxwm.data.recording import Contents, Recording, Task
from jaxwm.data.stored import Stored
from jaxwm.errors import UserError

_FILES = {
    "observations": "obs.npy",
    "next_observations": "next_obs.npy",
    "actions": "actions.npy",
    "rewards": "rewards.npy",
    "terminals": "terminals.npy",
}


def find(path: Path) -> list[Path]:
    """The task folders in `path` or its `data` folder, or that `path` names, by number."""
    for parent in filter(Path.is_dir, (path, path / "data")):
        if found := [x for x in parent.iterdir() if _is_task(x)]:
            return sorted(found, key=files.by_number)
    matches = [path] if path.exists() else map(Path, glob.glob(str(path)))
    return sorted((x for x in matches if _is_task(x.resolve())), key=files.by_number)


def read(path: Path, folders: Sequence[Path], horizon: int | None) -> Contents:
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

    is_break = np.append(~flat.are_same(next_obs[:-1], obs[1:]), True)
    is_break[length - 1 :: length] = True
    is_timeout = flat.at_limit(is_break, horizon) if horizon else np.zeros(count, bool)
    is_flagged = recording.flags(folder, "terminals.npy", table["terminals"], count)
    # Where play goes on after a flag, flags mean "on the goal", and nothing terminates.
    plays_on = (is_flagged & ~is_break & ~is_timeout).any()
    table |= {"terminals": is_flagged & ~is_timeout & ~plays_on, "timeouts": is_break | is_timeout}
    parts = flat.pieces(folder, {key: Stored.of(x) for key, x in table.items()}, None)
    joined = rows.concatenate([read_part().rows for read_part in parts])
    return Recording(str(folder), joined, first_episode=0, task=task, left_out=others)
