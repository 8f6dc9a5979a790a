"""Counts what each device computes and exchanges in one PlaNet update at the paper's sizes.

    python benchmarks/scaling.py [DEVICES...]

The update is compiled for simulated CPU devices, with the convolutions that accelerators use, and
is never run. The counts are read from the compiled program.
"""

import argparse
import collections
import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np

import jaxwm
from jaxwm.agents.base import phases, stored_extras
from jaxwm.agents.schedule import UPDATE
from jaxwm.data import rows
from jaxwm.data.draws import Sources
from jaxwm.data.replay import Replay
from jaxwm.envs.spaces import read_spec
from jaxwm.training.devices import Devices
from jaxwm.training.learner import Learner, each_draw

SPEC = read_spec(
    gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8), gymnasium.spaces.Box(-1, 1, (6,)), None
)
COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "collective-permute", "reduce-scatter")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)")


class Instruction(NamedTuple):
    """One line of a compiled program."""

    name: str
    results: list[tuple[str, list[int]]]  # Each one's type and shape.
    operation: str
    rest: str

    @property
    def bytes(self) -> int:
        """Of all its results."""
        bits = {kind: 8 if kind == "pred" else int(kind.lstrip("bfsu")) for kind, _ in self.results}
        return sum(bits[kind] // 8 * math.prod(shape) for kind, shape in self.results)


def compiled_update(config: jaxwm.Config, spec: jaxwm.Spec, count: int) -> Any:
    """One call of the last phase's update, as training compiles it for `count` devices."""
    agent, devices = config.agent.build(spec), Devices(jax.devices()[:count])
    layout = rows.layout(spec, stored_extras(agent))
    learner = Learner(agent, config, Sources(Replay(layout, 1, 1)), devices)
    phase = phases(agent, config.budget())[-1]
    job = next(job for job in phase.jobs if job.name == UPDATE)
    calls = learner.per_call(phase, job)
    batches = each_draw(
        lambda x: devices.shard(rows.blank(layout, calls, x.size, x.length)), job.draws
    )
    state = jax.eval_shape(agent.init, jax.random.key(0))
    return learner.program(phase, job).lower(state, batches, np.zeros(3, np.uint32)).compile()


def executed(program: Any) -> Iterator[tuple[Instruction, int]]:
    """Each instruction of a program, and how often it runs. A loop of unknown length runs once."""
    computations: dict[str, list[Instruction]] = collections.defaultdict(list)
    for line in program.as_text().splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(", line):
            current = computations["ENTRY" if header[1] else header[2]]
        elif match := _INSTRUCTION.match(line):
            shapes = re.findall(r"(\w+)\[([\d,]*)\]", match[2])
            results = [(kind, json.loads(f"[{sizes}]")) for kind, sizes in shapes]
            current.append(Instruction(match[1], results, match[3], match[4]))

    def walk(name: str, times: int) -> Iterator[tuple[Instruction, int]]:
        for instruction in computations[name]:
            yield instruction, times
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.rest)
            for called in re.findall(r"%([\w.-]+)", instruction.rest):
                if called in computations:
                    yield from walk(called, times * (int(trips[1]) if trips else 1))

    return walk("ENTRY", 1)


def measure(count: int) -> dict[str, float]:
    """One row of the table. XLA's count of arithmetic takes each loop's body once."""
    changes = {"agent.model.coder.convolution": "native", "quick_compile": True}
    config = jaxwm.load_config("planet", changes)
    program = compiled_update(config, SPEC, count)
    collectives = [(x, times) for x, times in executed(program) if x.operation in COLLECTIVES]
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
