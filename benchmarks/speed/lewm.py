"""Times LeWorldModel's update and plan, alone or in turns with stable-worldmodel's.

    python -m benchmarks.speed.lewm [--variant paper|cpu] [--batch-size N] [--iterations N]
        [--python PEER] [--precision float32|bfloat16] [--repeats 3] [--tiny]

PEER is an interpreter for `benchmarks/baselines/stable_worldmodel_lewm.py`. Neither side learns a
step map. Our update includes drawing its batch, and checking that the result is finite.
"""

import argparse
import json
import os
import statistics
import subprocess
from pathlib import Path

import jax
import numpy as np
from gymnasium.spaces import Box

import jaxwm
from benchmarks.speed import timing
from benchmarks.speed.workload import CALLS, random_replay
from jaxwm import machine
from jaxwm.agents.base import phases
from jaxwm.data.draws import Sources
from jaxwm.data.replay import Replay
from jaxwm.data.rows import blank_observation, layout
from jaxwm.data.selection import Selection
from jaxwm.envs.spaces import read_spec
from jaxwm.inference.actor import Actor
from jaxwm.parallel.devices import Devices
from jaxwm.parallel.process import run_cpu_calls_in_place
from jaxwm.reporting.timing import Stopwatch
from jaxwm.training.learner import Learner

PEER = Path(__file__).parents[1] / "baselines/stable_worldmodel_lewm.py"
ROWS = 2000
# PyTorch gets the allocator that a training run has.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "64000000000"}


def our_work(config: jaxwm.Config, calls: int) -> dict[str, timing.Call]:
    """Makes `calls` updates, or as many plans, and waits for the last."""
    side, devices = config.env.image_size, Devices(jax.devices()[:1])
    spec = read_spec(Box(0, 255, (side, side, 3), np.uint8), Box(-1, 1, (2,)), None)
    agent, noise = config.agent.build(spec), random_replay(spec, ROWS).read(0, 0, ROWS)
    dataset = Selection([noise], layout(spec), config.dataset, np.random.default_rng(0))
    learner = Learner(agent, config, Sources(Replay(layout(spec), 1, 1), dataset), devices)
    learner.initialise()
    (phase,), actor = phases(agent, config.budget()), Actor(agent, devices=devices)
    carry, seen = actor.initial_carry(1), blank_observation(layout(spec), has_goal=True)

    def update() -> None:
        due = learner.done(phase, phase.jobs[0]) + calls
        list(learner.catch_up(phase, phase.jobs[0], due, Stopwatch()))
        learner.accumulator.fetch()
        if learner.counters.skipped:
            raise RuntimeError("an update was not finite, so it did not do its usual work")

    def plan() -> None:
        policy = devices.for_acting(agent.policy(learner.state))
        for _ in range(calls):
            actor.act(policy, carry, [seen], [0], [0], explore=False)

    return {"update": update, "plan": plan}


def their_seconds(python: str, config: jaxwm.Config, repeats: int) -> dict[str, float]:
    """Of the peer's update and plan, at the same sizes."""
    sizes = {"side": config.env.image_size, "batch_size": config.schedule.batch_size}
    request = json.dumps({"agent": config.to_json()["agent"], "repeats": repeats, **sizes})
    printed = subprocess.check_output([python, PEER, request], env=os.environ | ALLOCATOR)
    return json.loads(printed.splitlines()[-1])


def main() -> None:
    """Prints median seconds and speed-ups, as one JSON object."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--variant", choices=("paper", "cpu"), default="paper")
    add("--batch-size", type=int, default=128)
    add("--iterations", type=int, help="of a plan; by default the variant's")
    add("--python", type=os.path.abspath, help="has stable-worldmodel, which runs on the CPU")
    add("--precision", choices=("float32", "bfloat16"), default="float32")
    add("--repeats", type=int, default=3, help="turns of each side")
    add("--tiny", action="store_true", help="rehearse at sizes that say nothing about speed")
    options = parser.parse_args()
    run_cpu_calls_in_place()
    machine.keep_freed_memory()
    changes = {"agent.precision": options.precision, "agent.step_map": False, "agent.inverse": 0}
    changes |= {} if options.tiny else {"schedule.batch_size": options.batch_size}
    changes |= {"agent.planner.iterations": options.iterations} if options.iterations else {}
    config = jaxwm.load_config(f"lewm:{'debug' if options.tiny else options.variant}", changes)
    calls = CALLS["gpu" if options.variant == "cpu" else jax.default_backend()]
    work, turns = our_work(config, calls), []
    for call in work.values():
        call()
    for _ in range(options.repeats):
        turn = {f"{name}_seconds": timing.seconds(call) / calls for name, call in work.items()}
        theirs = their_seconds(options.python, config, calls) if options.python else {}
        for name, seconds in theirs.items():
            speedup = seconds / turn[f"{name}_seconds"]
            turn |= {f"{name}_seconds_peer": seconds, f"{name}_speedup": speedup}
        turns.append(turn)
    medians = {key: float(f"{statistics.median(x[key] for x in turns):.3g}") for key in turns[0]}
    print(json.dumps({"device": jax.devices()[0].device_kind, "jax": jax.__version__, **medians}))


if __name__ == "__main__":
    main()
