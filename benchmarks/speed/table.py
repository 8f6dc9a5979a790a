"""Measures the table of docs/performance.md on a CPU, and writes `benchmarks/results/speed.csv`.

    python -m benchmarks.speed.table [NAME ...] [--repeats N]

It needs the `bench` extra and an idle machine. Named parts replace only their own rows.
"""

import argparse
import csv
import functools
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import jax

import jaxwm
from benchmarks import throughput
from benchmarks.baselines import torch_core, torch_ensemble
from benchmarks.learning.curves import RESULTS, write_table
from benchmarks.speed import rendering, whole_runs
from benchmarks.speed.timing import Call, compare
from benchmarks.speed.workload import ROWS, jaxwm_work, random_replay, spec_of
from jaxwm.machine import keep_freed_memory
from jaxwm.parallel.devices import Devices
from jaxwm.parallel.process import run_cpu_calls_in_place


def agent_call(source: str, part: str, calls: int) -> tuple[Call, Call]:
    """Our update or decision, and PyTorch's."""
    config = jaxwm.load_config(source)
    replay = random_replay(spec_of(config), ROWS)
    ours = jaxwm_work(config, replay, Devices(jax.devices()[:1]), calls)
    return ours[part], throughput.torch_work(config, replay, "cpu", calls, compiles=False)[part]


# What makes both sides' calls, and the units of work in a turn.
WORK: dict[str, tuple[Callable[[int], tuple[Call, Call]], int]] = {
    "planet_update": (functools.partial(agent_call, "planet", "update"), 1),
    "planet_decision": (functools.partial(agent_call, "planet", "plan"), 2),
    "planet_cpu_update": (functools.partial(agent_call, "planet:cpu", "update"), 300),
    "planet_cpu_decision": (functools.partial(agent_call, "planet:cpu", "plan"), 125),
    "tdmpc2_update": (functools.partial(agent_call, "tdmpc2", "update"), 5),
    "tdmpc2_decision": (functools.partial(agent_call, "tdmpc2", "plan"), 5),
    "core_update": (torch_core.work, 1),
    "ensemble_step": (torch_ensemble.work, 128),
}


@functools.lru_cache(1)
def sides(name: str) -> tuple[Call, Call]:
    """Ours and PyTorch's, made once in each process."""
    make, units = WORK[name]
    return make(units)


def run_torch(name: str) -> None:
    """One turn of the baseline."""
    sides(name)[1]()


def against_torch(name: str, repeats: int) -> dict[str, float]:
    """Three sides in turn. PyTorch has this process's tuned allocator, or a new one's default."""
    ours, theirs = sides(name)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as plain:
        rivals = {"torch": lambda: plain.submit(run_torch, name).result(), "tuned": theirs}
        return compare(name, ours, rivals, repeats, WORK[name][1])


def main() -> None:
    """Runs the named parts, or all."""
    parts: dict[str, Callable[[int], dict[str, float]]] = {
        **{name: functools.partial(against_torch, name) for name in WORK},
        "rendering": rendering.measure,
        "waiting": lambda _: whole_runs.waiting(),
        "learning": lambda _: whole_runs.learning(),
    }
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(parts))
    parser.add_argument("--repeats", type=int, default=5, help="timed turns, after one to warm up")
    options = parser.parse_args()
    if unknown := set(options.names) - parts.keys():
        parser.error(f"unknown part {min(unknown)}; choose from {', '.join(parts)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    jax.config.update("jax_platforms", "cpu")
    run_cpu_calls_in_place()
    keep_freed_memory()  # As a training run does.
    with (RESULTS / "speed.csv").open() as file:
        table = {row["measure"]: float(row["value"]) for row in csv.DictReader(file)}
    for name in options.names or parts:
        table |= (result := parts[name](options.repeats))
        print(*(f"{key:48}{value}" for key, value in result.items()), sep="\n", flush=True)
        write_table("speed", ("measure", "value"), table.items())


if __name__ == "__main__":
    main()
