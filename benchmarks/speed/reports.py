"""Times one report.html, and measures its memory, in runs of more and more rows of metrics.

    python -m benchmarks.speed.reports [--rows 1500 15000 150000]

The rows are made up, with the names that SAC logs. Each length has a process of its own.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from jaxwm.reporting import metrics
from jaxwm.reporting.metrics import History
from jaxwm.reporting.page import write_page
from jaxwm.training import memory

LOSSES = ("actor", "critic", "temperature")
NAMES = (
    "train/return", "train/length", "eval/return", "eval/return_std", "actor/entropy",
    "critic/value", "time/update", "time/act", "time/env",
    *(f"{group}/{loss}" for group in ("loss", "loss_std") for loss in LOSSES),
)  # fmt: skip
SETTINGS = {"name": "made-up", "env.name": "none", "seed": 0}
REPORTS = 5


def measure(count: int) -> dict[str, float]:
    """Logs `count` rows as a run does, and then writes its page several times."""
    rng, history, times = np.random.default_rng(0), History(), []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        file = metrics.MetricsFile(folder, size=0)
        for step in range(1, count + 1):
            row = dict.fromkeys(metrics.COUNTERS, step) | {x: rng.random() for x in NAMES}
            file.write(row)
            history.add(row)
        for _ in range(REPORTS):
            start = time.perf_counter()
            write_page(folder, history, SETTINGS, folder / "no pictures")
            times.append(time.perf_counter() - start)
    seconds = round(statistics.median(times), 2)
    return {"rows": count, "report_seconds": seconds, "peak_mib": round(memory.peak() / 2**20)}


def main() -> None:
    """Prints one JSON object for each length."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[1500, 15_000, 150_000])
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as processes:
        for result in processes.map(measure, parser.parse_args().rows):
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
