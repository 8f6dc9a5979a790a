"""robomimic's HDF5: a group `data/demo_<n>` for each episode, with a row for each step."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxwm.data import recording, stored
from jaxwm.data.config import DatasetConfig
from jaxwm.data.recording import Contents, Part, Recording
from jaxwm.data.stored import Stored
from jaxwm.errors import UserError


def read(paths: Sequence[Path], config: DatasetConfig) -> Contents:
    """Reads every demonstration, whatever the filters in `mask` say."""
    parts = recording.parts_of(paths, functools.partial(_parts, limit=config.episode_length))
    return Contents("robomimic HDF5", parts, takes_episode_length=True)


def _parts(path: Path, limit: int | None) -> Iterator[Part]:
    def read_demo(name: str) -> Recording:
        source = f"{path}, {name}"
        arrays = stored.hdf5(source, groups["data"], name)
        demo = _demo(source, arrays, limit)
        return demo._replace(left_out=(*demo.left_out, *others))

    with stored.open_hdf5(path) as file:
        with stored.reading(path):
            groups, others = recording.select(path, dict(file.items()), ["data"])
            names = list(groups["data"])
            numbers = {x: int(x[5:]) for x in names if re.fullmatch(r"demo_\d+", x, re.IGNORECASE)}
        others += tuple(name for name in names if name not in numbers)
        for name in sorted(numbers, key=numbers.__getitem__):
            yield functools.partial(read_demo, name)


def _demo(source: str, arrays: Mapping[str, Stored], limit: int | None) -> Recording:
    own, others = recording.select(source, arrays, ["actions"], optional=["rewards", "dones"])
    count = recording.rows_in(source, "actions", own["actions"])
    if not count:
        raise UserError(f"{source} has no step")
    recording.require_within(source, count, limit)
    obs = _group(source, arrays, "obs", count)
    next_obs = _group(source, arrays, "next_obs", count)
    if not obs:
        raise UserError(f"{source} has no 'obs'; robomimic's dataset_states_to_obs.py adds them")
    shapes = [{key: array.shape for key, array in group.items()} for group in (obs, next_obs)]
    if next_obs and shapes[0] != shapes[1]:
        raise UserError(f"{source}: 'obs' and 'next_obs' differ in their keys or shapes")

    steps = stored.read(source, own)
    # Of `next_obs` only the last row is news. Without it, the last observation stands in.
    final = stored.read(source, next_obs or obs, slice(count - 1, count))
    observations = {k: np.concatenate([x, final[k]]) for k, x in stored.read(source, obs).items()}
    # `dones` is also set wherever the task is solved, and the demonstration goes on from there.
    is_done = recording.flags(source, "dones", steps.get("dones", np.zeros(count)), count)[-1]
    terminated = bool(is_done) and count != limit
    rewards = steps.get("rewards", np.zeros(count))
    episode = recording.episode(source, observations, steps["actions"], rewards, terminated)
    rows = episode.rows
    if not next_obs:
        rows = rows._replace(is_unseen=rows.is_last)
        rows = rows if terminated else recording.without_terminals(rows)
    used = {f"{group}/{key}".lower() for group in ("obs", "next_obs") for key in obs}
    left_out = tuple(x for x in others if x.lower() not in used)
    return episode._replace(rows=rows, left_out=left_out, has_rewards="rewards" in steps)


def _group(source: str, arrays: Mapping[str, Stored], name: str, count: int) -> dict[str, Stored]:
    """The numeric arrays in `obs` or `next_obs`, each [count, ...], by their keys there."""
    found = {}
    for key, array in arrays.items():
        group, _, inner = key.partition("/")
        if group.lower() == name and inner and recording.holds_numbers(array):
            recording.rows_in(source, key, array, count)
            found[inner] = array
    return found
