"""Trains each learning benchmark over seeds, and writes its curves to `benchmarks/results`.

    python benchmarks/learning.py [NAME ...] [--seeds 0 1 2] [--runs DIR]

Finished runs are skipped and stopped ones resumed. A return is that of the final checkpoint.
"""

import argparse
import csv
from pathlib import Path

import numpy as np

import jaxwm
from jaxwm.reporting.metrics import read_metrics

RESULTS = Path(__file__).parent / "results"
BENCHMARKS = {
    "planet-cartpole-state": ("planet:cpu", {"env.observation": "state"}),
    "planet-cartpole-pixels": ("planet:cpu", {}),
}


def run(name: str, seeds: list[int], runs: Path) -> None:
    """Trains one benchmark, and writes every evaluation of every seed."""
    source, overrides = BENCHMARKS[name]
    curves = {}
    for seed in seeds:
        config = jaxwm.load_config(source, {**overrides, "seed": seed})
        rows = read_metrics(jaxwm.train(config, runs / f"{name}-seed{seed}"))
        curves[seed] = [row for row in rows if "eval/return" in row]
    RESULTS.mkdir(exist_ok=True)
    with (RESULTS / f"{name}.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(("step", "reward", "seed", "seconds"))
        for seed, rows in curves.items():
            for row in rows:
                writer.writerow(
                    (row["env_steps"], round(row["eval/return"], 1), seed, round(row["seconds"]))
                )
    finals = np.array([rows[-1]["eval/return"] for rows in curves.values()])
    print(f"{name}: mean {finals.mean():.1f} over seeds {seeds}: {finals.round(1)}")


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
        run(name, options.seeds, options.runs)


if __name__ == "__main__":
    main()
