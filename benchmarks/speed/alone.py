"""Times updates and decisions as a GPU gets them, with no rival: to compare XLA's flags.

python -m benchmarks.speed.alone planet|sac ... [--conditional] [--tiny]
"""

import argparse
import contextlib
import json
import os
from typing import Any
from unittest import mock

import jax

import jaxwm
from benchmarks.speed.timing import compare
from benchmarks.speed.workload import CALLS, ROWS, TINY, jaxwm_work, random_replay, spec_of
from jaxwm.parallel.devices import Devices

REHEARSALS: dict[str, dict[str, Any]] = {"planet": TINY, "sac": {"schedule.batch_size": 2}}


def measure(preset: str, is_tiny: bool) -> dict[str, float]:
    """The median seconds of an update and of a decision."""
    config = jaxwm.load_config(preset, REHEARSALS[preset] if is_tiny else {}).arranged(True)
    # Whole calls of SAC's eight updates.
    calls = 8 * CALLS[jax.default_backend()]
    replay = random_replay(spec_of(config), ROWS)
    result: dict[str, float] = {}
    for name, call in jaxwm_work(config, replay, Devices(jax.devices()[:1]), calls).items():
        result |= compare(name, call, {}, repeats=3, units=calls)
    return result


def main() -> None:
    """Prints one JSON object for each preset."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("presets", nargs="+", choices=REHEARSALS)
    add("--conditional", action="store_true", help="skip a delayed step with lax.cond on a GPU too")
    add("--tiny", action="store_true", help="rehearse at sizes that say nothing about speed")
    options = parser.parse_args()
    setting = {"flags": os.environ.get("XLA_FLAGS", ""), "conditional": options.conditional}
    with_cond = mock.patch("jaxwm.backend.control_flow.runs_both_sides", lambda: False)
    with with_cond if options.conditional else contextlib.nullcontext():
        for preset in options.presets:
            result = {"preset": preset} | setting | measure(preset, options.tiny)
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
