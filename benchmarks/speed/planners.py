"""The `cpu` variant's planner against the paper's, on the same trained models.

    python -m benchmarks.speed.planners [--episodes N] [--runs DIR]

It first trains seed 0 of two of the learning benchmarks, unless they are there. Finished
evaluations are skipped. The times at the end need an idle machine.
"""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.learning.curves import train, write_table
from benchmarks.speed.timing import Call, compare
from jaxwm.data.rows import blank, layout
from jaxwm.evaluation import evaluate
from jaxwm.inference.actor import Actor
from jaxwm.planning.cem import CEMConfig
from jaxwm.runs.weights import read_weights

MODELS = ("planet-cartpole-state", "planet-cheetah-run-short")
PAPER = {f"agent.planner.{key}": value for key, value in dataclasses.asdict(CEMConfig()).items()}
PLANNERS: dict[str, dict[str, Any]] = {"cheap": {}, "paper": PAPER}
DECISIONS = 20


def returns(folder: Path, planner: str, episodes: int) -> dict[str, float]:
    """The mean and its standard error. Both planners meet the same starts."""
    out = folder / "evaluations" / f"{planner}-{episodes}"
    if not (out / "result.json").exists():
        evaluate.score(evaluate.Request(folder, PLANNERS[planner], episodes, out=out))
    values = np.array(json.loads((out / "result.json").read_text())["returns"])
    error = values.std(ddof=1) / episodes**0.5
    return {f"{planner}_return": round(values.mean(), 1), f"{planner}_error": round(error, 1)}


def deciding(folder: Path, planner: str) -> Call:
    """One turn of decisions."""
    weights = read_weights(folder, None)
    agent = weights.config.override(PLANNERS[planner]).build_agent(weights.spec)
    actor, policy = Actor(agent), weights.policy(agent)
    inputs = actor.initial_carry(1), [blank(layout(weights.spec)).observation], [0], [1]
    return lambda: [actor.act(policy, *inputs, explore=False) for _ in range(DECISIONS)]


def main() -> None:
    """Writes `benchmarks/results/planners.csv`."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--runs", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    if options.episodes < 2:
        parser.error("--episodes must be at least 2")
    folders = {name: train(name, 0, options) for name in MODELS}
    table: dict[str, dict[str, Any]] = {name: {"model": name} for name in MODELS}
    for name, folder in folders.items():
        for planner in PLANNERS:
            table[name] |= returns(folder, planner, options.episodes)
    for name, folder in folders.items():
        paper = {"paper": deciding(folder, "paper")}
        table[name] |= compare("decision", deciding(folder, "cheap"), paper, 5, DECISIONS)
    write_table("planners", table[MODELS[0]], [row.values() for row in table.values()])
    print(*table.values(), sep="\n")


if __name__ == "__main__":
    main()
