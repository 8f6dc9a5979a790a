"""Times `--seeds` against the same runs one after another, as whole processes that take turns.

    python -m benchmarks.speed.seeds [sac] [planet] [ppo] [--seeds 4] [--repeats 3] [--variant cpu]

Each side starts with an empty compilation cache, which its runs share. Steady state is the time
from the row of metrics after the first updates to the last row before the evaluation. Start-up is
all before it: imports, compilation, random steps and those first updates.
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
from typing import Any

from jaxwm.reporting.metrics import read_metrics

RUNS: dict[str, dict[str, Any]] = {
    "sac": {"steps": 4000},
    "planet": {"steps": 8000, "env.observation": "state"},
    "ppo": {"steps": 20_480},
}
COMMON = {"evaluation.episodes": 1, "report.episodes": 0}


def timed(arguments: list[str], cache: Path, folder: Path) -> dict[str, float]:
    """The seconds of one process. `folder` is that of its last run."""
    start = time.time()
    command = [sys.executable, "-m", "jaxwm", *arguments]
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    total, rows = time.time() - start, read_metrics(folder)
    learning = [row["seconds"] for row in rows if any(name.startswith("loss/") for name in row)]
    # Rows count seconds from the start of their run, and the file's age ties that to the clock.
    origin = (folder / "metrics.jsonl").stat().st_mtime - rows[-1]["seconds"] - start
    return {"total": total, "start_up": origin + learning[0], "steady": learning[-1] - learning[0]}


def turn(config: str, settings: dict[str, Any], count: int) -> dict[str, dict[str, float]]:
    """Both ways of training `count` seeds, once."""
    common = ["--config", config, *(f"--config.{key}={x}" for key, x in settings.items())]
    with tempfile.TemporaryDirectory() as scratch:
        root, seeds = Path(scratch), range(count)
        each = [
            timed(
                [*common, f"--config.seed={seed}", f"--workdir={root / str(seed)}"],
                root / "cache-in-turn",
                root / str(seed),
            )
            for seed in seeds
        ]
        together = timed(
            [*common, f"--seeds={','.join(map(str, seeds))}", f"--workdir={root}"],
            root / "cache-together",
            root / f"seed{seeds[-1]}",
        )
    return {
        "in_turn": {part: sum(x[part] for x in each) for part in together},
        "together": together,
    }


def main() -> None:
    """Prints a line of medians for each named run."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(RUNS))
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--variant", default="cpu", help="'' for the published settings")
    options = parser.parse_args()
    if unknown := set(options.names) - RUNS.keys():
        parser.error(f"unknown run {min(unknown)}; choose from {', '.join(RUNS)}")
    for name in options.names or RUNS:
        config = f"{name}:{options.variant}" if options.variant else name
        settings = COMMON | RUNS[name] | {"eval_every": RUNS[name]["steps"]}
        turns = [turn(config, settings, options.seeds) for _ in range(options.repeats)]
        result = {
            part: {
                **{
                    way: round(statistics.median(x[way][part] for x in turns), 1)
                    for way in turns[0]
                },
                "speedup": round(
                    statistics.median(x["in_turn"][part] / x["together"][part] for x in turns), 2
                ),
            }
            for part in turns[0]["together"]
        }
        print(json.dumps({"config": config, **result}), flush=True)


if __name__ == "__main__":
    main()
