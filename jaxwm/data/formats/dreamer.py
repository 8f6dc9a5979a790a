"""The npz files of Dreamer, ExORL and V-D4RL, and V-D4RL's HDF5 shards.

These hold rows as jaxwm does. Only DreamerV3's chunks put an action on the row where it is taken.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxwm.data import recording, stored
from jaxwm.data.config import DatasetConfig
from jaxwm.data.recording import Contents, Part, Recording
from jaxwm.data.rows import Rows
from jaxwm.data.stored import Stored
from jaxwm.errors import UserError

_KEYS = ("action", "reward")
_MARKS = ("discount", "is_first", "is_last", "is_terminal", "step_type")
_NOT_OBSERVED = re.compile(r"is_\w+|physics|log.*|stepid|reset|id", re.IGNORECASE)
# DreamerV3 stores its model's state with each row. The 2024 release has the last two names.
_LATENT = re.compile(r"(enc|dyn|dec)/.*|consec|deter|stoch", re.IGNORECASE)
_CHUNK_NAME = re.compile(r"\d{8}T\w+-(?P<id>\w+)-(?P<successor>\w+)-(?P<rows>\d+)")


def read_npz(paths: Sequence[Path], config: DatasetConfig) -> Contents:
    """Reads files of one episode each, or chunks that their names link into streams."""
    links = {path: match for path in paths if (match := _CHUNK_NAME.fullmatch(path.stem))}
    if not links:
        return Contents("npz episodes", [functools.partial(_episode, path) for path in paths], True)
    if others := [path for path in paths if path not in links]:
        raise UserError(f"{others[0]} lies among DreamerV3's chunks, but is not named as one")
    # An open chunk is saved again at each checkpoint. The longest copy, or the linked one, wins.
    copies = sorted(paths, key=lambda x: (int(links[x]["rows"]), links[x]["successor"].strip("0")))
    by_id = {links[path]["id"]: path for path in copies}
    links = {path: match for path, match in links.items() if by_id[match["id"]] == path}
    successors = {match["successor"] for match in links.values()}
    chains = []
    for path in (path for path in links if links[path]["id"] not in successors):
        chain = [path]
        while following := by_id.pop(links[chain[-1]]["successor"], None):
            chain.append(following)
        chains.append(chain)
    parts = [functools.partial(_chunks, chain) for chain in chains]
    strays = recording.strays(paths, itertools.chain(*chains))
    return Contents("DreamerV3 chunks", parts, True, strays=strays)


def read_shards(paths: Sequence[Path], config: DatasetConfig) -> Contents:
    """Reads HDF5 files of many episodes each."""
    return Contents("V-D4RL HDF5", recording.parts_of(paths, _shard_episodes), True)


def _shard_episodes(path: Path) -> Iterator[Part]:
    with stored.open_hdf5(path) as file:
        arrays = stored.hdf5(path, file)
        own, _ = recording.select(path, arrays, ["step_type"])
        step_type = recording.scalars(path, "step_type", stored.read(path, own)["step_type"])
        starts = np.flatnonzero(step_type == 0).tolist()
        if not starts or starts[0]:
            raise UserError(f"{path}: 'step_type' must be 0 on the first row")
        nested = tuple(key for key in arrays if "/" in key)
        columns, left_out = _columns(path, {k: x for k, x in arrays.items() if k not in nested})

        def read(number: int, start: int, stop: int) -> Recording:
            source = f"{path}, episode {number}"
            rows = _aligned(source, stored.read(source, columns, slice(start, stop)))
            return Recording(source, rows, *_KEYS, left_out=left_out + nested)

        for number, edges in enumerate(itertools.pairwise([*starts, len(step_type)])):
            yield functools.partial(read, number, *edges)


def _episode(path: Path) -> Recording:
    with stored.npz(path) as arrays:
        if "stepid" in arrays:
            return _chunks([path])
        columns, left_out = _columns(path, arrays)
        rows = _aligned(str(path), stored.read(path, columns))
    return Recording(str(path), rows, *_KEYS, left_out=left_out)


def _columns(
    source: object, arrays: Mapping[str, Stored]
) -> tuple[dict[str, Stored], tuple[str, ...]]:
    """The arrays to read, all [N, ...], and the keys of the others."""
    own, others = recording.select(source, arrays, _KEYS, optional=_MARKS)
    count = recording.rows_in(source, "reward", own["reward"])
    for key, array in own.items():
        recording.rows_in(source, key, array, count)
    candidates = [key for key in others if not _NOT_OBSERVED.fullmatch(key)]
    numeric = [key for key in candidates if recording.holds_numbers(arrays[key])]
    # An array of another length describes the whole episode, as a seed or a goal does.
    observed = {key: arrays[key] for key in numeric if arrays[key].shape[0] == count}
    if numeric and not observed:
        recording.rows_in(source, numeric[0], arrays[numeric[0]], count)
    if not observed or not count:
        raise UserError(f"{source} holds no observation")
    return own | observed, tuple(key for key in others if key not in observed)


def _aligned(source: str, arrays: Mapping[str, np.ndarray]) -> Rows:
    observation, action, reward, is_first, is_terminal = _fields(source, arrays)
    count = len(reward)
    inner_marks = {
        "is_first": is_first[1:],
        "is_terminal" if "is_terminal" in arrays else "discount": is_terminal[:-1],
    }
    if "is_last" in arrays:
        inner_marks["is_last"] = recording.flags(source, "is_last", arrays["is_last"], count)[:-1]
    if "step_type" in arrays:
        kinds = recording.scalars(source, "step_type", arrays["step_type"], count)
        inner_marks["step_type"] = kinds[1:-1] != 1
    if keys := [key for key, marks in inner_marks.items() if marks.any()]:
        raise UserError(f"{source}: {keys[0]!r} marks more than one episode")
    if action[0].any() or reward[0]:
        raise UserError(
            f"{source}: row 0 of 'action' and 'reward' is not zero, so it is unclear whether a row "
            "holds the action before its observation or the one after"
        )
    return recording.stream(observation, action, reward, is_first, is_terminal)


def _chunk(
    path: Path, budget: stored.MemoryBudget
) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    """A chunk's rows, and the keys left out. Rows beyond the count in its name are unused room."""
    with stored.npz(path) as arrays:
        latents = tuple(filter(_LATENT.fullmatch, arrays))
        columns, left_out = _columns(path, {k: x for k, x in arrays.items() if k not in latents})
        recording.require(path, columns, "is_first", "is_terminal")
        values = stored.read(path, columns, budget=budget)
    name = _CHUNK_NAME.fullmatch(path.stem)
    count = int(name["rows"]) if name else len(values["reward"])
    used = {key: recording.numbers(path, key, x[:count], count) for key, x in values.items()}
    return used, left_out + latents


def _chunks(paths: Sequence[Path]) -> Recording:
    budget = stored.MemoryBudget()
    parts, left_out = zip(*(_chunk(path, budget) for path in paths), strict=True)
    for path, part in zip(paths, parts, strict=True):
        recording.require(path, part, *parts[0])
        recording.require(paths[0], parts[0], *part)
        for key, first in parts[0].items():
            if part[key].shape[1:] != first.shape[1:]:
                raise UserError(f"{path}: the rows of {key!r} differ in size from {paths[0]}'s")
    arrays = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    arrays["action"] = np.roll(arrays["action"], 1, axis=0)
    rows = recording.stream(*_fields(str(paths[0]), arrays))
    unread = tuple(set(itertools.chain(*left_out)))
    # The policy's samples are stored as they are. A wrapper clips them for the environment.
    return Recording(str(paths[0]), rows, *_KEYS, 0, left_out=unread, is_unclipped=True)


def _fields(
    source: str, arrays: Mapping[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The arguments of `recording.stream`."""
    reward = recording.scalars(source, "reward", arrays["reward"])
    count = len(reward)
    observation = {key: x for key, x in arrays.items() if key not in _KEYS + _MARKS}
    is_first = recording.flags(source, "is_first", arrays.get("is_first", np.zeros(count)), count)
    if "is_terminal" in arrays:
        is_terminal = recording.flags(source, "is_terminal", arrays["is_terminal"], count)
    else:
        recording.require(source, arrays, "discount")
        is_terminal = recording.scalars(source, "discount", arrays["discount"], count) == 0
        is_terminal[:1] = False  # A reset has no discount, and some writers store a zero.
    return observation, arrays["action"], reward, is_first, is_terminal
