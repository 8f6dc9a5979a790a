"""Writes made-up datasets of any length in each format, with HalfCheetah's sizes."""

import json
import os
import pickle
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import h5py
import numpy as np
from gymnasium.spaces import Box

from jaxwm.data import rows
from jaxwm.data.config import DatasetConfig
from jaxwm.data.dataset import Dataset
from jaxwm.data.formats import native
from jaxwm.data.selection import Selection
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.spaces import read_spec

LENGTH = 1000  # Steps in an episode.
STATES, ACTIONS = Box(-1, 1, (17,)), Box(-1, 1, (6,))
SPEC = read_spec(STATES, ACTIONS, None)
# What a format has to be told.
_OPTIONS: dict[str, dict[str, Any]] = {
    "pickle": {"allow_pickle": True, "episode_length": LENGTH},
    "baselines": {"episode_length": LENGTH},
    "imitation": {"episode_length": LENGTH},
}

# `seen`, [E, T + 1, 17], `did`, [E, T, 6], and `got`, [E, T].
Episodes = tuple[np.ndarray, np.ndarray, np.ndarray]


def write(kind: str, folder: Path, steps: int) -> None:
    """Writes about this many steps of noise into an empty folder."""
    shapes = (LENGTH + 1, *STATES.shape), (LENGTH, *ACTIONS.shape), (LENGTH,)
    rng = np.random.default_rng(0)
    seen, did, got = (rng.random((steps // LENGTH, *x), np.float32) for x in shapes)
    WRITERS[kind](folder, (seen, did, got))


def read(kind: str, folder: Path) -> Selection:
    """Loads it as a run does."""
    path = folder / "noise-v0" if kind == "minari" else folder
    blocks = Dataset(path, DatasetConfig(**_OPTIONS.get(kind, {}))).blocks(SPEC)
    return Selection(blocks, rows.layout(SPEC), DatasetConfig(), np.random.default_rng(0))


def read_raw(folder: Path) -> None:
    """The floor: reads every array of every file with the library that wrote it, unchecked."""
    for path in filter(Path.is_file, folder.rglob("*")):
        if path.suffix == ".hdf5":
            with h5py.File(path) as file:
                file.visititems(lambda _, x: _drop(x[()]) if isinstance(x, h5py.Dataset) else None)
        elif path.suffix == ".npz":
            dict(np.load(path))
        else:
            readers: dict[str, Callable] = {
                ".npy": np.load,
                ".json": json.load,
                ".pkl": pickle.load,
            }
            with path.open("rb") as stream:
                readers[path.suffix](stream)


def _drop(_: object) -> None:
    """HDF5 ends a visit at the first result."""


def _table(episodes: Episodes) -> dict[str, np.ndarray]:
    seen, did, got = episodes
    named = {"observations": seen[:, :-1], "next_observations": seen[:, 1:]}
    table = {k: np.concatenate(x) for k, x in (named | {"actions": did, "rewards": got}).items()}
    is_last = np.arange(got.size) % LENGTH == LENGTH - 1
    return table | {"terminals": np.zeros_like(is_last), "timeouts": is_last}


def _each(episodes: Episodes) -> list[dict[str, np.ndarray]]:
    """Each episode in Dreamer's rows."""
    ones = np.ones(LENGTH + 1, np.float32)
    return [
        {
            "observation": seen,
            "action": np.pad(did, ((1, 0), (0, 0))),
            "reward": np.pad(got, (1, 0)),
            "discount": ones,
        }
        for seen, did, got in zip(*episodes, strict=True)
    ]


def _hdf5(path: Path, table: dict[str, np.ndarray], compression: str | None = None) -> None:
    with h5py.File(path, "w") as file:
        for key, values in table.items():
            file.create_dataset(key, data=values, compression=compression)


def _native(folder: Path, episodes: Episodes) -> None:
    native.write_header(folder, SPEC, EnvConfig("gym/Noise-v0"))
    blank, places = rows.blank(rows.layout(SPEC), LENGTH + 1), np.arange(LENGTH + 1)
    for number, x in enumerate(_each(episodes)):
        episode = blank._replace(
            observation={"state": x["observation"]},
            action=x["action"],
            reward=x["reward"],
            is_first=places == 0,
            is_last=places == LENGTH,
        )
        native.write_episode(folder, number, episode)


def _json(folder: Path, episodes: Episodes) -> None:
    table = {key: x.tolist() for key, x in _table(episodes).items()}
    (folder / "data.json").write_text(json.dumps(table))


def _minari(folder: Path, episodes: Episodes) -> None:
    import minari

    never, is_last = np.zeros(LENGTH, bool), np.arange(LENGTH) == LENGTH - 1
    buffer: Any = minari.data_collector.EpisodeBuffer
    ends = {"terminations": never, "truncations": is_last, "infos": {}}
    buffers = [
        buffer(observations=seen, actions=did, rewards=got, **ends)
        for seen, did, got in zip(*episodes, strict=True)
    ]
    home = mock.patch.dict(os.environ, MINARI_DATASETS_PATH=str(folder))
    with home, warnings.catch_warnings(action="ignore"):  # It asks for an author and the like.
        minari.create_dataset_from_buffers(
            "noise-v0", buffers, observation_space=STATES, action_space=ACTIONS
        )


def _dreamer(folder: Path, episodes: Episodes) -> None:
    for number, episode in enumerate(_each(episodes)):
        arrays: Any = episode
        np.savez_compressed(folder / f"episode_{number}_{LENGTH}.npz", **arrays)


def _chunks(folder: Path, episodes: Episodes) -> None:
    is_first = np.arange(LENGTH + 1) == 0
    for number, episode in enumerate(_each(episodes)):
        arrays: Any = episode | {"is_first": is_first, "is_terminal": np.zeros_like(is_first)}
        np.savez_compressed(folder / f"20240101T0-a{number}-a{number + 1}-{LENGTH + 1}", **arrays)


def _shards(folder: Path, episodes: Episodes) -> None:
    each = _each(episodes)
    table = {key: np.concatenate([x[key] for x in each]) for key in each[0]}
    kinds = np.tile([0, *[1] * (LENGTH - 1), 2], len(each))
    _hdf5(folder / "shard_1.hdf5", table | {"step_type": kinds})


def _corro(folder: Path, episodes: Episodes) -> None:
    (task := folder / "seed_1_goal_0.5").mkdir()
    names = {"observations": "obs", "next_observations": "next_obs"}
    for key, values in _table(episodes).items():
        np.save(task / names.get(key, key), values)


def _baselines(folder: Path, episodes: Episodes) -> None:
    x = _table(episodes)
    arrays = {"obs": x["observations"], "episode_starts": np.roll(x["timeouts"], 1)}
    _npz(folder, arrays | {"actions": x["actions"], "rewards": x["rewards"]})


def _imitation(folder: Path, episodes: Episodes) -> None:
    seen, did, got = map(np.concatenate, episodes)
    starts, ends = np.arange(LENGTH, len(got), LENGTH), np.ones(len(got) // LENGTH, bool)
    _npz(folder, {"obs": seen, "acts": did, "rews": got, "indices": starts, "terminal": ends})


def _robomimic(folder: Path, episodes: Episodes) -> None:
    table: dict[str, np.ndarray] = {}
    for number, (seen, did, got) in enumerate(zip(*episodes, strict=True)):
        own = {"obs/object": seen[:-1], "next_obs/object": seen[1:], "actions": did}
        own |= {"rewards": got, "dones": np.zeros(LENGTH, int)}
        table |= {f"data/demo_{number}/{key}": x for key, x in own.items()}
    _hdf5(folder / "low_dim.hdf5", table)


def _pickle(folder: Path, episodes: Episodes) -> None:
    dones = [False] * (LENGTH - 1) + [True]
    listed = [
        {"obs": list(seen), "actions": list(did), "rewards": got.tolist(), "dones": dones}
        for seen, did, got in zip(*episodes, strict=True)
    ]
    (folder / "episodes.pkl").write_bytes(pickle.dumps(listed))


def _npz(folder: Path, arrays: Any) -> None:
    np.savez(folder / "data.npz", **arrays)


WRITERS: dict[str, Callable[[Path, Episodes], None]] = {
    "jaxwm": _native,
    "d4rl": lambda folder, episodes: _hdf5(folder / "data.hdf5", _table(episodes), "gzip"),
    "npz": lambda folder, episodes: _npz(folder, _table(episodes)),
    "json": _json,
    "minari": _minari,
    "dreamer": _dreamer,
    "chunks": _chunks,
    "shards": _shards,
    "corro": _corro,
    "baselines": _baselines,
    "imitation": _imitation,
    "robomimic": _robomimic,
    "pickle": _pickle,
}
