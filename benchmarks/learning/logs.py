"""`jaxwm fit` with its defaults: on three public benchmarks, and as a controller of the tank.

    python -m benchmarks.learning.logs FOLDER [CASE ...] [--seeds 0 1 2] [--python PEER]

FOLDER has the benchmarks' files, which docs/results.md names. PEER is an interpreter that has
`jax-sysid`, for the case `peer`. Each fit is a new process with an empty compilation cache. The
cases replace their rows of `benchmarks/results/logs.csv`.
"""

import argparse
import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxwm
from benchmarks.learning.plants import Tank

TABLE = Path(__file__).parents[1] / "results/logs.csv"
COLUMNS = "case", "seed", "figure", "value"
# The rows of a test record whose outputs a model may read.
CONTEXTS = {"tanks": 50, "silverbox": 50, "emps": 20}
JACKET_LIMIT = 378.0
# The sensors' deviation, as a share of each reading's usual spread.
NOISE = 0.02

Figures = dict[str, float]


def records(case: str, folder: Path) -> dict[str, np.ndarray]:
    """The official training record and each test record, as [rows, 2], in V, mV and mm."""
    if case == "tanks":
        table = np.genfromtxt(folder / "dataBenchmark.csv", delimiter=",", skip_header=1)
        return {"train": table[:, [0, 2]], "test": table[:, [1, 3]]}
    if case == "silverbox":
        table = np.genfromtxt(folder / "SNLS80mV.csv", delimiter=",", skip_header=1)[:, :2] * 1000
        spans = {"train": (40650, 105712), "test": (105712, 127400), "arrow": (100, 40575)}
        return {name: table[slice(*span)] for name, span in spans.items()}
    paths = {"train": "EMPS_est.csv", "test": "EMPS_val.csv"}
    return {k: np.loadtxt(folder / x, delimiter=",") * (1, 1000) for k, x in paths.items()}


def timed(*command: object, scratch: Path) -> tuple[float, str]:
    """The seconds and the output of a process that has compiled nothing before."""
    variables = os.environ | {"XDG_CACHE_HOME": str(scratch / "cache"), "JAX_PLATFORMS": "cpu"}
    start = time.perf_counter()
    output = subprocess.check_output(list(map(str, command)), env=variables, text=True)
    return time.perf_counter() - start, output


def fit(log: Path, inputs: str, outputs: str, seed: int) -> float:
    """Fits a log into the folder `run` beside it, and returns the seconds."""
    flags = "--inputs", inputs, "--outputs", outputs, f"--config.seed={seed}"
    command = sys.executable, "-m", "jaxwm", "fit", log, *flags, "--workdir", log.with_name("run")
    return timed(*command, scratch=log.parent)[0]


def benchmark(case: str, folder: Path, seed: int, scratch: Path) -> Figures:
    """Fits the training record, and only then reads a test."""
    for name, record in (found := records(case, folder)).items():
        np.savetxt(scratch / f"{name}.csv", record, "%.10g", ",", header="u,y", comments="")
    figures = {"seconds": fit(scratch / "train.csv", "u", "y", seed)}
    context = {"evaluation.context": CONTEXTS[case]}
    for name in list(found)[1:]:
        result = jaxwm.evaluate(scratch / "run", dataset=scratch / f"{name}.csv", overrides=context)
        figures |= {f"{name}_{x}": result[x]["y"] for x in ("rmse", "linear_rmse", "coverage")}
    return figures


def peer(python: str, folder: Path, seed: int, scratch: Path) -> Figures:
    """jax-sysid on the tanks."""
    np.savez(scratch / "tanks.npz", allow_pickle=False, **records("tanks", folder))
    script = Path(__file__).parents[1] / "baselines/jax_sysid_tanks.py"
    seconds, output = timed(python, script, scratch / "tanks.npz", seed, scratch=scratch)
    return {"seconds": seconds, "test_rmse": float(output.split()[-1])}


def tank_steps(seed: int, act: Any) -> Iterator[tuple[np.ndarray, np.ndarray, float, float]]:
    """One episode's noisy readings, actions, rewards, and true temperatures of the jacket."""
    tank, rng = Tank(), np.random.default_rng(seed)
    readings, _ = tank.reset(seed=seed)
    for _ in range(Tank.time_limit):
        seen = readings + NOISE * Tank.usual[1] * rng.standard_normal(4)
        readings, reward, has_tripped, *_ = tank.step(action := act(seen))
        yield seen, action, reward, tank.jacket
        if has_tripped:
            return


def write_tank_log(path: Path, rows: int, seed: int) -> None:
    """Episodes of uniformly random actions."""
    rng, space, lines = np.random.default_rng(seed), Tank.action_space, list[list[float]]()
    while len(lines) < rows:
        episode = int(rng.integers(10**6, 10**9))
        steps = tank_steps(episode, lambda _: rng.uniform(space.low, space.high))
        lines += [[episode, *action, *seen] for seen, action, *_ in steps]
    header = "episode,heater,drain,water,jacket,pressure,level"
    np.savetxt(path, lines[:rows], "%.10g", ",", header=header, comments="")


def control(seed: int, scratch: Path) -> Figures:
    """From 2,000 logged rows to 20 episodes under a limit on the jacket."""
    write_tank_log(scratch / "log.csv", 2000, seed)
    seconds = fit(scratch / "log.csv", "heater,drain", "water,jacket,pressure,level", seed)

    def cost(outputs: Any, _: Any, setpoint: Any) -> Any:
        return (((outputs[:, ::3] - setpoint) / np.array([4, 60])) ** 2).sum()

    controller = jaxwm.load_model(scratch / "run").controller(
        cost, setpoint=(355, 420), constraint=lambda outputs, _: outputs[:, 1] - JACKET_LIMIT
    )
    decisions, steps, state = list[float](), [], controller.initial_state()

    def act(seen: np.ndarray) -> np.ndarray:
        nonlocal state
        start = time.perf_counter()
        action, state = controller.act(seen, state)
        decisions.append(time.perf_counter() - start)
        return action

    for episode in range(20):
        state = controller.initial_state(episode)
        steps += [step[2:] for step in tank_steps(100 * seed + episode, act)]
    rewards, jackets = np.array(steps).T
    return {
        "seconds": seconds,
        "return": rewards.sum() / 20,
        "within_limit": np.mean(jackets <= JACKET_LIMIT),
        "decision_ms": 1000 * statistics.median(decisions),
        "slow_decision_ms": 1000 * np.quantile(decisions, 0.99),
    }


def main() -> None:
    """Runs the cases that are named, or all but `peer`."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=[*CONTEXTS, "control"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--python", type=os.path.abspath, help="has jax-sysid")
    options = parser.parse_args()
    if not set(options.cases) <= {*CONTEXTS, "control", *["peer"] * bool(options.python)}:
        parser.error(f"choose from {', '.join(CONTEXTS)}, control, and with --python peer")
    rows: list[list] = list(csv.reader(TABLE.read_text().splitlines()))[1:]
    for case, seed in [(case, seed) for seed in options.seeds for case in options.cases]:
        with tempfile.TemporaryDirectory() as scratch:
            if case == "control":
                figures = control(seed, Path(scratch))
            elif case == "peer":
                figures = peer(options.python, options.folder, seed, Path(scratch))
            else:
                figures = benchmark(case, options.folder, seed, Path(scratch))
        print(case, seed, *(f"{name}={x:.4g}" for name, x in figures.items()), flush=True)
        rows = [row for row in rows if row[:2] != [case, str(seed)]]
        rows += [[case, str(seed), name, f"{x:.4g}"] for name, x in figures.items()]
        with TABLE.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([COLUMNS, *sorted(rows)])


if __name__ == "__main__":
    main()
