"""The time and size of each save in a run with thousands of copies of a JAX environment.

    python -m benchmarks.speed.saves [--copies 4096] [--saves 300]

The replay never fills, so that every save has more files to keep than the last.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import jaxwm
from jaxwm.runs.checkpoints import Checkpoints
from jaxwm.training.loop import Loop

GROUPS = 6


def main() -> None:
    """Prints the median of each sixth of the saves."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--copies", type=int, default=4096)
    parser.add_argument("--saves", type=int, default=300)
    options = parser.parse_args()
    steps = options.copies * options.saves
    changes = {
        "env.name": "examples.jax_env:CartPole",
        "env.count": options.copies,
        "env.workers": False,
        "env.time_limit": 500,
        **dict.fromkeys(("steps", "eval_every", "log_every", "schedule.random_steps"), steps),
        "checkpoint_every": options.copies,
        "replay.capacity": 2 * steps,
    }
    measured: list[tuple[float, int, int]] = []
    save = Loop._save
    with tempfile.TemporaryDirectory() as name:

        def timed(loop: Any) -> None:
            start = time.perf_counter()
            save(loop)
            loop._saver.wait()
            seconds, newest = time.perf_counter() - start, Checkpoints(Path(name)).all()[0].path
            size = sum(x.stat().st_size for x in newest.rglob("*") if x.is_file())
            measured.append((seconds, size, (newest / "manifest.json").stat().st_size))

        with mock.patch.object(Loop, "_save", timed):
            jaxwm.train(jaxwm.load_config("dqn:debug", changes), name)
    print("saves     seconds  checkpoint (KiB)  of which manifest (KiB)")
    for numbers in np.array_split(np.arange(len(measured)), GROUPS):
        seconds, size, manifest = np.median(np.array(measured)[numbers], 0)
        span = f"{numbers[0] + 1}-{numbers[-1] + 1}"
        print(f"{span:<9} {seconds:<8.3f} {size / 1024:<17.0f} {manifest / 1024:.0f}")


if __name__ == "__main__":
    main()
