"""This process's share of its machine: memory and GPUs."""

import ctypes
import os
import platform
import re
import resource
from pathlib import Path

import psutil

from jaxwm.errors import UserError

GIB = 2**30

# JAX, a simulator and a compiled update, beside the data.
_PROCESS_BYTES = GIB
# Parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4


def memory_limit(root: Path = Path("/")) -> int:
    """This process's share of the machine or of its cgroups, or a tighter `ulimit`."""
    ulimits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    own_limits = [limit for limit in ulimits if limit != resource.RLIM_INFINITY]
    return min([_shared_limit(root) // tasks_on_this_node(), *own_limits])


def tasks_on_this_node() -> int:
    """How many processes `srun` or `mpirun` has started here, which share the job's memory."""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ:
        return int(os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"])
    # "2(x3),1" is three nodes with two tasks each, and then a node with one.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    node = int(os.environ.get("SLURM_NODEID", 0))
    return by_node[node] if node < len(by_node) else 1


def own_gpus() -> list[int]:
    """This task's GPUs, as places among those that CUDA shows it. An empty list means all."""
    if chosen := os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return [int(gpu) for gpu in chosen.split(",")]
    tasks = 1 if _has_bound_gpus() else tasks_on_this_node()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = len(visible.split(",")) if visible else int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    if tasks == 1:
        return list(range(count))
    task = int(os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK") or os.environ.get("SLURM_LOCALID", "0"))
    if not count:
        return [task]
    first = task * count // tasks
    return list(range(first, first + max(count // tasks, 1)))


def _has_bound_gpus() -> bool:
    """Whether Slurm shows this task only its own GPUs, as after `--gpus-per-task`."""
    binding = re.search(r"gpu:(?:verbose,)?(\w+)", os.environ.get("SLURMD_TRES_BIND", ""))
    # "closest" gives the same GPUs to all tasks of a socket.
    return binding is not None and binding[1] not in ("none", "closest", "verbose")


def _shared_limit(root: Path) -> int:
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
    """The bytes that the limit leaves for data."""
    return max(memory_limit() - _PROCESS_BYTES, 0)


def room_now() -> int:
    """`room`, or less if this process has already mapped much of what `ulimit -v` allows."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return room()
    return max(min(room(), limit - psutil.Process().memory_info().vms), 0)


def require_room(size: int, subject: str, advice: str, available: int | None = None) -> None:
    """Refuses to allocate `size` bytes if they exceed those `available`, by default the host's."""
    available = room_now() if available is None else available
    if size > available:
        raise UserError(
            f"{subject} {describe_bytes(size)} of memory, and there is room for "
            f"{describe_bytes(available)}; {advice}"
        )


def keep_freed_memory() -> None:
    """Makes glibc reuse large blocks, unless the user has tuned it through the environment.

    On a CPU, XLA allocates and frees its scratch memory in every call. glibc would hand that back
    to the kernel each time, and the page faults can take as long as the arithmetic.
    """
    if libc := _untuned_glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # Never shrinks the heap.


def return_freed_memory() -> None:
    """Undoes `keep_freed_memory`. The thresholds become those at which glibc's own level off."""
    if libc := _untuned_glibc():
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
        libc.malloc_trim(0)


def _untuned_glibc() -> ctypes.CDLL | None:
    is_tuned = "MALLOC_MMAP_MAX_" in os.environ or "MALLOC_TRIM_THRESHOLD_" in os.environ
    return None if is_tuned or platform.libc_ver()[0] != "glibc" else ctypes.CDLL(None)


def describe_bytes(size: float) -> str:
    """A size in words, such as "12 MiB"."""
    if size >= GIB:
        return f"{size / GIB:,.1f} GiB"
    return f"{size / 2**20:,.0f} MiB" if size >= 2**20 else f"{size / 2**10:,.0f} KiB"
