"""The npz files of Dreamer, ExORL and V-D4RL, and V-D4RL's HDF5 shards.

These hold rows as jaxwm does. Only DreamerV3's chunks put an action on the row where it is taken.
"""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxwm import files
from jaxwm.data import recording
from jaxwm.data.recording import Contents, Recording
from jaxwm.errors import UserError

_NOT_OBSERVED = re.compile(r"action|reward|discount|is_\w+|physics|log.*|step_type|stepid|reset|id")
_CHUNK_NAME = re.compile(r"\d{8}T\w+-(?P<id>\w+)-(?P<successor>\w+)-\d+")


def read_npz(paths: Sequence[Path]) -> Contents:
    """Files of one episode each, or chunks that their names link into streams."""
    links = {path: match for path in paths if (match := _CHUNK_NAME.fullmatch(path.stem))}
    if not links:
        return Contents("npz episodes", [functools.partial(_episode, path) for path in paths], True)
    if others := [path for path in paths if path not in links]:
        raise UserError(f"{others[0]} lies among DreamerV3's chunks, but is not named as one")
    by_id = {match["id"]: path for path, match in links.items()}
    successors, parts = {match["successor"] for match in links.values()}, []
    for path in (path for path in paths if links[path]["id"] not in successors):
        chain = [path]
        while following := by_id.pop(links[chain[-1]]["successor"], None):
            chain.append(following)
        parts.append(functools.partial(_chunks, chain))
    return Contents("DreamerV3 chunks", parts, True)


def shard_episodes(path: Path, file: Mapping[str, Any]) -> Iterator[Any]:
    """Readers of the episodes in an open HDF5 shard."""
    starts = np.flatnonzero(recording.scalars(path, "step_type", file["step_type"]) == 0)
    if not len(starts) or starts[0]:
        raise UserError(f"{path}: 'step_type' must be 0 on the first row")
    for number, span in enumerate(map(slice, starts, [*starts[1:], None])):
        yield lambda n=number, s=span: _aligned(
            f"{path}, episode {n}", {k: file[k][s] for k in file}
        )


def _episode(path: Path) -> Recording:
    arrays = files.read_arrays(path)
    if "stepid" in arrays:
        return _chunks([path])
    return _aligned(str(path), arrays)


def _aligned(source: str, arrays: Mapping[str, np.ndarray]) -> Recording:
    observation, action, reward, is_first, is_terminal = _columns(source, arrays)
    if is_first[1:].any() or is_terminal[:-1].any():
        ending = "is_terminal" if "is_terminal" in arrays else "discount"
        key = "is_first" if is_first[1:].any() else ending
        raise UserError(f"{source}: {key!r} marks more than one episode")
    if action[0].any() or reward[0]:
        raise UserError(
            f"{source}: row 0 of 'action' and 'reward' is not zero, so it is unclear whether a row "
            "holds the action before its observation or the one after"
        )
    rows = recording.stream(observation, action, reward, is_first, is_terminal)
    return Recording(source, rows, "action", "reward")


def _chunks(paths: Sequence[Path]) -> Recording:
    parts = [files.read_arrays(path) for path in paths]
    for path, part in zip(paths, parts, strict=True):
        recording.require(path, part, "is_first", "is_terminal", *parts[0])
    arrays = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    observation, action, *rest = _columns(str(paths[0]), arrays)
    rows = recording.stream(observation, np.roll(action, 1, axis=0), *rest)
    return Recording(str(paths[0]), rows, "action", "reward", 0)


def _columns(source: str, arrays: Mapping[str, np.ndarray]) -> tuple[Any, ...]:
    recording.require(source, arrays, "action", "reward")
    reward = recording.scalars(source, "reward", arrays["reward"])
    count, keys = len(reward), [key for key in arrays if not _NOT_OBSERVED.fullmatch(key)]
    if not keys or not count:
        raise UserError(f"{source} holds no observation")
    observation = {key: recording.numbers(source, key, arrays[key], count) for key in keys}
    is_first = recording.flags(source, "is_first", arrays.get("is_first", np.zeros(count)), count)
    if "is_terminal" in arrays:
        is_terminal = recording.flags(source, "is_terminal", arrays["is_terminal"], count)
    else:
        recording.require(source, arrays, "discount")
        is_terminal = recording.scalars(source, "discount", arrays["discount"], count) == 0
        is_terminal[0] = False  # A reset has no discount, and some writers store a zero.
    action = recording.numbers(source, "action", arrays["action"], count)
    return observation, action, reward, is_first, is_terminal
