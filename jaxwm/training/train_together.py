"""Trains runs that differ only by seed or task in lockstep, each into an ordinary run folder."""

import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from jaxwm.errors import Interrupted
from jaxwm.parallel.devices import Devices
from jaxwm.parallel.hosts import Hosts
from jaxwm.parallel.lockstep import Lockstep
from jaxwm.reporting import console
from jaxwm.runs.config import Config
from jaxwm.training.loop import StopRequest

log = logging.getLogger(__name__)

Trainer = Callable[[Devices, StopRequest, Config, Path], None]

# Hosts with runs of their own meet only this often.
_SECONDS_APART = 5


def train_together(
    train_on: Trainer,
    devices: Devices,
    stop: StopRequest,
    runs: Mapping[str, tuple[Config, Path]],
    only_first_speaks: bool = False,
) -> None:
    """Trains the `runs`, which hosts divide. One's error is raised once the rest have ended."""
    hosts = devices.hosts
    errors: list[Exception] = []
    own = list(runs)[hosts.index :: hosts.count]

    def train(name: str, lane: Devices) -> None:
        config, folder = runs[name]
        is_first = name == own[0]
        level = logging.WARNING if only_first_speaks and not is_first else logging.NOTSET
        with console.speaking_as(name, level):
            try:
                train_on(lane, stop, _in_company(config, is_first), folder)
            except Interrupted as error:
                errors.insert(0, error)  # A scheduler must see that the job is not over.
            except Exception as error:
                if not any(str(error) == str(other) for other in errors):
                    log.warning("This run has stopped: %s", error)
                errors.append(error)

    with hosts.failing_together():
        tasks = [functools.partial(train, name) for name in own]
        turns = Lockstep(devices.local, len(own)).turns(tasks) if own else iter(())
        _pass_on_signals(turns, hosts, stop)
        if errors:
            raise errors[0]


def _in_company(config: Config, is_first: bool) -> Config:
    """`config` for a run that shares a process's window, profiler, random state and GL display."""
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
