"""Times jaxwm against other libraries, in turns.

    python benchmarks/peers.py [sac] [ppo] --python PATH [--repeats 3] [--json]
    python benchmarks/peers.py dreamer --python PATH [--repeats 9] [--json]

For SAC and PPO, PATH is an interpreter that has `sbx-rl`, which wants a JAX of its own. Whole
processes are timed. The peers run with their defaults, and jaxwm with the same hyperparameters.
jaxwm starts with an empty compilation cache, and also evaluates, saves and writes its report.

For DreamerV3, PATH has `torchrl`, `hydra-core` and `dm_control`. One update at size 1M is timed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

# As a script, it would not find the package that it is in.
sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.speed import dreamer


class Race(NamedTuple):
    """One algorithm on one task."""

    env: str
    steps: int
    peers: tuple[str, ...]
    settings: dict[str, Any]


RACES = {
    "sac": Race(
        "Pendulum-v1",
        5000,
        ("sbx",),
        {
            "replay.capacity": 1_000_000,
            "schedule.random_steps": 100,
            "schedule.batch_size": 256,
            "agent.actor.period": 1,
            "agent.critic.target_period": 1,
            "agent.critic.target_rate": 0.005,
            "agent.entropy.temperature": 1.0,
            "agent.entropy.optimiser.learning_rate": 3e-4,
            "agent.entropy.optimiser.beta1": 0.9,
        },
    ),
    "ppo": Race(
        "CartPole-v1",
        40_960,
        ("sbx", "stable_baselines3"),
        {
            "agent.inputs.normalise": False,
            "agent.scale_rewards": False,
            "agent.value_clip": None,
            "agent.value_weight": 0.5,
            "agent.optimiser.decay_updates": 0,
        },
    ),
}


def seconds(command: list[str]) -> float:
    """The wall time of a process that starts in an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        environment, start = os.environ | {"XDG_CACHE_HOME": folder}, time.perf_counter()
        subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - start


def run(name: str, python: str, repeats: int, steps: int | None) -> dict[str, float]:
    """The median seconds of each library, and the median of each peer's ratio to jaxwm."""
    race = RACES[name]
    steps = steps or race.steps
    settings = {"env.name": f"gym/{race.env}", "steps": steps, "eval_every": steps, **race.settings}
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    commands = {"jaxwm": [sys.executable, "-m", "jaxwm", "--config", name, *flags]}
    for peer in race.peers:
        call = f"{peer}.{name.upper()}('MlpPolicy', '{race.env}', device='cpu').learn({steps})"
        commands[peer] = [python, "-c", f"import {peer}; {call}"]
    rounds = [{key: seconds(command) for key, command in commands.items()} for _ in range(repeats)]
    result = {f"{key}_seconds": statistics.median(r[key] for r in rounds) for key in commands}
    for peer in race.peers:
        result[f"speedup_over_{peer}"] = statistics.median(r[peer] / r["jaxwm"] for r in rounds)
    return {"steps": steps} | {key: round(value, 2) for key, value in result.items()}


def main() -> None:
    """Runs the named races, or those of SAC and PPO."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join([*RACES, "dreamer"]))
    parser.add_argument("--python", required=True, type=os.path.abspath, help="has the peers")
    parser.add_argument("--repeats", type=int, help="default: 3, or 9 for dreamer")
    parser.add_argument("--steps", type=int, help="default: 5000 for sac and 40960 for ppo")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.names) - {*RACES, "dreamer"}:
        parser.error(f"unknown race {min(unknown)}; choose from {', '.join(RACES)}, dreamer")
    if "dreamer" not in options.names:
        arguments = options.python, options.repeats or 3, options.steps
        results = {name: run(name, *arguments) for name in options.names or RACES}
    elif len(options.names) > 1 or options.steps:
        parser.error("dreamer runs alone, and takes no --steps")
    else:
        results = dreamer.race(options.python, options.repeats or 9)
    print(json.dumps(results, indent=None if options.json else 2))


if __name__ == "__main__":
    main()
