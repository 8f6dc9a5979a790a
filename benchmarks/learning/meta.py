"""Offline meta-RL on the point robot, the grid and cheetah-dir, and a table of its parts.

    python -m benchmarks.learning.meta [NAME ...] [--seeds 0 1 2] [--runs DIR]

Finished runs are skipped. Each run collects its own data, except that `table` and `periods` learn
from the point robot's of seed 0, unscaled and with no relabelling. The cheetah takes only the first
seed, and `periods` always takes eight.
"""

import argparse
import collections
import csv
import functools
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

import jaxwm
from benchmarks.learning.curves import final_return, write_curves, write_table
from jaxwm.envs.families import FAMILIES
from jaxwm.envs.families.planar import GRID_TASKS, Grid
from jaxwm.evaluation import evaluate
from jaxwm.reporting.metrics import read_metrics

Row = dict[str, Any]

CONTEXTS = ("offline", "policy", "random", "mismatched")
TABLE = {"evaluation.contexts": "offline", "report.episodes": 0, "report.page": False}
TABLE |= {"agent.relabel.share": 0, "scaling.observations": False, "scaling.rewards": False}
ARMS: dict[str, dict[str, Any]] = {
    name: {"agent.learner": name} for name in ("unregularised", "sac", "cql", "iql")
}
PERIODS = (1, 2, 4)
PERIOD_SEEDS = range(8)


def train(family: str, seed: int, runs: Path) -> Path:
    """A run of the `cpu` variant. Its minutes, with collection, go into a file beside it."""
    folder, start = runs / f"meta-{family}-seed{seed}", time.monotonic()
    config = jaxwm.load_config("offline_meta:cpu", {"env.name": f"meta/{family}", "seed": seed})
    is_fresh = not folder.exists()
    jaxwm.train(config, folder)
    if is_fresh:
        (folder / "minutes.txt").write_text(f"{(time.monotonic() - start) / 60:.1f}")
    return folder


def scores(folder: Path) -> Row:
    """The final returns on both splits under each kind of context."""
    last, minutes = read_metrics(folder)[-1], folder / "minutes.txt"
    names = [f"{split}_{context}" for split in ("held_out", "training") for context in CONTEXTS]
    row = {name: round(last[f"tasks/{name}_return"], 2) for name in names}
    return row | {"minutes": minutes.read_text() if minutes.exists() else None}


def held_out(folder: Path) -> dict[str, list[float]]:
    """The vectors of a run's held-out tasks, by name."""
    return json.loads((folder / "tasks.json").read_text())["held_out"]


def robot(folder: Path) -> Row:
    """Also the mean over all pairings of context and goal, and any episode's gap to the optimum."""
    goals = held_out(folder)
    request = evaluate.Request(
        folder, {"evaluation.contexts": "offline,mismatched"}, len(goals) - 1
    )
    result, reach = evaluate.score(request), 0.1 * np.arange(1, 11)[:, None]
    best = [
        -np.linalg.norm(np.maximum(np.abs(goals[name]) - reach, 0), axis=1).sum()
        for name in result["tasks"]
    ]
    pair = result["held_out_offline_return"], result["held_out_mismatched_return"]
    return {
        "all_pairings": round(np.average(pair, weights=(1, len(goals) - 1)), 2),
        "least_gap_to_optimum": round(np.min(np.subtract(best, result["returns"])), 4),
    }


def best_blind_return(tasks: Sequence[Sequence[float]]) -> float:
    """Of the best policy for exactly these tasks that sees its path but no reward or context.

    It may remember the walls that it has run into, so a state holds the walls that are possible.
    """
    goals, moves, env = collections.defaultdict(list), {}, Grid()
    for task in tasks:
        goals[wall := tuple(task[2:])].append(tuple(task[:2]))
        env.set_task(np.array(task))
        moves[wall] = {cell: [env.moved(cell, a) for a in range(5)] for cell in np.ndindex(5, 5)}

    @functools.cache
    def visits(steps: int, cell: tuple[int, ...], walls: frozenset) -> int:
        """The most steps on a goal, summed over the tasks of these walls."""

        def after(action: int) -> int:
            outcomes = collections.defaultdict(set)
            for wall in walls:
                outcomes[moves[wall][cell][action]].add(wall)
            return sum(
                sum(goals[wall].count(to) for wall in left) + visits(steps - 1, to, frozenset(left))
                for to, left in outcomes.items()
            )

        return max(map(after, range(5))) if steps else 0

    horizon = FAMILIES["grid"].horizon
    return 1.1 * visits(horizon, (0, 0), frozenset(goals)) / len(tasks) - 0.1 * horizon


def grid(folder: Path) -> Row:
    """Also the best task-blind return: for the family, and if fitted to the held-out tasks."""
    return {
        "blind": round(best_blind_return(GRID_TASKS), 2),
        "blind_fitted": round(best_blind_return(list(held_out(folder).values())), 2),
    }


def cheetah(folder: Path) -> Row:
    """Also the velocities in held-out tasks, by the direction that the context shows."""
    velocities, directions = collections.defaultdict(list), held_out(folder)
    assert len(directions) == 2  # A mismatched context is then one of the other direction.
    for context, sign in (("offline", 1), ("mismatched", -1)):
        result = evaluate.score(evaluate.Request(folder, {"evaluation.contexts": context}, 10))
        with (Path(result["folder"]) / "episodes.csv").open() as file:
            for task, row in zip(result["tasks"], csv.DictReader(file), strict=True):
                shown = "forwards" if sign * directions[task][0] > 0 else "backwards"
                velocities[shown].append(float(row["info/x_velocity_mean"]))
    return {
        f"{shown}_{statistic.__name__}": round(float(statistic(values)), 2)
        for shown, values in velocities.items()
        for statistic in (np.mean, np.min, np.max)
    }


def one_family(family: str, more: Callable[[Path], Row], seeds: Sequence[int], runs: Path) -> None:
    """Writes a family's curves and scores."""
    folders = {seed: train(family, seed, runs) for seed in seeds}
    table = [{"seed": seed, **scores(x), **more(x)} for seed, x in folders.items()]
    write_curves(f"meta-{family}", folders)
    write_table(f"meta-{family}-scores", table[0], [row.values() for row in table])
    print(family, *table, sep="\n", flush=True)


def table(seeds: Sequence[int], runs: Path) -> None:
    """Each arm changes the learner of the `cpu` variant. Its seeds train together."""
    common, points = TABLE | {"dataset.path": train("point-robot", 0, runs) / "dataset"}, []
    for arm, changes in ARMS.items():
        config = jaxwm.load_config("offline_meta:cpu", common | changes)
        folders = jaxwm.train_seeds(config, seeds, runs / f"meta-table-{arm}")
        for seed, rows in zip(seeds, map(read_metrics, folders), strict=True):
            points += [
                (arm, seed, row["updates"], round(row["eval/return"], 2), round(row["seconds"]))
                for row in rows
                if "eval/return" in row
            ]
        print(arm, np.round([final_return(folder) for folder in folders], 2), flush=True)
    write_table("meta-table", ("arm", "seed", "step", "reward", "seconds"), points)


def periods(runs: Path) -> None:
    """Each objective with each period of the encoder. Gains over period 1 are paired by seed."""
    common = TABLE | {"dataset.path": train("point-robot", 0, runs) / "dataset"}
    table = []
    for objective in ("reconstruction", "metric", "classifier"):
        finals = {}
        for period in PERIODS:
            changes = {"agent.encoder.objective": objective, "agent.encoder.period": period}
            config = jaxwm.load_config("offline_meta:cpu", common | changes)
            workdir = runs / f"meta-periods-{objective}-{period}"
            folders = jaxwm.train_seeds(config, PERIOD_SEEDS, workdir)
            finals[period] = own = np.array([final_return(folder) for folder in folders])
            figures = [*with_interval(own), *with_interval(own - finals[1]), *own]
            table.append([objective, period, *np.round(figures, 2)])
            print(*table[-1], flush=True)
    header = ["objective", "period", "mean", "margin", "gain", "margin of the gain"]
    write_table("meta-periods", header + [f"seed {seed}" for seed in PERIOD_SEEDS], table)


def with_interval(values: np.ndarray) -> tuple[float, float]:
    """The mean, and the half-width of its 95% interval by Student's t."""
    return values.mean(), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def main() -> None:
    """Runs the named benchmarks, or all."""
    benchmarks: dict[str, Callable[[Sequence[int], Path], None]] = {
        "robot": functools.partial(one_family, "point-robot", robot),
        "periods": lambda _, runs: periods(runs),
        "table": table,
        "grid": functools.partial(one_family, "grid", grid),
        "cheetah": lambda seeds, runs: one_family("cheetah-dir", cheetah, seeds[:1], runs),
    }
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(benchmarks))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--runs", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    if unknown := set(options.names) - benchmarks.keys():
        parser.error(f"unknown benchmark {min(unknown)}; choose from {', '.join(benchmarks)}")
    for name in options.names or benchmarks:
        benchmarks[name](options.seeds, options.runs)


if __name__ == "__main__":
    main()
