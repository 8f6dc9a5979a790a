"""Trains several seeds of one config together, each into an ordinary run folder."""

import os
from collections.abc import Sequence
from pathlib import Path

from jaxwm import files
from jaxwm.errors import UserError
from jaxwm.runs import run_folder
from jaxwm.runs.config import Config
from jaxwm.training.train import starting, train_on
from jaxwm.training.train_together import train_together

MAX_SEEDS = 1024


def train_seeds(
    config: Config, seeds: Sequence[int], workdir: str | os.PathLike[str] | None = None
) -> list[Path]:
    """Trains or resumes a run for each seed, in shared compiled calls, and returns their folders.

    These are `workdir/seed<seed>`, or each seed's default folder. Several hosts divide the seeds.
    If a seed fails the others go on, and its error is raised at the end, as `train` would raise it.
    """
    if len(seeds) > MAX_SEEDS:
        raise UserError(f"at most {MAX_SEEDS:,} seeds train together, not {len(seeds):,}")
    if not seeds or len(set(seeds)) < len(seeds):
        raise UserError(f"seeds must be one or more different numbers, not {list(seeds)}")
    configs = {seed: config.override({"seed": seed}).checked() for seed in seeds}
    folders = {
        seed: files.as_path(workdir) / f"seed{seed}" if workdir else run_folder.default_folder(own)
        for seed, own in configs.items()
    }
    if workdir and (files.as_path(workdir) / run_folder.CONFIG_FILE).exists():
        raise UserError(f"{workdir} is the folder of a single run; choose another --workdir")
    with starting(config) as (devices, stop):
        if len(seeds) < (hosts := devices.hosts.count):
            raise UserError(f"{hosts} hosts need at least as many seeds, not {len(seeds)}")
        runs = {f"seed {seed}": (configs[seed], folders[seed]) for seed in seeds}
        train_together(train_on, devices, stop, runs)
    return list(folders.values())
