"""BC, GAIL and DAC on Pendulum-v1, against the number of demonstrations.

    python -m benchmarks.learning.imitation [AGENT ...] [--runs DIR]

Each set is recorded anew from one SAC expert, and its smaller sizes are its first episodes. A run's
seed is the number of its set. Finished runs are skipped.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np

import jaxwm
from benchmarks.learning import curves
from jaxwm.evaluation import evaluate

# The sets of demonstrations for each agent. BC takes seconds, and depends most on its set.
SETS = {"bc": 20, "gail": 5, "dac": 5}
COUNTS = (1, 3, 10)
EXPERT = "sac-pendulum"
# Only the final checkpoint is scored.
QUIET = {"eval_every": 10**6, "report.page": False, "report.tensorboard": False}


def demonstrations(expert: Path, number: int, count: int) -> Path:
    """The first `count` episodes of one set."""
    folder = expert / f"set{number}-{count}"
    if not (folder / f"episode-{count - 1:06d}.npz").exists():
        starts = {"seed": number}
        evaluate.score(evaluate.Request(expert, starts, count, record=folder))
    return folder


def main() -> None:
    """Trains the agents, and writes one table of returns and scores."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("agents", nargs="*", default=list(SETS), metavar="AGENT")
    parser.add_argument("--runs", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    expert = curves.train(EXPERT, 0, options)
    # The expert and random actions are scored on the same episodes as each run.
    numbers = range(max(SETS.values()))
    lows = [curves.random_return(EXPERT, number) for number in numbers]
    highs = [evaluate.score(evaluate.Request(expert, {"seed": x}))["mean_return"] for x in numbers]

    table = []
    for agent, count in itertools.product(options.agents, COUNTS):
        scores = []
        for number in range(SETS[agent]):
            own = {"seed": number, "dataset.path": demonstrations(expert, number, count)}
            config = jaxwm.load_config(f"{agent}:cpu", QUIET | own)
            folder = jaxwm.train(config, options.runs / f"imitation-{agent}-{count}-set{number}")
            final = curves.final_return(folder)
            scores.append((final - lows[number]) / (highs[number] - lows[number]))
            table.append((agent, count, number, round(final, 1), round(scores[-1], 2)))
        print(f"{agent} with {count}: score {np.mean(scores):.2f}: {np.round(scores, 2)}")
    curves.write_table("imitation", ("agent", "demonstrations", "set", "return", "score"), table)


if __name__ == "__main__":
    main()
