"""Refuses a run that would be killed hours later for lack of memory."""

import resource
import sys
from collections.abc import Sequence
from typing import Any

from jaxwm import machine
from jaxwm.agents.schedule import Phase
from jaxwm.data.draws import Sources
from jaxwm.data.rows import Layout, row_bytes
from jaxwm.errors import UserError
from jaxwm.machine import GIB, describe_bytes
from jaxwm.training.config import Config
from jaxwm.training.devices import Devices

# The rest of a device's memory is left to the state and the compiled programs.
_COPY_SHARE = 0.5


def peak() -> int:
    """The most memory that this process has held so far."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def of_program(compiled: Any) -> int:
    """What a compiled program holds on each device while it runs, its arguments included."""
    sizes = compiled.memory_analysis()
    results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + results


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
    if (needed := capacity * per_row * copies) > machine.room():
        times = f", {copies:.3g} times" * (copies != 1)
        raise UserError(
            f"the replay needs {needed / GIB:,.1f} GiB ({capacity:,} rows of {per_row:,} bytes"
            f"{times}) and the process about 1 GiB, but the memory limit is {machine.memory_limit() / GIB:,.1f} "
            f"GiB; set replay.capacity to at most {int(machine.room() // (per_row * copies))}"
        )


def keeps_copy_on_devices(config: Config, sources: Sources, devices: Devices) -> bool:
    """Resolves `replay.on_device`, and refuses a copy that was asked for and cannot fit."""
    chosen = config.replay.on_device
    if chosen is False:
        return False
    available = devices.memory_limit
    needed = sources.stored_bytes * devices.runs_per_device
    if chosen is None:
        return not devices.is_cpu and needed <= _COPY_SHARE * (available or 0)
    if available is None:  # A CPU's devices share the host's memory with the replay itself.
        available, needed = (
            machine.room(),
            sources.stored_bytes * devices.runs * (1 + len(devices.local)),
        )
    if needed > available:
        raise UserError(
            f"replay.on_device needs {describe_bytes(needed)}, and there is room for "
            f"{describe_bytes(available)}; lower replay.capacity, or set replay.on_device=false"
        )
    return True
