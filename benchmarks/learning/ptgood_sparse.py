"""Compares ways of collecting on `ptgood:sparse`, whose dataset never reaches the reward.

    python -m benchmarks.learning.ptgood_sparse [--seeds 0 1 2 3 4] [--runs DIR]

Each seed is pretrained once, and every arm is fine-tuned from that. Finished runs are skipped.
"""

import argparse
from pathlib import Path

import numpy as np

import jaxwm
from benchmarks.learning.curves import write_curves, write_table
from jaxwm.aliases import Settings
from jaxwm.data.dataset import Dataset
from jaxwm.reporting.metrics import read_metrics, series
from jaxwm.runs.run_folder import DATASET

ARMS: dict[str, Settings] = {
    "planner": {},
    "policy": {"agent.planner.probability": 0},
    "noise": {"agent.planner.scoring": "random"},
    # The best of the deviations 0.3, 1 and 3 on the tuning seed. It mostly gives full throttle.
    "loud-noise": {"agent.planner.scoring": "random", "agent.planner.noise": 3.0},
}


def main() -> None:
    """Runs every seed, and writes each arm's curves and one table."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--runs", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()

    folders = {arm: dict[int, Path]() for arm in ARMS}
    table = []
    for seed in options.seeds:
        config = jaxwm.load_config("ptgood:sparse", {"seed": seed})
        pretrained = options.runs / f"ptgood-sparse-seed{seed}"
        jaxwm.train(config.preset({"steps": 0}), pretrained)
        logged_goals = Dataset(pretrained / DATASET).summary()["terminated"]
        loaded = {"warm_start.path": pretrained, "dataset.path": pretrained / DATASET}
        for arm, changes in ARMS.items():
            workdir = options.runs / f"ptgood-sparse-{arm}-seed{seed}"
            folders[arm][seed] = jaxwm.train(config.override(loaded | changes), workdir)
            steps, returns = series(read_metrics(workdir), "eval/return")
            mean = np.trapezoid(returns, steps) / steps[-1]
            table.append((arm, seed, logged_goals, round(returns[-1], 1), round(mean, 1)))

    for arm in ARMS:
        write_curves(f"ptgood-sparse-{arm}", folders[arm])
        means = [row[-1] for row in table if row[0] == arm]
        print(f"{arm}: mean of the curve {np.mean(means):.1f}: {np.array(means)}")
    header = "arm", "seed", "goals in the dataset", "final return", "mean of the curve"
    write_table("ptgood-sparse", header, sorted(table))


if __name__ == "__main__":
    main()
