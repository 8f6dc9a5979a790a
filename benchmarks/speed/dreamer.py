"""Times DreamerV3's update at size 1M, alone or in turns with TorchRL's.

    python -m benchmarks.speed.dreamer [--precision float32|bfloat16] [--tiny]

Our update includes drawing its batch from the replay. `benchmarks/peers.py dreamer` adds TorchRL.
"""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

import jax
from gymnasium.spaces import Box

import jaxwm
from benchmarks.speed import timing
from benchmarks.speed.workload import random_replay, updates
from jaxwm.envs.spaces import read_spec
from jaxwm.parallel.devices import Devices
from jaxwm.parallel.process import run_cpu_calls_in_place

PEER = Path(__file__).parents[1] / "baselines/torchrl_dreamer.py"
WALKER = read_spec(Box(-1, 1, (24,)), Box(-1, 1, (6,)), None)
ROWS = 20_000
# Updates in a turn. On a GPU, they queue up behind one another, as in training.
CALLS = {"cpu": 2, "gpu": 20, "tpu": 20}


def our_updates(config: jaxwm.Config, calls: int) -> timing.Call:
    """Makes `calls` updates, and waits for the last."""
    run_cpu_calls_in_place()
    replay = random_replay(WALKER, ROWS, config.agent.build(WALKER).stored_extras)
    return updates(config, WALKER, replay, Devices(jax.devices()[:1]), calls)


def race(python: str, repeats: int) -> dict[str, Any]:
    """Both sides' seconds for an update in float32. `python` is an interpreter with TorchRL."""
    calls = CALLS[jax.default_backend()]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, PEER], **pipes) as peer:

        def answer() -> dict[str, Any]:
            for line in peer.stdout or ():
                if line.startswith('{"'):
                    return json.loads(line)
            raise SystemExit(
                f"{PEER.name} has failed under {python}; its first lines say its needs"
            )

        def their_updates() -> None:
            print(calls, file=peer.stdin, flush=True)
            answer()

        built = answer()
        ours = our_updates(jaxwm.load_config("dreamer"), calls)
        times = timing.compare("update", ours, {"torchrl": their_updates}, repeats, calls)
    return _machine() | built | times


def _machine() -> dict[str, str]:
    return {"device": jax.devices()[0].device_kind, "jax": jax.__version__}


def main() -> None:
    """Prints the median seconds of our update, as one JSON object."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--precision", choices=("float32", "bfloat16"), default="float32")
    add("--tiny", action="store_true", help="rehearse at sizes that say nothing about speed")
    options = parser.parse_args()
    preset = "dreamer:debug" if options.tiny else "dreamer"
    calls = CALLS[jax.default_backend()]
    ours = our_updates(jaxwm.load_config(preset, {"agent.precision": options.precision}), calls)
    times = timing.compare("update", ours, {}, repeats=9, units=calls)
    print(json.dumps(_machine() | {"precision": options.precision} | times))


if __name__ == "__main__":
    main()
