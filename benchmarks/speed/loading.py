"""Times the loading of a million-step D4RL file, and measures the memory that it takes.

    python -m benchmarks.speed.loading

The file is made up, with HalfCheetah's sizes.
"""

import json
import multiprocessing
import tempfile
import time
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import psutil

from jaxwm.data import rows
from jaxwm.data.config import DatasetConfig
from jaxwm.data.dataset import Dataset
from jaxwm.data.selection import Selection
from jaxwm.envs.spaces import read_spec
from jaxwm.training import memory

STEPS, STATE, ACTIONS = 1_000_000, 17, 6


def write(path: Path) -> None:
    """Episodes of 1,000 steps, compressed as D4RL's are, and without next observations."""
    rng = np.random.default_rng(0)
    table = {
        "observations": rng.random((STEPS, STATE), np.float32),
        "actions": rng.random((STEPS, ACTIONS), np.float32),
        "rewards": rng.random(STEPS, np.float32),
        "terminals": np.zeros(STEPS, bool),
        "timeouts": np.arange(STEPS) % 1000 == 999,
    }
    with h5py.File(path, "w") as file:
        for key, values in table.items():
            file.create_dataset(key, data=values, compression="gzip")


def main() -> None:
    """Loads it as a run does."""
    states, actions = (gymnasium.spaces.Box(-1, 1, (size,)) for size in (STATE, ACTIONS))
    spec = read_spec(states, actions, None)
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, so that writing does not count towards the peak.
        writer = multiprocessing.get_context("spawn").Process(
            target=write, args=[Path(folder) / "data"]
        )
        writer.start()
        writer.join()
        before, start = psutil.Process().memory_info().rss, time.perf_counter()
        blocks = Dataset(Path(folder) / "data").blocks(spec)
        Selection(blocks, rows.layout(spec), DatasetConfig(), np.random.default_rng(0))
        seconds, raw = time.perf_counter() - start, STEPS * (4 * (STATE + ACTIONS + 1) + 2)
    ratio = (memory.peak() - before) / raw
    print(json.dumps({"seconds": round(seconds, 2), "peak_memory_over_raw": round(ratio, 2)}))


if __name__ == "__main__":
    main()
