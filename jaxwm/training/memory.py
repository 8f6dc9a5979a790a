"""Refuses a run that would be killed for lack of memory, from shapes and before allocating."""

import resource
import sys
from collections.abc import Sequence
from typing import Any

import jax

from jaxwm import machine
from jaxwm.agents.schedule import Phase
from jaxwm.aliases import PyTree
from jaxwm.data.draws import Sources
from jaxwm.data.replay import Replay
from jaxwm.data.rows import Layout, row_bytes
from jaxwm.errors import UserError
from jaxwm.integers import ceil_div
from jaxwm.machine import GIB, describe_bytes
from jaxwm.parallel.devices import Devices
from jaxwm.runs import weights
from jaxwm.runs.config import Config

# The host copies the state to place it on the devices, and to save it.
_STATE_COPIES = 2
# The rest of a device's memory is left to the state and the compiled programs.
_COPY_SHARE = 0.5
# Each reset takes a row too. This allows for episodes of 50 decisions, and dm_control's are longer.
_ROWS_PER_DECISION = 1.02
_SPARE_ROWS = 16
_GROWTH = 1.25


def peak() -> int:
    """The most memory that this process has held so far."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def of_program(compiled: jax.stages.Compiled) -> int:
    """What a compiled program holds on each device while it runs, its arguments included."""
    sizes: Any = compiled.memory_analysis()
    results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + results


def replay_capacity(
    config: Config, phases: Sequence[Phase], layout: Layout, devices: Devices
) -> int:
    """The rows to keep: `replay.capacity`, or enough for a rollout if nothing else is drawn."""
    draws = [draw for phase in phases for job in phase.jobs for draw in job.listed_draws]
    draws = [draw for draw in draws if draw.source == "replay"]
    count = config.env.count
    # Each step may be an episode of its own, with a row for its reset.
    rollouts = [2 * draw.size + draw.length * count for draw in draws if draw.kind == "rollout"]
    others = [draw for draw in draws if draw.kind != "rollout"]
    lengths = [draw.length + 1 if draw.kind == "steps" else draw.length for draw in others]
    if config.replay.capacity < (least := count * max(lengths, default=0)):
        raise UserError(
            f"replay.capacity ({config.replay.capacity}) must be at least {least}, to hold a "
            "window for each environment"
        )
    capacity = max(count, *rollouts, config.replay.capacity if others else 0)
    copies = devices.runs * len(devices.hosts.held(count)) / count
    # The whole capacity is reserved, but only the rows that are written take room from the workers.
    most = 2 * (ceil_div(config.steps, config.env.action_repeat) + count)
    written = capacity if config.dataset.is_given else min(capacity, most)
    require_room(written, row_bytes(layout), copies, _worker_bytes(config, devices))
    require_room(capacity, row_bytes(layout), copies)
    return capacity


def require_room(capacity: int, per_row: int, copies: float = 1, worker_bytes: int = 0) -> None:
    """Checks that full replays fit. A process holds one for each seed, or its share of one."""
    room = max(machine.room_now() - worker_bytes, 0)
    if (needed := capacity * per_row * copies) > room:
        times = f", {copies:.3g} times" if copies != 1 else ""
        workers = f", its workers {describe_bytes(worker_bytes)}" if worker_bytes else ""
        raise UserError(
            f"the replay needs {needed / GIB:,.1f} GiB ({capacity:,} rows of {per_row:,} bytes"
            f"{times}){workers} and the process about 1 GiB, but the memory limit is "
            f"{describe_bytes(machine.memory_limit())}; set replay.capacity to at most "
            f"{int(room // (per_row * copies))}"
        )


def require_room_for_workers(config: Config, devices: Devices) -> None:
    """Checks the environments' processes, before any of them starts."""
    advice = "lower env.count, evaluation.envs or the number of seeds"
    machine.require_room(
        _worker_bytes(config, devices), "the environments' workers need about", advice
    )


def require_room_for_state(shapes: PyTree, runs: int) -> None:
    """Checks the agent's state, which has these shapes in each of `runs`."""
    sizes = {name: x.size * x.dtype.itemsize for name, x in weights.named_arrays(shapes).items()}
    if sizes:
        advice = f"shrink its largest array, {max(sizes, key=sizes.__getitem__)}"
        machine.require_room(
            sum(sizes.values()) * _STATE_COPIES * runs, "the agent's state needs", advice
        )


def require_room_for_batches(phases: Sequence[Phase], sources: Sources, runs: int) -> None:
    """Checks one batch of each job."""
    for job in (job for phase in phases for job in phase.jobs):
        size = sum(map(sources.batch_bytes, job.listed_draws))
        advice = "lower schedule.batch_size or schedule.batch_length, or that job's own size"
        machine.require_room(size * runs, f"a batch of the job {job.name!r} needs", advice)


def require_room_for_program(compiled: jax.stages.Compiled, name: str) -> None:
    """Checks a program for the CPU, whose sizes may each be modest and their product not."""
    machine.require_room(
        of_program(compiled), f"{name} needs", "lower its batch, its layers or its candidates"
    )


def _worker_bytes(config: Config, devices: Devices) -> int:
    env = config.env
    if env.is_jax:
        return 0
    count = len(devices.hosts.own(env.count)) if env.uses_workers or config.schedule.overlap else 0
    if devices.hosts.is_leader and config.evaluation_env.uses_workers:
        count += config.evaluation.envs
    return count * devices.runs * env.worker_bytes


def ring_length(config: Config, replay: Replay) -> int:
    """The rows of each stream that a JAX environment's loop needs room for. It cannot grow."""
    if config.dataset.is_given:
        return replay.ring_size
    # Each step may be an episode of its own, with a row for its reset.
    return min(replay.ring_size, 2 * (ceil_div(config.steps, config.env.count) + 1))


def may_fuse(config: Config, replay: Replay, devices: Devices, has_fused: bool | None) -> bool:
    """Whether a JAX environment's loop holds a copy of the replay, to make updates from it.

    That decides its batches, so a resumed run does as it `has_fused` before, whatever the memory.
    """
    if config.replay.on_device is False or devices.hosts.count > 1 or has_fused is False:
        return False
    size = ring_length(config, replay) * len(replay.written) * replay.row_bytes
    if devices.is_cpu:  # Beside the replay itself, and the copy from which the devices get theirs.
        needed, available = size * devices.runs * (2 + len(devices.local)), machine.room_now()
    else:
        needed, available = size * devices.runs_per_device, devices.memory_limit or 0
    if has_fused:
        advice = (
            "resume with more, or set replay.on_device=false to go on with other random batches"
        )
        machine.require_room(needed, "this run's replay on the devices needs", advice, available)
    return has_fused or needed <= available * (1 if devices.is_cpu else _COPY_SHARE)


def copy_length(config: Config, replay: Replay) -> int:
    """The rows of each stream that the copy on the devices gets room for.

    That is what the budget will bring. A dataset, or many short episodes, may bring more.
    """
    decisions = ceil_div(config.steps, config.env.count * config.env.action_repeat)
    expected = max(decisions * _ROWS_PER_DECISION, replay.written.max() * _GROWTH)
    return min(replay.ring_size, int(expected) + _SPARE_ROWS)


def keeps_copy_on_devices(config: Config, size: int, devices: Devices) -> bool:
    """Resolves `replay.on_device` for a copy of `size` bytes. Refuses one that cannot fit."""
    chosen = config.replay.on_device
    if chosen is False:
        return False
    available = devices.memory_limit
    needed = size * devices.runs_per_device
    if chosen is None:
        return not devices.is_cpu and needed <= _COPY_SHARE * (available or 0)
    if available is None:  # A CPU's devices share the host's memory with the replay itself.
        available = machine.room_now()
        needed = size * devices.runs * (1 + len(devices.local))
    if needed > available:
        raise UserError(
            f"replay.on_device needs {describe_bytes(needed)}, and there is room for "
            f"{describe_bytes(available)}; lower replay.capacity, or set replay.on_device=false"
        )
    return True
