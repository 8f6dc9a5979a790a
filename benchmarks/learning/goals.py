"""Trains agents to reach goals, and replaces their rows of `benchmarks/results/goals.csv`.

    python -m benchmarks.learning.goals [NAME ...] [--seeds 0 1 2] [--runs DIR]

Finished runs are skipped and stopped ones resumed. The Fetch tasks need the `robotics` extra.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxwm
from benchmarks.learning.curves import replace_rows

EPISODES = 100
COLUMNS = "name", "seed", "offset", "success", "random_success", "minutes"
REACHER = {"env.name": "dmc/reacher-easy", "dataset.episodes": 100}
REACH = {"env.name": "gym/FetchReach-v4", "steps": 10_000, "eval_every": 10_000}
PUSH = {"env.name": "gym/FetchPush-v4", "steps": 300_000, "replay.capacity": 400_000}
# A config, its changes, and the offsets of its goals if it is given those.
BENCHMARKS: dict[str, tuple[str, dict[str, Any], tuple[int, ...]]] = {
    "lewm-two-rooms": ("lewm:cpu", {}, (25, 100)),
    "lewm-two-rooms-no-map": ("lewm:cpu", {"agent.step_map": False}, (25, 100)),
    "lewm-reacher": ("lewm:cpu", REACHER, (25,)),
    "lewm-reacher-no-inverse": ("lewm:cpu", REACHER | {"agent.inverse": 0}, (25,)),
    "sac-reach": ("sac:cpu", REACH, ()),
    "sac-reach-no-hindsight": ("sac:cpu", REACH | {"replay.hindsight": 0}, ()),
    "tdmpc2-reach": ("tdmpc2:cpu", REACH, ()),
    "sac-push": ("sac:cpu", PUSH, ()),
}


def measure(name: str, seed: int, runs: Path) -> Iterator[list]:
    """The rows of one run. Its minutes leave out collecting a dataset, and the evaluations here."""
    source, changes, offsets = BENCHMARKS[name]
    config = jaxwm.load_config(source, changes | {"seed": seed, "evaluation.episodes": 10})
    run = jaxwm.train(config, runs / f"{name}-seed{seed}")
    minutes = round(jaxwm.read_metrics(run)[-1]["seconds"] / 60, 1)
    for offset in offsets or (None,):
        overrides = {"evaluation.goals.offset": offset} if offset else {}
        result = jaxwm.evaluate(run, EPISODES, overrides=overrides)
        yield [name, seed, offset, result["final_success"], result.get("random_success"), minutes]


def main() -> None:
    """Runs the named benchmarks, or all."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--runs", type=Path, default=Path("runs/benchmarks"), help="for run folders"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"unknown benchmark {min(unknown)}; choose from {', '.join(BENCHMARKS)}")
    for name in options.names or BENCHMARKS:
        for seed in options.seeds:
            rows = list(measure(name, seed, options.runs))
            print(*rows, sep="\n", flush=True)
            replace_rows("goals", COLUMNS, rows, key_columns=2)


if __name__ == "__main__":
    main()
