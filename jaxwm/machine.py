"""The memory that this process may use."""

import resource
from pathlib import Path

import psutil

GIB = 2**30

# JAX, a simulator and a compiled update, beside the data.
_PROCESS_BYTES = GIB


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or a tighter limit from `ulimit` or from the process's cgroups."""
    ulimits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    limits = [psutil.virtual_memory().total, *(x for x in ulimits if x != resource.RLIM_INFINITY)]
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
    """The bytes that the limit leaves for data."""
    return max(memory_limit() - _PROCESS_BYTES, 0)


def describe_bytes(size: float) -> str:
    """For example "12 MiB"."""
    if size >= GIB:
        return f"{size / GIB:,.1f} GiB"
    return f"{size / 2**20:,.0f} MiB" if size >= 2**20 else f"{size / 2**10:,.0f} KiB"
