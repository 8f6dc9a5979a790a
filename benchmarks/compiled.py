"""Counts the kernels, collectives and memory of each agent's programs, as compiled for H100s.

    python benchmarks/compiled.py [NAME ...] [--devices 1 8] [--json]

It needs no GPU, only JAX's CUDA plugin: PYTHON=python3.12 JAXWM_DEVICE=cuda launch/setup.sh. The
programs are those of the `accelerator` variants, and are never run. These are counts, not times.
"""

import argparse
import functools
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium.spaces import Box
from jax.experimental import topologies

# As a script, it would not find the package that it is in.
sys.path.insert(0, str(Path(__file__).parents[1]))

import jaxwm
from benchmarks.speed import hlo
from benchmarks.speed.jax_envs import JAX_CARTPOLE, JAX_PENDULUM
from jaxwm.agents.base import phases
from jaxwm.agents.schedule import UPDATE
from jaxwm.data import rows
from jaxwm.data.draws import Sources
from jaxwm.data.replay import Picks, Replay
from jaxwm.envs.pool import Pool
from jaxwm.envs.spaces import read_spec
from jaxwm.inference.actor import Actor
from jaxwm.parallel import device_replay
from jaxwm.parallel.devices import Devices, shapes_on
from jaxwm.parallel.ring import Ring
from jaxwm.training import ledger, memory
from jaxwm.training.learner import Learner
from jaxwm.training.rollouts import Learning, Rollout
from jaxwm.training.rounds import RoundPlanner

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 7 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000
}
"""
MAX_DEVICES = 8
# A cheetah's.
STATE_SIZE, ACTION_SIZE = 17, 6


class Workload(NamedTuple):
    """A preset, and the job of its last phase that is counted."""

    preset: str
    job: str = UPDATE


WORKLOADS = {
    "planet": Workload("planet"),
    "tdmpc2": Workload("tdmpc2"),
    "dreamer": Workload("dreamer"),
    "core": Workload("core"),
    "ensemble": Workload("mbpo", "fit"),
    "sac": Workload("sac"),
    "ppo": Workload("ppo"),
}
# Whole loops in a JAX environment: PPO's rollout, and SAC's with its updates.
LOOPS = {
    "ppo_loop": ("ppo:on_device", JAX_CARTPOLE | {"env.count": 2048, "schedule.every": 2**16}),
    "sac_loop": ("sac", JAX_PENDULUM | {"env.count": 8, "log_every": 1024}),
}
NAMES = (*WORKLOADS, *LOOPS)


def count(programs: Iterable[Any], updates: int = 1) -> dict[str, float]:
    """What some compiled programs launch in all, for each of the `updates` that they make."""
    run = [pair for program in programs for pair in hlo.executed(program.as_text())]
    collectives = [(x, times) for x, times in run if x.operation in hlo.COLLECTIVES]
    summed = [(x, times) for x, times in collectives if x.operation == "all-reduce"]
    totals = {
        "launches": sum(times for x, times in run if x.is_launch),
        "host_round_trips": sum(times for x, times in run if x.asks_the_host),
        "collectives": sum(times for _, times in collectives),
        "collectives_in_loops": sum(times for x, times in collectives if x.is_in_loop),
        "bfloat16_sums": sum(times for x, times in summed if "bf16" in dict(x.results)),
    }
    return {name: round(total / updates) for name, total in totals.items()}


def measure(workload: Workload, devices: Devices) -> dict[str, float]:
    """One update, with the gathering of its batch and the adding up of its metrics, and a plan."""
    config = jaxwm.load_config(f"{workload.preset}:accelerator", {"replay.on_device": False})
    spec = _spec(config)
    agent = config.agent.build(spec)
    layout = rows.layout(spec, agent.stored_extras)
    learner = Learner(agent, config, Sources(Replay(layout, 1, 1)), devices)
    phase = phases(agent, config.budget())[-1]
    job = next(job for job in phase.jobs if job.name == workload.job)
    state, updates = jax.eval_shape(agent.init, jax.random.key(0)), learner.per_call(phase, job)

    lowered = learner.lower(phase, job, state)
    update: Any = lowered.compile()
    batches = learner.batches.shapes(job, updates)
    programs = [update, _adding_up(lowered.out_info[1], devices)]
    for batch in [batches] if isinstance(batches, rows.Rows) else batches.values():
        programs.append(_gathering(layout, batch.valid.shape, config.replay.capacity, devices))
    result = {f"update_{name}": x for name, x in count(programs, updates).items()}
    state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    result |= {
        "updates_per_call": updates,
        "memory_bytes": memory.of_program(update),
        "state_bytes": state_bytes,
        "aliased_bytes": update.memory_analysis().alias_size_in_bytes,
    }
    if workload.job == UPDATE:
        acting = Actor(agent, devices=devices).lower(agent.policy(state), layout, 1, explore=True)
        result |= {f"plan_{name}": x for name, x in count([acting.compile()]).items()}
    return result


def measure_loop(source: str, changes: dict[str, Any], devices: Devices) -> dict[str, float]:
    """The usual call of a JAX environment's loop. Launches and collectives are for each tick."""
    config = jaxwm.load_config(source, changes | {"env.workers": False}).checked()
    with Pool(config.env) as pool:
        env = pool.compiled
    agent = config.agent.build(env.spec)
    layout = rows.layout(env.spec, agent.stored_extras)
    replay = Replay(layout, config.replay.capacity, config.env.count)
    planner = RoundPlanner(config, phases(agent, config.budget())[-1], 0, True, replay.row_bytes)
    rollout = Rollout(agent, env, layout)

    state = jax.eval_shape(agent.init, jax.random.key(0))
    learning = planner.job and Learning(state, Ring.of(replay))
    owned = rollout.unstarted(range(config.env.count)), learning
    given = None if planner.job else agent.policy(state), np.zeros(2, np.uint32)
    arguments = shapes_on(devices.replicated, (owned, given, np.zeros(5, np.int32)))
    program = devices.compile_rollout(functools.partial(rollout.play, planner, True), False, "loop")
    compiled = program.lower(*arguments).compile()
    return {
        **{f"tick_{name}": x for name, x in count([compiled], planner.most_ticks).items()},
        "call_host_round_trips": count([compiled])["host_round_trips"],
        "ticks_per_call": planner.most_ticks,
        "updates_per_call": planner.steady.repeats * planner.steady.updates,
        "memory_bytes": memory.of_program(compiled),
    }


def _spec(config: jaxwm.Config) -> jaxwm.Spec:
    side = config.env.image_size
    frames, states = Box(0, 255, (side, side, 3), np.uint8), Box(-1, 1, (STATE_SIZE,))
    observations = frames if config.env.renders_observations else states
    return read_spec(observations, Box(-1, 1, (ACTION_SIZE,)), None)


def _adding_up(outcomes: Any, devices: Devices) -> Any:
    totals = ledger.Totals.starting_from([(0, 0, 0)] * len(outcomes.names), streak=0)
    program = devices.compile_update(ledger.add_up, False, "totals")
    return program.lower(*shapes_on(devices.replicated, (totals, outcomes))).compile()


def _gathering(layout: rows.Layout, shape: Sequence[int], capacity: int, devices: Devices) -> Any:
    arrays = jax.eval_shape(lambda: device_replay.empty_arrays(layout, capacity))
    picks = shapes_on(devices.over_this_host, Picks.of(np.zeros(shape, np.int32)))
    program = device_replay.compile_gather(layout, devices)
    return program.lower(shapes_on(devices.on_this_host, arrays), picks).compile()


def main() -> None:
    """Prints each workload's counts. With --json, PlaNet's on one H100 are also at the top."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    counts = range(1, MAX_DEVICES + 1)
    parser.add_argument("--devices", nargs="+", type=int, choices=counts, default=[1, MAX_DEVICES])
    parser.add_argument("--json", action="store_true", help="print one object at the end")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"unknown workload {min(unknown)}; choose from {', '.join(NAMES)}")
    jax.config.update("jax_platforms", "cpu")
    try:
        shape = f"1x1x{MAX_DEVICES}"
        h100s = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology=shape)
    except (NotImplementedError, RuntimeError) as error:
        parser.error(f"cannot compile for a GPU ({error}); install jaxwm's cuda extra")

    results: dict[str, Any] = {}
    for name in options.names or NAMES:
        for size in options.devices:
            devices = Devices(h100s.devices[:size])
            if name in LOOPS:
                result = measure_loop(*LOOPS[name], devices)
            else:
                result = measure(WORKLOADS[name], devices)
            results[f"{name}/{size}"] = result
            lines = "".join(f"  {key:30}{value:,}\n" for key, value in result.items())
            print(f"{name} on {size}:\n{lines}", file=sys.stderr if options.json else None)
    if options.json:
        headline = results.get("planet/1", {})
        print(json.dumps({**headline, "jax": jax.__version__, "workloads": results}))


if __name__ == "__main__":
    main()
