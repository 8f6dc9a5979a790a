"""Counts what each device computes and exchanges in one PlaNet update at the paper's sizes.

    python -m benchmarks.speed.scaling [DEVICES...]

The update is compiled for simulated CPU devices, with the convolutions that accelerators use, and
is never run. The counts are read from the compiled program.
"""

import argparse
import json
from typing import Any

import gymnasium
import jax
import numpy as np

import jaxwm
from benchmarks.speed import hlo
from jaxwm.agents.base import phases
from jaxwm.agents.schedule import UPDATE
from jaxwm.data import rows
from jaxwm.data.draws import Sources
from jaxwm.data.replay import Replay
from jaxwm.envs.spaces import read_spec
from jaxwm.parallel.devices import Devices
from jaxwm.training.learner import Learner

SPEC = read_spec(
    gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8), gymnasium.spaces.Box(-1, 1, (6,)), None
)


def compiled_update(config: jaxwm.Config, spec: jaxwm.Spec, count: int) -> Any:
    """One call of the last phase's update, as training compiles it for `count` devices."""
    agent, devices = config.agent.build(spec), Devices(jax.devices()[:count])
    layout = rows.layout(spec, agent.stored_extras)
    learner = Learner(agent, config, Sources(Replay(layout, 1, 1)), devices)
    phase = phases(agent, config.budget())[-1]
    job = next(job for job in phase.jobs if job.name == UPDATE)
    return learner.lower(phase, job, jax.eval_shape(agent.init, jax.random.key(0))).compile()


def measure(count: int) -> dict[str, float]:
    """One row of the table. XLA's count of arithmetic takes each loop's body once."""
    changes = {"agent.model.coder.convolution": "native", "quick_compile": True}
    config = jaxwm.load_config("planet", changes)
    program = compiled_update(config, SPEC, count)
    collectives = [
        (x, times) for x, times in hlo.executed(program.as_text()) if x.operation in hlo.COLLECTIVES
    ]
    return {
        "devices": count,
        "sequences_per_device": -(-config.schedule.batch_size // count),
        "gflop_per_device": round(program.cost_analysis()["flops"] / 1e9, 1),
        "mb_summed_once": round(sum(x.bytes for x, _ in collectives) / 1e6, 1),
        "mb_summed_as_compiled": round(sum(x.bytes * times for x, times in collectives) / 1e6, 1),
        "gathers": sum(x.operation != "all-reduce" for x, _ in collectives),
    }


def main() -> None:
    """Prints a line for each number of devices."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("devices", nargs="*", type=int, default=[2**n for n in range(9)])
    counts = parser.parse_args().devices
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(counts))
    for count in counts:
        print(json.dumps(measure(count)), flush=True)


if __name__ == "__main__":
    main()
