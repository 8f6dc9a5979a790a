"""Times an agent's update and planning decision at its paper's sizes, against PyTorch.

    python benchmarks/throughput.py [--agent planet|tdmpc2] [--json] [--repeats N]
        [--precision float32 bfloat16] [--seeds 1 8] [--compile] [--tiny]

The sides take turns, and each ratio is the median over turns. An update starts from rows on the
device, and a decision from an observation on the host. Both end when a result is back on the host.
It needs the `bench` extra and no simulator, and uses a GPU where there is one.
"""

import argparse
import functools
import json
import os
import platform
import sys
from pathlib import Path

import jax
import numpy as np
import torch

# As a script, it would not find the package that it is in.
sys.path.insert(0, str(Path(__file__).parents[1]))

import jaxwm
from benchmarks.speed.rivals import RIVALS
from benchmarks.speed.timing import compare
from benchmarks.speed.workload import (
    CALLS,
    ROWS,
    TINY,
    TINY_TDMPC2,
    Work,
    jaxwm_work,
    random_replay,
    spec_of,
)
from jaxwm.data.replay import Replay
from jaxwm.parallel.devices import Devices
from jaxwm.parallel.lockstep import Lockstep
from jaxwm.parallel.process import run_cpu_calls_in_place

# Each agent's key for its precision, and its sizes in a rehearsal.
AGENTS = {"planet": ("agent.model.precision", TINY), "tdmpc2": ("agent.precision", TINY_TDMPC2)}


def torch_work(
    config: jaxwm.Config, replay: Replay, device: str, calls: int, compiles: bool
) -> Work:
    """The same calls in PyTorch, which is spared the drawing: it keeps one batch on the device."""
    schedule = config.schedule
    indices = replay.sample([np.random.default_rng(0)], schedule.batch_size, schedule.batch_length)
    rows = replay.gather(indices).map(lambda x: x[0].swapaxes(0, 1))
    rival = RIVALS[type(config.agent)](config.agent, rows, device)

    def update() -> None:
        for _ in range(calls):
            loss = rival.update()
        loss.item()

    def plan() -> None:
        for _ in range(calls):
            rival.decide().cpu()

    if compiles:
        update()  # It fills a cache of `kl_divergence` that the compiler cannot trace.
        rival.compile()
    for call in (update, plan) * (1 + compiles):  # CUDA graphs are recorded after a first run.
        call()
    return {"update": update, "plan": plan}


def measure(
    config: jaxwm.Config,
    replay: Replay,
    rivals: dict[str, Work],
    seeds: int,
    calls: int,
    options: argparse.Namespace,
) -> dict[str, float]:
    """Seconds per call and seed. Our seeds share calls, and PyTorch's would run in turn."""
    result: dict[str, float] = {}

    def run(seed: int, devices: Devices) -> None:
        work = jaxwm_work(config.override({"seed": seed}), replay, devices, calls)
        for name, ours in work.items():
            # Each shared call waits for every seed, so the first can time them all.
            theirs = {rival: x[name] for rival, x in rivals.items() if seed == 0}
            times = compare(name, ours, theirs, options.repeats, calls, seeds)
            result.update(times if seed == 0 else {})

    if seeds == 1:
        run(0, Devices(jax.devices()[:1]))
    else:
        tasks = [functools.partial(run, seed) for seed in range(seeds)]
        list(Lockstep(jax.devices()[:1], seeds).turns(tasks))
    return result


def main() -> None:
    """Prints the medians and their ratios, for each precision and number of seeds."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--agent", choices=AGENTS, default="planet")
    add("--repeats", type=int, default=5, help="timed turns, after one to warm up")
    add("--precision", nargs="+", choices=("float32", "bfloat16"), default=["float32"])
    add("--seeds", nargs="+", type=int, default=[1], help="how many train together")
    add("--compile", action="store_true", help="time the baseline under torch.compile too")
    add("--tiny", action="store_true", help="rehearse at sizes that say nothing about speed")
    add("--json", action="store_true", help="print one JSON object for each")
    options = parser.parse_args()
    if min(options.repeats, *options.seeds) < 1:
        parser.error("--repeats and --seeds must be at least 1")

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    run_cpu_calls_in_place()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend()) != device:
        parser.error(f"JAX would run on {jax.default_backend()} and PyTorch on {device}")
    if device == "cuda":  # As XLA does: TensorFloat-32 products, and the fastest convolutions.
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True
    machine = {
        "device": jax.devices()[0].device_kind,
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "jax": jax.__version__,
        "torch": str(torch.__version__),
    }
    replay = random_replay(spec_of(jaxwm.load_config(options.agent)), ROWS)
    calls = CALLS[jax.default_backend()]
    precision_key, tiny = AGENTS[options.agent]
    for precision in options.precision:
        sizes = tiny if options.tiny else {}
        config = jaxwm.load_config(options.agent, sizes | {precision_key: precision})
        rivals = {
            name: torch_work(config, replay, device, calls, compiles=name == "compiled")
            for name in ["torch", *["compiled"] * options.compile]
        }
        for seeds in options.seeds:
            times = measure(config, replay, rivals, seeds, calls, options)
            result = machine | {"precision": precision, "seeds": seeds} | times
            lines = "".join(f"{key:26}{value}\n" for key, value in result.items())
            print(json.dumps(result) if options.json else lines, flush=True)


if __name__ == "__main__":
    main()
