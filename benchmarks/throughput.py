"""Times PlaNet's update and planning decision at the paper's sizes, against PyTorch.

    python benchmarks/throughput.py [--json] [--repeats N] [--precision bfloat16]

The two take turns, and each ratio is the median over those pairs. Every timing starts from uint8
frames on the host and ends when the result is back there. It needs the `bench` extra and no
simulator, and uses a GPU where there is one.
"""

import argparse
import json
import os
import platform
import statistics
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import numpy as np
import torch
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
from jaxwm.training.stopwatch import Stopwatch

ACTIONS = 6
FRAME = (64, 64, 3)
SPEC = read_spec(
    gymnasium.spaces.Box(0, 255, FRAME, np.uint8), gymnasium.spaces.Box(-1, 1, (ACTIONS,)), None
)

Work = dict[str, Callable[[], object]]


def random_replay(rows: int = 1000) -> Replay:
    """Noise costs as much to learn from as anything else."""
    rng, replay = np.random.default_rng(0), Replay(layout(SPEC), rows, 1)
    frames = {"image": rng.integers(256, size=(rows, *FRAME), dtype=np.uint8)}
    actions, rewards = rng.uniform(-1, 1, (rows, ACTIONS)), rng.random(rows)
    empty = blank(replay.layout, rows)
    replay.extend(0, empty._replace(observation=frames, action=actions, reward=rewards))
    return replay


def jaxwm_work(config: jaxwm.Config, replay: Replay) -> Work:
    """The calls that training makes, on one device."""
    agent, devices = config.agent.build(SPEC), Devices(jax.devices()[:1])
    learner, actor = Learner(agent, config, Sources(replay), devices), Actor(agent)
    (phase,) = phases(agent, config.budget())
    learner.initialise()
    carry, observation = (
        actor.initial_carry(1),
        {"image": replay.read(0, 0, 1).observation["image"][0]},
    )
    policy = agent.policy(devices.for_acting(learner.state))
    return {
        "update": lambda: list(
            learner.catch_up(phase, phase.jobs[0], learner.counters.updates + 1, Stopwatch())
        ),
        "plan": lambda: actor.act(policy, carry, [observation], [0], [1], explore=False),
    }


def torch_work(config: Any, replay: Replay, device: str) -> Work:
    """The same two calls in eager PyTorch."""
    agent, schedule, rng = config.agent, config.schedule, np.random.default_rng(0)
    model = TorchPlanet(agent, ACTIONS).to(device)
    adam = torch.optim.Adam(
        model.parameters(), agent.optimiser.learning_rate, eps=agent.optimiser.epsilon
    )
    # PyTorch's own replay would hold channels-first frames, so the layout is changed beforehand.
    rows = replay.sample([rng], schedule.batch_size, schedule.batch_length)
    arrays = (
        np.moveaxis(rows.observation["image"], -1, 3),
        rows.action,
        rows.reward,
        rows.is_first,
    )
    batch = [torch.tensor(array[0].swapaxes(0, 1)).contiguous() for array in arrays]
    sizes = (agent.model.belief, agent.model.state, ACTIONS)
    carry = [torch.zeros(1, size, device=device) for size in sizes]
    return {
        "update": lambda: model.update(adam, *(tensor.to(device) for tensor in batch)).item(),
        "plan": lambda: model.decide(batch[0][0, :1].to(device), *carry).cpu(),
    }


def seconds(call: Callable[[], object]) -> float:
    """The wall time of one call."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main() -> None:
    """Prints the medians and their ratios."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--repeats", type=int, default=5, help="timed pairs, after one to warm up")
    parser.add_argument(
        "--precision", choices=("float32", "bfloat16"), default="float32", help="jaxwm's"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend()) != device:
        parser.error(f"JAX would run on {jax.default_backend()} and PyTorch on {device}")
    config = jaxwm.load_config("planet", {"agent.model.precision": options.precision})
    replay = random_replay()
    ours, theirs = jaxwm_work(config, replay), torch_work(config, replay, device)

    result: dict[str, object] = {
        "device": jax.devices()[0].device_kind,
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "jax": jax.__version__,
        "torch": str(torch.__version__),
        "precision": options.precision,
    }
    for name in ours:
        pairs = [(seconds(ours[name]), seconds(theirs[name])) for _ in range(options.repeats + 1)][
            1:
        ]
        result[f"{name}_seconds"] = round(statistics.median(a for a, _ in pairs), 4)
        result[f"{name}_seconds_torch"] = round(statistics.median(b for _, b in pairs), 4)
        result[f"{name}_speedup"] = round(statistics.median(b / a for a, b in pairs), 3)
    print(
        json.dumps(result) if options.json else "\n".join(f"{k:22}{v}" for k, v in result.items())
    )


if __name__ == "__main__":
    main()
