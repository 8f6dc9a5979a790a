"""Minari datasets, through Minari's own library."""

import functools
import importlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from jaxwm.aliases import Json
from jaxwm.data import recording, stored
from jaxwm.data.config import DatasetConfig
from jaxwm.data.recording import Contents, Recording
from jaxwm.errors import UserError, summarise

METADATA = "metadata.json"
TABLE = "main_data.hdf5"


def read(folder: Path) -> Contents:
    """Reads the `data` folder of a dataset."""
    try:
        minari = importlib.import_module("minari")
    except ImportError:
        raise UserError(f'{folder} needs the minari extra: pip install ".[minari]"') from None
    try:
        metadata = json.loads((folder / METADATA).read_bytes())
        # Without these, Minari would import and build whatever environment the file names.
        recording.require(folder / METADATA, metadata, "observation_space", "action_space")
        _require_totals(folder, metadata)
        dataset = minari.MinariDataset(folder)
    except UserError:
        raise
    except Exception as error:  # Minari and its storage back ends raise many kinds.
        raise UserError(f"cannot read {folder}: {summarise(error)}") from error
    parts = [functools.partial(_episode, folder, dataset, n) for n in range(dataset.total_episodes)]
    settings = {"name": f"gym/{dataset.env_spec.id}"} if dataset.env_spec else {}
    contents = Contents("Minari", parts, settings=settings, gym_spec=dataset.env_spec)
    return contents._replace(action_space=dataset.action_space)


def is_in(folder: Path) -> bool:
    """Whether a folder has Minari's metadata, beside its HDF5 file or a first episode's folder."""
    return (folder / METADATA).is_file() and any((folder / x).exists() for x in (TABLE, "0"))


def refuse_lone_table(paths: Sequence[Path], config: DatasetConfig) -> NoReturn:
    """Refuses a table without its metadata, since it does not say what its spaces are."""
    raise UserError(f"{paths[0]} is Minari's, and needs the {METADATA} beside it")


def _require_totals(folder: Path, metadata: dict[str, Json]) -> None:
    """Refuses totals that the files do not hold, since Minari would allocate for them."""
    holder = folder / TABLE
    if holder.exists():
        lengths = _lengths(holder)
        totals = {"total_episodes": len(lengths), "total_steps": sum(lengths)}
    else:
        holder = folder
        totals = {"total_episodes": sum(x.name.isdecimal() for x in folder.iterdir())}
    for key, held in totals.items():
        if metadata[key] != held:
            raise UserError(f"{holder} holds {held}, but {key!r} in {METADATA} is {metadata[key]}")


def _lengths(table: Path) -> list[int]:
    """The steps of each episode. Minari reads one whole, so each must be within the limits."""
    lengths = []
    with stored.open_hdf5(table) as file, stored.reading(table):
        for name in file:
            source = f"{table}, {name}"
            arrays = stored.hdf5(source, file, name)
            stored.require_within_limits(source, arrays)
            recording.require(source, arrays, "rewards")
            lengths.append(recording.rows_in(source, "rewards", arrays["rewards"]))
    return lengths


def _episode(folder: Path, dataset: Any, number: int) -> Recording:
    source = f"{folder}, episode {number}"
    try:
        episode = dataset[number]
    except Exception as error:
        raise UserError(f"cannot read {source}: {summarise(error)}") from error
    count = len(recording.scalars(source, "rewards", episode.rewards))
    terminations = recording.flags(source, "terminations", episode.terminations, count)
    if terminations[:-1].any():
        raise UserError(f"{source}: 'terminations' is set before the last step")
    steps = episode.observations, episode.actions, episode.rewards
    found = recording.episode(source, *steps, terminated=bool(terminations.any()))
    return found._replace(left_out=(*found.left_out, "infos")) if episode.infos else found
