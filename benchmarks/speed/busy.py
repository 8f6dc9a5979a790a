"""Trains `planet:accelerator` briefly on dm_control, and prints how busy the device was.

    python -m benchmarks.speed.busy [--tiny] [--wait]

The share is of a three-second trace after the first updates, in which any kernel or copy runs.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import jax

import jaxwm
from benchmarks.speed.timing import wait_for_turn
from benchmarks.speed.workload import TINY
from jaxwm.reporting.metrics import read_metrics

BRIEF = {
    "steps": 16_000,
    "log_every": 4000,
    "evaluation.envs": 1,
    "evaluation.episodes": 1,
    "evaluation.max_steps": 4,
    "report.episodes": 0,
    "report.page": False,
    "report.profile": True,
}
REHEARSAL = TINY | {
    "device": "any",
    "steps": 800,
    "log_every": 200,
    "env.count": 2,
    "env.rendering": "fast",
    "replay.capacity": 1000,
    "replay.on_device": True,
    "schedule.random_steps": 200,
}
# The trace's first ticks may still compile a small program.
_SKIPPED_SHARE = 1 / 3


def covered_share(spans: Iterable[tuple[float, float]]) -> float:
    """How much of the time from the first start to the last end lies in a span, but for a third."""
    ordered = sorted(spans)
    first, last = ordered[0][0], max(end for _, end in ordered)
    begin = reached = first + _SKIPPED_SHARE * (last - first)
    covered = 0.0
    for start, end in ordered:
        covered += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return covered / (last - begin)


def device_spans(trace: Path) -> list[tuple[float, float]]:
    """When the first device worked. A CPU has no timeline of its own, so there XLA's ops count."""
    planes = {plane.name: plane for plane in jax.profiler.ProfileData.from_file(str(trace)).planes}
    platform = jax.default_backend()
    plane = planes["/host:CPU" if platform == "cpu" else f"/device:{platform.upper()}:0"]
    # On a GPU, lines other than streams sum up whole programs, with the gaps between their kernels.
    lines = [line for line in plane.lines if platform != "gpu" or line.name.startswith("Stream")]
    events = [event for line in lines for event in line.events]
    if platform == "cpu":
        events = [event for event in events if "hlo_op" in dict(event.stats)]
    return [(event.start_ns, event.start_ns + event.duration_ns) for event in events]


def main() -> None:
    """Prints one JSON object: the share, the steps a second, and where the host's time went."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tiny", action="store_true", help="rehearse on any device")
    parser.add_argument(
        "--wait", action="store_true", help="compile, then wait for the input to close"
    )
    options = parser.parse_args()
    config = jaxwm.load_config("planet:accelerator", BRIEF | (REHEARSAL if options.tiny else {}))
    with tempfile.TemporaryDirectory() as scratch:
        if options.wait:
            one_tick = config.env.count * config.env.action_repeat
            short = {"steps": config.schedule.random_steps + one_tick, "report.profile": False}
            jaxwm.train(config.override(short), Path(scratch) / "compiling")
            wait_for_turn()
        with contextlib.redirect_stdout(sys.stderr):
            folder = jaxwm.train(config, Path(scratch) / "timed")
        share = covered_share(device_spans(next(folder.glob("profile/**/*.xplane.pb"))))
        *_, before, last = (row for row in read_metrics(folder) if "time/env" in row)
    rate = (last["env_steps"] - before["env_steps"]) / (last["seconds"] - before["seconds"])
    result = {"busy_share": round(share, 3), "steps_per_second": round(rate)}
    print(json.dumps(result | {k: x for k, x in last.items() if k.startswith("time_share/")}))


if __name__ == "__main__":
    main()
