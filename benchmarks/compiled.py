"""Counts the kernels, arithmetic and memory of each preset's programs, as compiled for H100s.

    python benchmarks/compiled.py [NAME ...] [--devices 1 8] [--json]

It needs no GPU, only JAX's CUDA plugin: PYTHON=python3.12 JAXWM_DEVICE=cuda launch/setup.sh. A NAME
is a preset as a GPU gets it, PRESET:VARIANT, or a further workload. The programs are never run.
"""

import argparse
import functools
import json
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from gymnasium.spaces import Box, Discrete
from jax.experimental import topologies

# As a script, it would not find the package that it is in.
sys.path.insert(0, str(Path(__file__).parents[1]))

import jaxwm
from benchmarks.speed import arithmetic, hlo
from benchmarks.speed.jax_envs import JAX_CARTPOLE, JAX_PENDULUM
from jaxwm.agents.base import phases
from jaxwm.agents.schedule import UPDATE, Job, Phase
from jaxwm.backend import control_flow
from jaxwm.data import rows
from jaxwm.data.draws import Sources
from jaxwm.data.replay import BatchIndices, Replay
from jaxwm.envs.pool import Pool
from jaxwm.envs.spaces import read_spec
from jaxwm.inference.actor import Actor
from jaxwm.parallel.device_replay import DeviceReplay, RingBuffer
from jaxwm.parallel.devices import Devices, shapes_on
from jaxwm.runs.config_files import preset_names
from jaxwm.training import learner, memory
from jaxwm.training.learner import Learner
from jaxwm.training.rollouts import Learning, Rollout, RoundPlanner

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


WITH_DATASET = ("bc", "cql", "dac", "gail", "iql", "lewm", "offline_meta", "ptgood")
# What they are told of it: its steps, those held out, its tasks and the decisions in an episode.
DATASET_SIZES = 100_000, 1000, 20, 200


class Workload(NamedTuple):
    """A config, and the job that is counted. By default that is its last phase's update."""

    source: str
    changes: Mapping[str, Any] = {}
    job: str = UPDATE


PIXELS = {"env.name": "dmc/cheetah-run", "env.observation": "pixels"}
WORKLOADS = {
    **{name: Workload(name) for name in preset_names() if name != "sysid"},  # Sized by its log.
    **{f"{name}_pixels": Workload(name, PIXELS) for name in ("dreamer", "tdmpc2", "sac")},
    "ensemble": Workload("mbpo", job="fit"),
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


def count_arithmetic(program: Any, needed: int, updates: int = 1) -> dict[str, Any]:
    """A compiled program's operations beside the `needed` ones, and each of its convolutions."""
    run = list(hlo.executed(program.as_text()))
    found = [(layer, times) for x, times in run if (layer := arithmetic.convolution(x))]
    convolved = sum(times * layer.operations for layer, times in found)
    multiplied = sum(times * arithmetic.of_product(x) for x, times in run)
    result: dict[str, Any] = {
        "convolution_flops": convolved // updates,
        "product_flops": multiplied // updates,
        "needed_flops": needed // updates,
        "flops_ratio": round((convolved + multiplied) / max(needed, 1), 3),
    }
    for kind in arithmetic.KINDS:
        result[f"{kind}_convolutions"] = sum(layer.kind == kind for layer, _ in found)
    return result | {"convolutions": [str(layer) for layer, _ in found]}


def needed_by(function: Any, *arguments: Any) -> int:
    """The operations of `function` with plain scans, which compute nothing twice."""
    with (
        mock.patch("jaxwm.backend.platforms.target", lambda: "gpu"),
        mock.patch.object(control_flow, "is_for_cpu", lambda: True),
    ):
        return arithmetic.needed(jax.make_jaxpr(lambda *x: function(*x))(*arguments).jaxpr)


def compile_timed(lowered: jax.stages.Lowered) -> tuple[Any, float]:
    """The compiled program, and the CPU seconds that the compiler took on all its threads."""
    start = time.process_time()
    return lowered.compile(), round(time.process_time() - start, 1)


def measure(workload: Workload, devices: Devices) -> dict[str, Any]:
    """One update, with its use of the replay and the adding up of its metrics, and a plan."""
    changes: dict[str, Any] = {"device": "accelerator", "replay.on_device": False}
    if workload.source.partition(":")[0] in WITH_DATASET:
        changes["dataset.path"] = "unread"
    config = jaxwm.load_config(workload.source, changes | dict(workload.changes))
    spec = _spec(config)
    agent = config.agent.build(spec)
    layout = rows.layout(spec, agent.stored_extras)
    replay = Replay(layout, config.replay.capacity if config.has_replay else 1, config.env.count)
    dataset = Replay(rows.layout(spec, {rows.TASK: ()} if config.agent.adapts else {}), 1, 1)
    learner = Learner(agent, config, Sources(replay, mock.Mock(rows=dataset)), devices)
    phase, job = _last_job(phases(agent, config.budget(*DATASET_SIZES)), workload.job)
    key = jax.random.key(0)
    state, updates = jax.eval_shape(agent.init, key), learner.per_call(phase, job)

    lowered = learner.lower(phase, job, state)
    update, seconds = compile_timed(lowered)
    batches = learner.batches.shapes(job, updates)
    programs = [update, _adding_up(lowered.out_info[1], devices)]
    for batch in [batches] if isinstance(batches, rows.Rows) else batches.values():
        programs.append(_gathering(learner.batches.copy_of(replay), config, batch, devices))
    counts: dict[str, Any] = count(programs, updates) | {"compile_seconds": seconds}
    if devices.count == 1:
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batches)
        needed = updates * needed_by(job.function, state, batch, key)
        counts |= count_arithmetic(update, needed, updates)
    result = {f"update_{name}": x for name, x in counts.items()}
    state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    result |= {
        "updates_per_call": updates,
        "replay_bytes": learner.batches.copy_bytes,
        "memory_bytes": memory.of_program(update),
        "state_bytes": state_bytes,
        "aliased_bytes": update.memory_analysis().alias_size_in_bytes,
    }
    if workload.job == UPDATE:
        actor, has_goal = Actor(agent, devices=devices), config.agent.takes_goals
        result |= measure_plan(actor, agent.policy(state), layout, has_goal, devices)
    return result


def measure_plan(
    actor: Actor, policy: Any, layout: rows.Layout, has_goal: bool, devices: Devices
) -> dict[str, Any]:
    """One environment's decision while it collects."""
    acting, seconds = compile_timed(actor.lower(policy, layout, 1, True, has_goal))
    counts: dict[str, Any] = count([acting]) | {"compile_seconds": seconds}
    if devices.count == 1:
        inputs = actor.agent.initial_carry(1), rows.blank_observation(layout, has_goal, 1)
        act = functools.partial(actor.agent.act, explore=True)
        needed = needed_by(act, policy, *inputs, jax.random.split(jax.random.key(0), 1))
        counts |= count_arithmetic(acting, needed)
    return {f"plan_{name}": x for name, x in counts.items()}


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
    learning = planner.job and Learning(state, RingBuffer.of(replay, replay.ring_size))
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


def _last_job(declared: Sequence[Phase], name: str) -> tuple[Phase, Job]:
    return [(phase, job) for phase in declared for job in phase.jobs if job.name == name][-1]


def _spec(config: jaxwm.Config) -> jaxwm.Spec:
    side = config.env.image_size
    frames, states = Box(0, 255, (side, side, 3), np.uint8), Box(-1, 1, (STATE_SIZE,))
    observations = frames if config.env.renders_observations else states
    is_discrete = config.env.name in ("meta/grid", "gym/CartPole-v1")
    actions = Discrete(ACTION_SIZE) if is_discrete else Box(-1, 1, (ACTION_SIZE,))
    return read_spec(observations, actions, None)


def _adding_up(outcomes: Any, devices: Devices) -> Any:
    totals = learner.Totals.starting_from([(0, 0, 0)] * len(outcomes.names), streak=0)
    program = devices.compile_update(learner.add_up, False, "totals")
    return program.lower(*shapes_on(devices.replicated, (totals, outcomes))).compile()


def _gathering(copy: DeviceReplay, config: jaxwm.Config, batch: rows.Rows, devices: Devices) -> Any:
    """The program that stores a tick's rows and gathers a call's batches."""
    new = np.zeros(config.env.count, np.int32)
    upload = copy.upload(new, new, BatchIndices.of(np.zeros(batch.valid.shape, np.int32)))
    arguments = shapes_on(devices.on_this_host, (jax.eval_shape(copy.allocate), upload))
    return copy.program.lower(*arguments).compile()


def _line(key: str, value: Any) -> str:
    if isinstance(value, list):
        return "".join(f"    {item}\n" for item in value)
    return f"  {key:42}{value:,}\n"


def main() -> None:
    """Prints each workload's counts. With --json, PlaNet's on one H100 are also at the top."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    counts = range(1, MAX_DEVICES + 1)
    parser.add_argument("--devices", nargs="+", type=int, choices=counts, default=[1, MAX_DEVICES])
    parser.add_argument("--json", action="store_true", help="print one object at the end")
    options = parser.parse_args()
    if unknown := {name.partition(":")[0] for name in options.names} - set(NAMES):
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
                result = measure(WORKLOADS.get(name, Workload(name)), devices)
            results[f"{name}/{size}"] = result
            lines = "".join(_line(key, value) for key, value in result.items())
            print(
                f"{name} on {size}:\n{lines}", file=sys.stderr if options.json else None, flush=True
            )
    if options.json:
        headline = results.get("planet/1", {})
        print(json.dumps({**headline, "jax": jax.__version__, "workloads": results}))


if __name__ == "__main__":
    main()
