"""Times whole runs of PlaNet, for `table.py`: waiting for data, and learning."""

import tempfile
from typing import Any

import jaxwm
from benchmarks.learning import race
from jaxwm.reporting.metrics import read_metrics

QUIET = {"evaluation.episodes": 1, "report.episodes": 0, "report.page": False}
RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "cpu_state": ("planet:cpu", {"env.observation": "state", "steps": 10_000}),
    "cpu_pixels": ("planet:cpu", {"steps": 10_000}),
    # One phase of 5 updates where the paper has 100, which can only raise the share.
    "paper": (
        "planet",
        {"steps": 5020, "schedule.every": 20, "schedule.updates": 5, "evaluation.max_steps": 4},
    ),
}


def waiting() -> dict[str, float]:
    """The share of a run's update phases in which nothing computes, since a batch is not ready."""
    result = {}
    for name, (source, overrides) in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            rows = read_metrics(jaxwm.train(jaxwm.load_config(source, overrides | QUIET), folder))
        data, update = (sum(row.get(f"time/{x}", 0) for row in rows) for x in ("data", "update"))
        result[f"waiting_{name}"] = round(data / (data + update), 4)
    return result


def learning() -> dict[str, float]:
    """Seconds from a launch with an empty cache to an evaluation of 700 on cartpole from state."""
    result = {}
    for seed in range(3):
        settings = {"env.observation": "state", "eval_every": 5000, "seed": seed}
        finish = race.until_return(700, race.train_command("planet:cpu", settings))
        if not finish.has_arrived:
            raise RuntimeError(f"seed {seed} ended without a return of 700")
        result[f"seconds_to_700_seed{seed}"] = finish.seconds
    return result
