"""Minari datasets, through Minari's own library."""

import functools
import importlib
import json
from pathlib import Path
from typing import Any

from jaxwm.data import recording
from jaxwm.data.recording import Contents, Recording
from jaxwm.errors import UserError, summarise

METADATA = "metadata.json"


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
    parts = [functools.partial(_episode, folder, dataset, n) for n in range(dataset.total_episodes)]
    settings = {"name": f"gym/{dataset.env_spec.id}"} if dataset.env_spec else {}
    return Contents("Minari", parts, settings=settings)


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
