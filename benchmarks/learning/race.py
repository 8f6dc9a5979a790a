"""Times `tdmpc2:cpu` to a fixed return, against SBX's agents and an earlier release.

    taskset -c 0 python -m benchmarks.learning.race TASK [RIVAL ...] [--seed 0]
        [--python PEER] [--release CHECKOUT]

PEER is an interpreter that has `sbx-rl`, `gymnasium[mujoco]` and `dm_control`. Each rival is
stopped once it has had twice jaxwm's time. The rows of `benchmarks/results/race.csv` are replaced.
"""

import argparse
import math
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.learning.curves import replace_rows

ROOT = Path(__file__).parents[2]
TARGETS = {"dmc/walker-walk": 900, "gym/Hopper-v5": 2000}
SBX = ("sac", "tqc", "crossq", "crossq-small")
EVAL_EVERY, EPISODES = 5000, 10
# jaxwm does the same to glibc by itself.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "64000000000"}


class Finish(NamedTuple):
    """How far a process got. `steps` are those of its last evaluation."""

    has_arrived: bool
    seconds: float
    steps: int
    best_return: float


def until_return(
    target: float, command: list[str], limit: float | None = None, checkout: Path = ROOT
) -> Finish:
    """Runs `command`, with an empty cache, until it prints that return or has had `limit` s."""
    steps, best = 0, -math.inf
    with tempfile.TemporaryDirectory() as folder:
        places = {"XDG_CACHE_HOME": folder, "PYTHONPATH": str(checkout)}
        start = time.perf_counter()
        with subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | ALLOCATOR | places,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as run:
            timer = threading.Timer(limit or threading.TIMEOUT_MAX, run.kill)
            timer.start()
            for line in run.stdout or ():
                if found := re.search(r"Step (\d+): evaluation return (-?[\d.]+)", line):
                    steps, best = int(found[1]), max(best, float(found[2]))
                    if best >= target:
                        run.kill()
                        break
            timer.cancel()
            seconds = time.perf_counter() - start
    if run.returncode > 0:
        raise RuntimeError(f"{' '.join(command)} failed: {line}")
    return Finish(best >= target, round(seconds, 1), steps, best)


def train_command(source: str, settings: dict[str, object]) -> list[str]:
    """jaxwm's own, for a run in the current folder."""
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    return [sys.executable, "-m", "jaxwm", "train", f"--config={source}", "--workdir=run", *flags]


def main() -> None:
    """Runs jaxwm, and then each rival."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("task", choices=TARGETS)
    add("rivals", nargs="*", metavar="RIVAL", help=f"{', '.join(SBX)}; default: all")
    add("--seed", type=int, default=0)
    add("--python", type=os.path.abspath, metavar="PEER", help="without it, SBX does not run")
    add("--release", type=os.path.abspath, metavar="CHECKOUT", help="of an earlier jaxwm")
    options = parser.parse_args()
    if unknown := set(options.rivals) - set(SBX if options.python else ()):
        parser.error(f"{min(unknown)} needs --python, and must be one of {', '.join(SBX)}")
    task, seed = options.task, options.seed

    def run(name: str, command: list[str], limit: float | None, checkout: Path = ROOT) -> Finish:
        finish = until_return(TARGETS[task], command, limit, checkout)
        print(name, finish, flush=True)
        header = "task", "seed", "learner", *Finish._fields
        replace_rows("race", header, [[task, seed, name, *finish]], key_columns=3)
        return finish

    settings = {"env.name": task, "seed": seed, "eval_every": EVAL_EVERY}
    ours = train_command("tdmpc2:cpu", settings | {"evaluation.episodes": EPISODES})
    limit = 2 * run("jaxwm", ours, None).seconds
    if options.release:
        run("release", ours, None, options.release)
    script = ROOT / "benchmarks" / "baselines" / "sbx_learner.py"
    for name in (options.rivals or SBX) if options.python else ():
        arguments = options.python, script, name, task, seed, EVAL_EVERY, EPISODES
        run(name, [str(x) for x in arguments], limit)


if __name__ == "__main__":
    main()
