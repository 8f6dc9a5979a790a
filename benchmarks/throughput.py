"""Times PlaNet's update and planning decision at the paper's sizes, against PyTorch.

    python benchmarks/throughput.py [--json] [--repeats N] [--precision float32 bfloat16]
        [--seeds 1 8] [--compile]

The sides take turns, and each ratio is the median over turns. Every timing starts from uint8 frames
on the host and ends when the result is back there. It needs the `bench` extra and no simulator, and
uses a GPU where there is one.
"""

import argparse
import functools
import json
import os
import platform
from typing import Any

import gymnasium
import jax
import numpy as np
import torch
from timing import Call, compare
from torch_planet import TorchPlanet

import jaxwm
from jaxwm.agents.base import phases
from jaxwm.data.draws import Sources
from jaxwm.data.replay import Replay
from jaxwm.data.rows import blank, layout
from jaxwm.envs.spaces import read_spec
from jaxwm.training.actor import Actor
from jaxwm.training.devices import Devices
from jaxwm.training.learner import Learner
from jaxwm.training.lockstep import Lockstep
from jaxwm.training.stopwatch import Stopwatch

ACTIONS = 6
FRAME = (64, 64, 3)
SPEC = read_spec(
    gymnasium.spaces.Box(0, 255, FRAME, np.uint8), gymnasium.spaces.Box(-1, 1, (ACTIONS,)), None
)

# Calls of each kind in a turn. A GPU overlaps one update with fetching the next, as in training.
CALLS = {"cpu": 1, "cuda": 20}

Work = dict[str, Call]


def random_replay(rows: int = 20_000) -> Replay:
    """Noise costs as much to learn from as anything else. The rows overflow a CPU's cache."""
    rng, replay = np.random.default_rng(0), Replay(layout(SPEC), rows, 1)
    frames = {"image": rng.integers(256, size=(rows, *FRAME), dtype=np.uint8)}
    actions, rewards = rng.uniform(-1, 1, (rows, ACTIONS)), rng.random(rows)
    empty = blank(replay.layout, rows)
    replay.extend(0, empty._replace(observation=frames, action=actions, reward=rewards))
    return replay


def jaxwm_work(config: jaxwm.Config, replay: Replay, devices: Devices, calls: int) -> Work:
    """The calls that training makes, drawing from the replay included."""
    agent = config.agent.build(SPEC)
    learner = Learner(agent, config, Sources(replay), devices)
    actor, (phase,) = Actor(agent, devices=devices), phases(agent, config.budget())
    learner.initialise()
    carry, frame = actor.initial_carry(1), {"image": replay.read(0, 0, 1).observation["image"][0]}

    def update() -> None:
        list(learner.catch_up(phase, phase.jobs[0], learner.counters.updates + calls, Stopwatch()))

    def plan() -> None:
        policy = devices.for_acting(agent.policy(learner.state))
        for _ in range(calls):
            actor.act(policy, carry, [frame], [0], [1], explore=False)

    return {"update": update, "plan": plan}


def torch_work(config: Any, replay: Replay, device: str, calls: int, compiles: bool) -> Work:
    """The same calls in PyTorch, which is spared the drawing: it uploads one batch every time."""
    agent, schedule, rng = config.agent, config.schedule, np.random.default_rng(0)
    model = TorchPlanet(agent, ACTIONS).to(device)
    adam = torch.optim.Adam(
        model.parameters(), agent.optimiser.learning_rate, eps=agent.optimiser.epsilon
    )
    # PyTorch's own replay would hold channels-first frames, so the layout is changed beforehand.
    rows = replay.sample([rng], schedule.batch_size, schedule.batch_length)
    pixels = np.moveaxis(rows.observation["image"], -1, 3)
    arrays = pixels, rows.action, rows.reward, rows.is_first
    batch = [torch.tensor(array[0].swapaxes(0, 1)).contiguous() for array in arrays]
    sizes = (agent.model.belief, agent.model.state, ACTIONS)
    carry = [torch.zeros(1, size, device=device) for size in sizes]

    def update() -> None:
        for _ in range(calls):
            loss = model.update(adam, *(tensor.to(device) for tensor in batch))
        loss.item()

    def plan() -> None:
        for _ in range(calls):
            model.decide(batch[0][0, :1].to(device), *carry).cpu()

    if compiles:
        update()  # It fills a cache of `kl_divergence` that the compiler cannot trace.
        model.compile_graphs()
        for call in (update, plan) * 2:  # CUDA graphs are recorded only after a first run.
            call()
    return {"update": update, "plan": plan}


def measure(
    config: jaxwm.Config,
    replay: Replay,
    rivals: dict[str, Work],
    seeds: int,
    calls: int,
    repeats: int,
) -> dict[str, float]:
    """Seconds per call and seed. Our seeds share calls, and PyTorch's would run in turn."""
    result: dict[str, float] = {}

    def run(seed: int, devices: Devices) -> None:
        work = jaxwm_work(config.override({"seed": seed}), replay, devices, calls)
        for name, ours in work.items():
            # Each shared call waits for every seed, so the first can time them all.
            theirs = {rival: x[name] for rival, x in rivals.items() if seed == 0}
            times = compare(name, ours, theirs, repeats, calls, seeds)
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
    add("--repeats", type=int, default=5, help="timed turns, after one to warm up")
    add("--precision", nargs="+", choices=("float32", "bfloat16"), default=["float32"])
    add("--seeds", nargs="+", type=int, default=[1], help="how many train together")
    add("--compile", action="store_true", help="time the baseline under torch.compile too")
    add("--json", action="store_true", help="print one JSON object for each")
    options = parser.parse_args()
    if min(options.repeats, *options.seeds) < 1:
        parser.error("--repeats and --seeds must be at least 1")

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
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
    replay, calls = random_replay(), CALLS[device]
    for precision in options.precision:
        config = jaxwm.load_config("planet", {"agent.model.precision": precision})
        rivals = {
            name: torch_work(config, replay, device, calls, compiles=name == "compiled")
            for name in ["torch", *["compiled"] * options.compile]
        }
        for seeds in options.seeds:
            times = measure(config, replay, rivals, seeds, calls, options.repeats)
            result = machine | {"precision": precision, "seeds": seeds} | times
            lines = "".join(f"{key:26}{value}\n" for key, value in result.items())
            print(json.dumps(result) if options.json else lines, flush=True)


if __name__ == "__main__":
    main()
