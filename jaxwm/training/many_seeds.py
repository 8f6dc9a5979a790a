"""Trains several seeds of one config together, each into an ordinary run folder."""

import functools
import logging
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxwm import files, settings
from jaxwm.errors import Interrupted, UserError
from jaxwm.reporting import console
from jaxwm.training import run_folder
from jaxwm.training.config import Config
from jaxwm.training.devices import Devices
from jaxwm.training.hosts import Hosts
from jaxwm.training.lockstep import Lockstep
from jaxwm.training.signals import StopRequest
from jaxwm.training.train import starting, train_on

log = logging.getLogger(__name__)

# Hosts with seeds of their own meet only this often.
_SECONDS_APART = 5


def train_seeds(
    config: Config, seeds: Sequence[int], workdir: str | os.PathLike[str] | None = None
) -> list[Path]:
    """Trains or resumes a run for each seed, in shared compiled calls, and returns their folders.

    These are `workdir/seed<seed>`, or each seed's default folder. Several hosts divide the seeds.
    If a seed fails the others go on, and its error is raised at the end, as `train` would raise it.
    """
    if not seeds or len(set(seeds)) < len(seeds):
        raise UserError(f"seeds must be one or more different numbers, not {list(seeds)}")
    configs = {seed: settings.checked(config.override({"seed": seed})) for seed in seeds}
    folders = {
        seed: files.as_path(workdir) / f"seed{seed}" if workdir else run_folder.default_folder(own)
        for seed, own in configs.items()
    }
    if workdir and (files.as_path(workdir) / run_folder.CONFIG_FILE).exists():
        raise UserError(f"{workdir} is the folder of a single run; choose another --workdir")
    errors: list[Exception] = []

    def train(seed: int, is_first: bool, stop: StopRequest, lane: Devices) -> None:
        with console.speaking_as(f"seed {seed}"):
            try:
                train_on(lane, stop, _in_company(configs[seed], is_first), folders[seed])
            except Interrupted as error:
                errors.insert(0, error)  # A scheduler must see that the job is not over.
            except Exception as error:
                if not any(str(error) == str(other) for other in errors):
                    log.warning("This run has stopped: %s", error)
                errors.append(error)

    with starting(config) as (devices, stop):
        hosts = devices.hosts
        if len(seeds) < hosts.count:
            raise UserError(f"{hosts.count} hosts need at least as many seeds, not {len(seeds)}")
        own = seeds[hosts.index :: hosts.count]
        tasks = [functools.partial(train, seed, seed == own[0], stop) for seed in own]
        with hosts.failing_together():
            _pass_on_signals(Lockstep(devices.local, len(own)).turns(tasks), hosts, stop)
            if errors:
                raise errors[0]
    return list(folders.values())


def _in_company(config: Config, is_first: bool) -> Config:
    """A process has one window and one profiler, and one global random state and GL display."""
    changes = {} if is_first else {"report.live": False, "report.profile": False}
    env = config.env
    renders = env.renders_observations or config.report.videos or config.report.live
    if env.workers is None and (env.family == "factory" or renders):
        changes["env.workers"] = True
    return config.preset(changes)


def _pass_on_signals(turns: Iterator[None], hosts: Hosts, stop: StopRequest) -> None:
    """Takes turns until every host's runs have ended. A signal to one host reaches all."""
    while True:
        until = time.monotonic() + _SECONDS_APART
        is_busy = any(time.monotonic() > until for _ in turns)
        busy, signals = zip(*hosts.gather((is_busy, stop.signal)), strict=True)
        stop.signal = stop.signal or next(filter(None, signals), None)
        if not any(busy):
            return
