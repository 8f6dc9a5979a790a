"""stable-worldmodel's HDF5: one array for each column, and each episode's place in those.

Row t holds a frame, the reward that came with it, and the action that was then taken.
"""

import functools
import importlib
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import h5py
import numpy as np

from jaxwm.data import recording, stored
from jaxwm.data.config import DatasetConfig
from jaxwm.data.recording import Contents, Part, Recording
from jaxwm.data.stored import Stored
from jaxwm.errors import UserError

_PLACES = ("ep_offset", "ep_len")
_OBSERVED = ("pixels", "proprio", "state", "observation")


def read(paths: Sequence[Path], config: DatasetConfig) -> Contents:
    """Reads an episode at a time. With `image_size`, it observes the frames alone."""

    def parts(path: Path) -> Iterator[Part]:
        with stored.open_hdf5(path) as file:
            arrays = stored.hdf5(path, file)
            observed = _OBSERVED[:1] if config.image_size and "pixels" in arrays else _OBSERVED
            optional = (*observed, "reward")
            table, left_out = recording.select(path, arrays, (*_PLACES, "action"), optional)
            if not table.keys() & set(observed):
                raise UserError(f"{path} has none of {', '.join(map(repr, observed))}")
            _load_filters(path, table)
            places = stored.read(path, {key: table.pop(key) for key in _PLACES})
            for number, span in enumerate(_spans(path, places, table)):
                yield functools.partial(
                    _episode, f"{path}, episode {number}", table, span, left_out
                )

    return Contents("stable-worldmodel HDF5", recording.parts_of(paths, parts))


def _load_filters(path: Path, table: Mapping[str, Stored]) -> None:
    """The published files are compressed with Blosc, which HDF5 knows only through a plug-in."""
    for key, array in table.items():
        values = array.values()
        assert isinstance(values, h5py.Dataset)
        if not all(map(h5py.h5z.filter_avail, values.filter_ids)):
            if not importlib.util.find_spec("hdf5plugin"):
                raise UserError(f'{path}: {key!r} needs the blosc extra: pip install ".[blosc]"')
            importlib.import_module("hdf5plugin")


def _spans(
    path: Path, places: Mapping[str, np.ndarray], table: Mapping[str, Stored]
) -> list[slice]:
    count = recording.rows_in(path, "action", table["action"])
    for key, array in table.items():
        recording.rows_in(path, key, array, count)
    starts = recording.scalars(path, "ep_offset", places["ep_offset"]).astype(np.int64)
    stops = starts + recording.scalars(path, "ep_len", places["ep_len"], len(starts)).astype(int)
    if not ((starts >= np.append(0, stops[:-1])) & (starts <= stops) & (stops <= count)).all():
        raise UserError(f"{path}: 'ep_offset' and 'ep_len' do not divide its {count:,} rows")
    return [slice(*x) for x in zip(starts.tolist(), stops.tolist(), strict=True) if x[0] < x[1]]


def _episode(
    source: str, table: Mapping[str, Stored], span: slice, left_out: tuple[str, ...]
) -> Recording:
    columns = stored.read(source, table, span)
    actions, has_rewards = columns.pop("action")[:-1], "reward" in columns
    rewards = columns.pop("reward")[1:] if has_rewards else np.zeros(len(actions))
    found = recording.episode(source, columns, actions, rewards, terminated=False)
    return found._replace(action_key="action", left_out=left_out, has_rewards=has_rewards)
