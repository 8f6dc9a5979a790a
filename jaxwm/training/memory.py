"""Refuses a run that would be killed hours later for lack of memory."""

import resource
import sys
from pathlib import Path

import psutil

from jaxwm.data.rows import row_bytes
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.training.config import Config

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


def peak() -> int:
    """The most memory that this process has held so far."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def require_room(config: Config, spec: Spec) -> None:
    """Checks that a full replay fits."""
    per_row, available = row_bytes(spec), limit()
    needed = config.replay.capacity * per_row
    if needed + _PROCESS_BYTES > available:
        raise UserError(
            f"the replay needs {needed / GIB:,.1f} GiB ({config.replay.capacity:,} rows of "
            f"{per_row:,} bytes) and the process about 1 GiB, but the memory limit is "
            f"{available / GIB:,.1f} GiB; set replay.capacity to at most "
            f"{max(available - _PROCESS_BYTES, 0) // per_row}"
        )
