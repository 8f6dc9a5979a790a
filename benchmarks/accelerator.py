"""Does all that needs a GPU, within a limit of time, and skips what an earlier call has finished.

    python benchmarks/accelerator.py [PART ...] [--out FILE] [--minutes 7.5] [--tiny]

The parts run one at a time, the headline first: side by side, they would disturb each other's
autotuning. A part whose library is not installed is skipped. A PART may be a name's start, such as
`graphs`. --tiny rehearses on any device, and its figures mean nothing.
"""

import argparse
import contextlib
import ctypes.util
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results/accelerator.json"

TESTS = (
    "tests/training/test_metric_accumulator.py",
    "tests/backend/test_accelerator_forms.py",
    "tests/test_contract.py::test_a_stopped_and_resumed_run_equals_the_unbroken_one[planet]",
    "tests/test_contract.py::"
    "test_evaluating_saving_and_a_replay_on_the_devices_do_not_disturb_training[planet]",
)
GRAPH_FLAGS = {
    "default": "",
    "loops": "--xla_gpu_enable_command_buffer=+WHILE,+CONVOLUTION",
    "unrolled": "--xla_gpu_enable_command_buffer=+WHILE,+CONVOLUTION "
    "--xla_gpu_command_buffer_unroll_loops=true",
    "small": "--xla_gpu_graph_min_graph_size=1",
}
_LOG_LINES = 15


class Part(NamedTuple):
    """A Python process that prints JSON objects, or else one last line."""

    arguments: Sequence[str]
    modules: Sequence[str] = ()  # What it needs, beside jaxwm.
    system_libraries: Sequence[str] = ()
    variables: Mapping[str, str] = {}
    can_be_tiny: bool = True

    def missing(self) -> list[str]:
        """What it needs and this machine lacks."""
        modules = [name for name in self.modules if not importlib.util.find_spec(name)]
        return modules + [x for x in self.system_libraries if not ctypes.util.find_library(x)]


def _race(precision: str, *flags: str) -> Part:
    return Part(("benchmarks/throughput.py", "--json", "--precision", precision, *flags), ["torch"])


def _speed(name: str, *flags: str, **options: Any) -> Part:
    return Part(("-m", f"benchmarks.speed.{name}", *flags), **options)


# In the order of their worth.
PARTS = {
    # Eager alone comes first, since torch.compile may outlast the limit.
    "headline_eager": _race("bfloat16"),
    "headline_compiled": _race("bfloat16", "--compile"),
    "busy": _speed("busy"),
    "tests": Part(("-m", "pytest", "-q", *TESTS), ["pytest", "hypothesis"], can_be_tiny=False),
    **{
        f"graphs_{name}": _speed("alone", "planet", "sac", variables={"XLA_FLAGS": flags})
        for name, flags in GRAPH_FLAGS.items()
    },
    "graphs_conditional": _speed("alone", "sac", "--conditional"),
    "renderers_egl": _speed(
        "busy", "--rate-only", system_libraries=["EGL"], variables={"MUJOCO_GL": "egl"}
    ),
    "renderers_osmesa": _speed(
        "busy", "--rate-only", system_libraries=["OSMesa"], variables={"MUJOCO_GL": "osmesa"}
    ),
    "tdmpc2_bfloat16": _race("bfloat16", "--agent", "tdmpc2", "--compile"),
    "dreamer_bfloat16": _speed("dreamer", "--precision", "bfloat16"),
    "lewm_bfloat16": _speed("lewm", "--precision", "bfloat16"),
    "seeds": _race("bfloat16", "--seeds", "8"),
    "jax_cartpole": _speed("jax_envs", "loop"),
    "playground_walker": _speed("jax_envs", "walker", modules=["mujoco_playground"]),
    "planet_float32": _race("float32", "--compile"),
    "tdmpc2_float32": _race("float32", "--agent", "tdmpc2", "--compile"),
    "dreamer_float32": _speed("dreamer", "--precision", "float32"),
}


def run(part: Part, environment: Mapping[str, str], is_tiny: bool, seconds: float) -> list[str]:
    """A part's lines of output. Raises `RuntimeError` if it fails, or outlasts `seconds`."""
    # A part's flags go after the user's, and not in their place.
    flags = " ".join(x.get("XLA_FLAGS", "") for x in (environment, part.variables)).strip()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *part.arguments, *["--tiny"] * (is_tiny and part.can_be_tiny)],
            cwd=ROOT,
            env={**environment, **part.variables, "XLA_FLAGS": flags},
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Its compilers must end with it.
        )
        try:
            cause = process.wait(seconds) and f"its status is {process.returncode}"
        except subprocess.TimeoutExpired:
            cause = "it ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        lines = log.read().splitlines()
    if cause:
        raise RuntimeError("\n".join([str(cause), *lines[-_LOG_LINES:]]))
    return lines


def describe_device() -> dict[str, str]:
    """Asked in a process of its own, so that this one holds no memory on the device."""
    code = "import jax; x = jax.devices()[0]; print(x.platform, jax.__version__, x.device_kind)"
    answer = subprocess.check_output([sys.executable, "-c", code], text=True)
    return dict(zip(("platform", "jax", "device"), answer.strip().split(" ", 2), strict=True))


def child_environment(platform: str) -> dict[str, str]:
    """The parts share one cache of compiled programs."""
    defaults = {
        "JAX_COMPILATION_CACHE_DIR": str(Path(tempfile.gettempdir()) / "jaxwm-accelerator"),
        "JAXWM_TEST_PLATFORM": "cuda" if platform == "gpu" else platform,
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    return defaults | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(paths)}


def measure(names: Sequence[str], results: dict[str, Any], options: argparse.Namespace) -> None:
    """Adds each part that finishes to `results`, and to the file."""
    environment = child_environment(results["machine"]["platform"])
    deadline = time.monotonic() + 60 * options.minutes
    for name in names:
        if (seconds := deadline - time.monotonic()) <= 0:
            return
        try:
            lines = run(PARTS[name], environment, options.tiny, seconds)
        except RuntimeError as error:
            print(f"{name} is not finished: {error}", file=sys.stderr, flush=True)
            continue
        results[name] = [json.loads(line) for line in lines if line.startswith('{"')] or lines[-1]
        options.out.write_text(json.dumps(results, indent=2) + "\n")
        print(f"{name}: {json.dumps(results[name])}", flush=True)


def main() -> None:
    """Exits with status 1 if a part is left for another call."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--out", type=Path, default=RESULTS, help="holds the finished parts")
    parser.add_argument("--minutes", type=float, default=7.5, help="the most that it takes")
    parser.add_argument("--tiny", action="store_true", help="rehearse; this needs an --out")
    options = parser.parse_args()
    for start in options.names:
        if not any(name.startswith(start) for name in PARTS):
            parser.error(f"unknown part {start}; choose from {', '.join(PARTS)}")
    if options.tiny and options.out == RESULTS:
        parser.error("a rehearsal's figures do not belong among the results; choose an --out")
    machine = describe_device() | {"sizes": "tiny" if options.tiny else "paper"}
    if machine["platform"] != "gpu" and not options.tiny:
        parser.error("JAX found no GPU; --tiny rehearses without one")
    results = json.loads(options.out.read_text()) if options.out.exists() else {"machine": machine}
    if results.get("machine") != machine:
        parser.error(f"{options.out} is of {results.get('machine')}; choose another --out")

    options.out.parent.mkdir(parents=True, exist_ok=True)
    wanted = []
    for name, part in PARTS.items():
        if name.startswith(tuple(options.names) or "") and name not in results:
            if missing := part.missing():
                print(f"{name} is skipped: it needs {', '.join(missing)}.", flush=True)
            else:
                wanted.append(name)
    measure(wanted, results, options)
    if left := [name for name in wanted if name not in results]:
        sys.exit(f"Left for another call: {', '.join(left)}")
    print(f"All is in {options.out}.")


if __name__ == "__main__":
    main()
