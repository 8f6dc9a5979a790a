"""Tells a dataset's format from its layout and contents, or failing that from its suffix."""

import glob
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py

from jaxwm import files
from jaxwm.data.config import DatasetConfig
from jaxwm.data.formats import dreamer, flat, minari, native, pickled, task_folders
from jaxwm.data.recording import Contents
from jaxwm.errors import UserError

_SIGNATURES = {b"\x89HDF": "HDF5", b"PK": "npz", b"\x80": "pickle"}
# In a folder, these are data even if they are too damaged to be recognised.
_DATA_SUFFIXES = {".npz": "npz", ".h5": "HDF5", ".hdf5": "HDF5", ".pkl": "pickle"}


def read(path: Path, config: DatasetConfig, horizon: int | None) -> Contents:
    """Opens a file, a folder or a glob pattern. `horizon` is that of a family of tasks."""
    if (path / native.HEADER).is_file():
        return native.read_dataset(path)
    if (path / "config.json").is_file() and (path / "metrics.jsonl").is_file():
        return native.read_run(path)
    if not files.is_local(path):
        raise UserError(f"{path} is no jaxwm dataset or run; copy other formats to a local disk")
    if folders := task_folders.find(path):
        return task_folders.read(folders, config.episode_length or horizon)
    for folder in (path / "data", path, path.parent if path.name == minari.TABLE else path):
        if minari.is_in(folder):
            return minari.read(folder)
    kind, paths = _data_files(path)
    if kind == "npz" and (paths[0].parent / native.HEADER).is_file():
        if len({path.parent for path in paths}) > 1:
            raise UserError(f"{path} matches episodes of several jaxwm datasets; name one")
        return native.read_dataset(paths[0].parent, paths)
    if kind == "npz":
        return dreamer.read_npz(paths)
    if kind == "pickle":
        return pickled.read(paths, config)
    if kind == "JSON":
        return flat.read_json(paths[0], config)
    with _open(paths[0]) as file:
        is_shard = "step_type" in file
    return Contents(
        "V-D4RL HDF5" if is_shard else "D4RL HDF5", _hdf5(paths, is_shard, config), is_shard
    )


def _data_files(path: Path) -> tuple[str, list[Path]]:
    if path.is_file():
        return _kind(path) or "JSON", [path]
    folder = path / "buffer" if (path / "buffer").is_dir() else path
    found = folder.iterdir() if folder.is_dir() else map(Path, glob.glob(str(path)))
    visible = sorted((p for p in found if p.is_file() and p.name[0] != "."), key=files.by_number)
    kinds = {p: kind for p in visible if (kind := _kind(p))}
    if not kinds and len(visible) == 1 and visible[0].suffix.lower() == ".json":
        return "JSON", visible
    if not kinds:
        exists = visible or path.exists()
        cause = "it has no npz, HDF5, pickle or lone JSON file" if exists else "it does not exist"
        raise UserError(f"{path} is not a dataset: {cause}")
    examples = {kind: p.name for p, kind in reversed(kinds.items())}
    if len(examples) > 1:
        mixed = " and ".join(f"{kind} ({name})" for kind, name in sorted(examples.items()))
        raise UserError(f"{path} mixes {mixed}; name one, or use a glob pattern")
    return next(iter(examples)), list(kinds)


def _kind(path: Path) -> str | None:
    with path.open("rb") as file:
        head = file.read(4)
    by_content = (kind for signature, kind in _SIGNATURES.items() if head.startswith(signature))
    return next(by_content, _DATA_SUFFIXES.get(path.suffix.lower()))


def _hdf5(paths: Sequence[Path], is_shard: bool, config: DatasetConfig) -> Iterator[Any]:
    for path in paths:
        with _open(path) as file:
            if "episode_0" in file:
                raise UserError(f"{path} is Minari's, and needs the {minari.METADATA} beside it")
            if is_shard != ("step_type" in file):
                raise UserError(f"only one of {paths[0]} and {path} has 'step_type'; name one")
            yield from (
                dreamer.shard_episodes(path, file)
                if is_shard
                else flat.pieces(path, file, config.episode_length)
            )


def _open(path: Path) -> h5py.File:
    try:
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error}") from error
