"""Shows how replay scales: sampling time, memory and a periodic save, at two sizes.

    python -m benchmarks.speed.replay [--rows 100000] [--json]

Rows are 64x64 frames, and the second size is ten times the first: by default 1.2 and 12.3 GB, in
memory and in a temporary folder. Each size runs in a fresh process.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil

from jaxwm.data import chunks
from jaxwm.data.replay import Replay
from jaxwm.data.rows import blank, layout
from jaxwm.envs.spaces import read_spec
from jaxwm.runs.checkpoints import Checkpoints
from jaxwm.training import memory

ROWS_PER_SAVE = 6250  # PlaNet's 25,000 steps between checkpoints, at action repeat 4.
ROWS_PER_INSERT = 250


def measure(capacity: int) -> dict[str, float]:
    """Fills a replay, saves it, and then times batches of 50 x 50 and saves of new rows."""
    frame, rng = (64, 64, 3), np.random.default_rng(0)
    spec = read_spec(
        gymnasium.spaces.Box(0, 255, frame, np.uint8), gymnasium.spaces.Box(-1, 1, (6,)), None
    )
    frames = {"image": rng.integers(256, size=(ROWS_PER_INSERT, *frame), dtype=np.uint8)}
    rows = blank(layout(spec), ROWS_PER_INSERT)._replace(observation=frames)
    replay = Replay(layout(spec), capacity, 1)
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(Path(folder))

        def insert_and_save(count: int) -> float:
            for _ in range(count // ROWS_PER_INSERT):
                replay.extend(0, rows)
            start = time.perf_counter()
            listed = [chunk for newest in checkpoints.all()[:1] for chunk in newest.chunks()]
            earlier = chunks.files_of(checkpoints.replay_folder, listed)
            kept, new = chunks.divide(replay, earlier, range(1))
            for file in new:
                checkpoints.save_rows(file, chunks.read(replay, file))
            manifest = {"eval_return": None, "chunks": [x.entries[0].to_json() for x in kept + new]}
            checkpoints.save(int(replay.written[0]), {"x": np.zeros(1)}, manifest)
            checkpoints.prune(keep=2)
            return time.perf_counter() - start

        def sample() -> float:
            start = time.perf_counter()
            replay.gather(replay.sample([rng], 50, 50))
            return time.perf_counter() - start

        insert_and_save(0)  # Imports orbax, which is not the replay's memory.
        before = psutil.Process().memory_info().rss
        insert_and_save(capacity)
        sample_seconds = statistics.median(sample() for _ in range(100))
        save_seconds = statistics.median(insert_and_save(ROWS_PER_SAVE) for _ in range(9))
    return {
        "rows": capacity,
        "sample_ms": round(1000 * sample_seconds, 2),
        "peak_memory_over_raw": round((memory.peak() - before) / (capacity * replay.row_bytes), 3),
        "save_seconds": round(save_seconds, 3),
    }


def main() -> None:
    """Prints one line per size."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=100_000, help="the smaller size")
    parser.add_argument("--json", action="store_true", help="print one JSON list")
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        results = list(pool.map(measure, (options.rows, 10 * options.rows)))
    lines = ("  ".join(f"{name} {value}" for name, value in row.items()) for row in results)
    print(json.dumps(results) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
