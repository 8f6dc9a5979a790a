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
_CHUNK_NAME = re.compile(r"\d{8}T\w+-(?P<id>\w+)-(?P<successor>\w+)-(?P<rows>\d+)")


def read_npz(paths: Sequence[Path]) -> Contents:
    """Files of one episode each, or chunks that their names link into streams."""
    links = {path: match for path in paths if (match := _CHUNK_NAME.fullmatch(path.stem))}
    if not links:
        return Contents("npz episodes", [functools.partial(_episode, path) for path in paths], True)
    if others := [path for path in paths if path not in links]:
        raise UserError(f"{others[0]} lies among DreamerV3's chunks, but is not named as one")
    # An open chunk is saved again at each checkpoint. The longest copy, or the linked one, wins.
    copies = sorted(paths, key=lambda x: (int(links[x]["rows"]), links[x]["successor"].strip("0")))
    by_id = {links[path]["id"]: path for path in copies}
    links = {path: match for path, match in links.items() if by_id[match["id"]] == path}
    successors, parts = {match["successor"] for match in links.values()}, []
    for path in (path for path in links if links[path]["id"] not in successors):
        chain = [path]
        while following := by_id.pop(links[chain[-1]]["successor"], None):
            chain.append(following)
        parts.append(functools.partial(_chunks, chain))
    return Contents("DreamerV3 chunks", parts, True)


def shard_episodes(path: Path, file: Mapping[str, Any]) -> Iterator[Any]:
    """Readers of the episodes in an open HDF5 shard."""
    step_type = recording.scalars(path, "step_type", file["step_type"])
    starts = np.flatnonzero(step_type == 0)
    if not len(starts) or starts[0]:
        raise UserError(f"{path}: 'step_type' must be 0 on the first row")
    columns = {key: x for key, x in file.items() if getattr(x, "shape", ())}
    for key, column in columns.items():
        if len(column) != len(step_type):
            raise UserError(
                f"{path}: {key!r} has {len(column)} rows, and 'step_type' has {len(step_type)}"
            )

    def read(source: str, span: slice) -> Recording:
        return _aligned(source, {k: recording.part(source, k, x, span) for k, x in columns.items()})

    for number, span in enumerate(map(slice, starts, [*starts[1:], None])):
        yield functools.partial(read, f"{path}, episode {number}", span)


def _episode(path: Path) -> Recording:
    arrays = files.read_arrays(path)
    if "stepid" in arrays:
        return _chunks([path])
    return _aligned(str(path), arrays)


def _aligned(source: str, arrays: Mapping[str, np.ndarray]) -> Recording:
    observation, action, reward, is_first, is_terminal = _columns(source, arrays)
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
    rows = recording.stream(observation, action, reward, is_first, is_terminal)
    return Recording(source, rows, "action", "reward")


def _chunk(path: Path) -> dict[str, np.ndarray]:
    """Its rows. Those beyond the count in its name are the writer's unused room."""
    arrays = files.read_arrays(path)
    recording.require(path, arrays, "is_first", "is_terminal")
    name = _CHUNK_NAME.fullmatch(path.stem)
    count = int(name["rows"]) if name else arrays["is_first"].size
    return {
        k: recording.numbers(path, k, np.atleast_1d(x)[:count], count) for k, x in arrays.items()
    }


def _chunks(paths: Sequence[Path]) -> Recording:
    parts = list(map(_chunk, paths))
    for path, part in zip(paths, parts, strict=True):
        recording.require(path, part, *parts[0])
        for key, first in parts[0].items():
            if part[key].shape[1:] != first.shape[1:]:
                raise UserError(f"{path}: the rows of {key!r} differ in size from {paths[0]}'s")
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
