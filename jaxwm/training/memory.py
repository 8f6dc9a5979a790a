"""Refuses a run that would be killed hours later for lack of memory."""

import resource
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from jaxwm.agents.schedule import Phase
from jaxwm.data.rows import Layout, row_bytes
from jaxwm.errors import UserError
from jaxwm.training.config import Config
from jaxwm.training.devices import Devices

GIB = 2**30

# JAX, a simulator and a compiled update, beside the replay.
_PROCESS_BYTES = GIB


def limit(root: Path = Path("/")) -> int:
    """The machine's memory, or the tightest limit of this process's cgroups and their parents."""
    limits = [psutil.virtual_memory().total]
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, file = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            path = root / "sys/fs/cgroup" / mount / folder / file
            if path.exists() and (text := path.read_text().strip()).isdecimal():
                limits.append(int(text))
    return min(limits)


def room() -> int:
    """What the limit leaves for data."""
    return max(limit() - _PROCESS_BYTES, 0)


def peak() -> int:
    """The most memory that this process has held so far."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def replay_capacity(
    config: Config, phases: Sequence[Phase], layout: Layout, devices: Devices
) -> int:
    """The rows to keep: `replay.capacity`, or enough for a rollout if nothing else is drawn."""
    draws = [draw for phase in phases for job in phase.jobs for draw in job.listed_draws]
    draws, count = [draw for draw in draws if draw.source == "replay"], config.env.count
    # Each step may be an episode of its own, with a row for its reset.
    rollouts = [2 * draw.size + draw.length * count for draw in draws if draw.kind == "rollout"]
    others = [
        (draw.length + (draw.kind == "steps")) * count for draw in draws if draw.kind != "rollout"
    ]
    if others and config.replay.capacity < max(others):
        raise UserError(
            f"replay.capacity ({config.replay.capacity}) must be at least {max(others)}, to hold a "
            "window for each environment"
        )
    capacity = max(count, *rollouts, config.replay.capacity * bool(others))
    require_room(capacity, row_bytes(layout), devices.runs * len(devices.hosts.held(count)) / count)
    return capacity


def require_room(capacity: int, per_row: int, copies: float = 1) -> None:
    """Checks that full replays fit. A process holds one for each seed, or its share of one."""
    if (needed := capacity * per_row * copies) > room():
        times = f", {copies:.3g} times" * (copies != 1)
        raise UserError(
            f"the replay needs {needed / GIB:,.1f} GiB ({capacity:,} rows of {per_row:,} bytes"
            f"{times}) and the process about 1 GiB, but the memory limit is {limit() / GIB:,.1f} "
            f"GiB; set replay.capacity to at most {int(room() // (per_row * copies))}"
        )
