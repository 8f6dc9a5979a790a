"""Minari datasets, through Minari's own library."""

import functools
import importlib
import json
from pathlib import Path
from typing import Any

import h5py

from jaxwm.data import recording
from jaxwm.data.recording import Contents, Recording
from jaxwm.errors import UserError, summarise

METADATA, TABLE = "metadata.json", "main_data.hdf5"


def read(folder: Path) -> Contents:
    """The `data` folder of a dataset."""
    try:
        minari = importlib.import_module("minari")
    except ImportError:
        raise UserError(f'{folder} needs the minari extra: pip install ".[minari]"') from None
    try:
        metadata = json.loads((folder / METADATA).read_bytes())
        # Without these, Minari would import and build whatever environment the file names.
        recording.require(folder / METADATA, metadata, "observation_space", "action_space")
        dataset = minari.MinariDataset(folder)
    except UserError:
        raise
    except Exception as error:  # Minari and its storage back ends raise many kinds.
        raise UserError(f"cannot read {folder}: {summarise(error)}") from error
    if (table := folder / TABLE).exists():
        _require_totals(table, dataset)
    parts = [functools.partial(_episode, folder, dataset, n) for n in range(dataset.total_episodes)]
    settings = {"name": f"gym/{dataset.env_spec.id}"} if dataset.env_spec else {}
    return Contents("Minari", parts, settings=settings)


def is_in(folder: Path) -> bool:
    """Whether it has the metadata, beside Minari's HDF5 file or its folder for a first episode."""
    return (folder / METADATA).is_file() and any((folder / x).exists() for x in (TABLE, "0"))


def _require_totals(table: Path, dataset: Any) -> None:
    """Minari reads as many episodes as the metadata names, whatever the file holds."""
    try:
        with h5py.File(table, "r", locking=False) as file:
            lengths = [len(episode["rewards"]) for episode in file.values()]
    except (OSError, KeyError, RuntimeError) as error:
        raise UserError(f"cannot read {table}: {error}") from error
    for key, held in {"total_episodes": len(lengths), "total_steps": sum(lengths)}.items():
        if (stated := getattr(dataset, key)) != held:
            raise UserError(f"{table} holds {held}, but {key!r} in {METADATA} is {stated}")


def _episode(folder: Path, dataset: Any, number: int) -> Recording:
    source = f"{folder}, episode {number}"
    try:
        episode = dataset[number]
    except Exception as error:
        raise UserError(f"cannot read {source}: {summarise(error)}") from error
    terminations = recording.flags(
        source, "terminations", episode.terminations, len(episode.rewards)
    )
    if terminations[:-1].any():
        raise UserError(f"{source}: 'terminations' is set before the last step")
    steps = episode.observations, episode.actions, episode.rewards
    return recording.episode(source, *steps, terminated=bool(terminations.any()))
