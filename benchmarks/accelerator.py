"""Does all that needs a GPU, within a limit of time, and skips what an earlier call has finished.

    python benchmarks/accelerator.py [PART ...] [--out FILE] [--minutes 7.5] [--tiny]

It needs the `bench`, `dev` and `playground` extras. Each part is a process. They compile side by
side, and then wait to be timed one at a time. --tiny rehearses on any device, and its figures mean
nothing.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
# As a script, it would not find the package that it is in.
sys.path.insert(0, str(ROOT))

from benchmarks.speed.timing import READY  # noqa: E402

RESULTS = ROOT / "benchmarks/results/accelerator.json"

TESTS = (
    "tests/training/test_ledger.py",
    "tests/maths/test_accelerator_forms.py",
    "tests/test_contract.py::test_a_stopped_and_resumed_run_equals_the_unbroken_one[planet]",
    "tests/test_contract.py::"
    "test_evaluating_saving_and_a_replay_on_the_devices_do_not_disturb_training[planet]",
)
_THROUGHPUT = ("benchmarks/throughput.py", "--json", "--precision")
# Python's arguments for each part that is timed.
TIMED = {
    "eager_bfloat16": (*_THROUGHPUT, "bfloat16"),
    "busy": ("-m", "benchmarks.speed.busy"),
    "eager_float32": (*_THROUGHPUT, "float32"),
    "seeds": (*_THROUGHPUT, "bfloat16", "--seeds", "8"),
    "compiled_bfloat16": (*_THROUGHPUT, "bfloat16", "--compile"),
    "compiled_float32": (*_THROUGHPUT, "float32", "--compile"),
    "tdmpc2_bfloat16": (*_THROUGHPUT, "bfloat16", "--agent", "tdmpc2", "--compile"),
    "tdmpc2_float32": (*_THROUGHPUT, "float32", "--agent", "tdmpc2", "--compile"),
    "dreamer_bfloat16": ("-m", "benchmarks.speed.dreamer", "--precision", "bfloat16"),
    "dreamer_float32": ("-m", "benchmarks.speed.dreamer", "--precision", "float32"),
    "jax_cartpole": ("-m", "benchmarks.speed.jax_envs", "loop"),
    "playground_walker": ("-m", "benchmarks.speed.jax_envs", "walker"),
}
PARTS = ("tests", *TIMED)

_COMPILING_SHARE = 0.75
_POLL_SECONDS = 0.05
_LOG_LINES = 15


class Part:
    """A Python process, whose output goes to a file."""

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self._log = log
        with log.open("w") as file:
            self._process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Its compilers and workers must end with it.
            )

    def settle(self, deadline: float) -> None:
        """Waits until it has ended or awaits its turn, and kills it if that is too late."""
        while self._process.poll() is None and READY not in self._lines():
            if time.monotonic() > deadline:
                self.kill()
            time.sleep(_POLL_SECONDS)

    def finish(self, deadline: float) -> list[str]:
        """Gives it its turn, and returns its output. Raises `RuntimeError` if it fails."""
        assert self._process.stdin
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(deadline - time.monotonic())
        self.kill()
        if status := self._process.returncode:
            cause = "it ran out of time" if status == -signal.SIGKILL else f"its status is {status}"
            raise RuntimeError("\n".join([cause, *self._lines()[-_LOG_LINES:]]))
        return self._lines()

    def kill(self) -> None:
        """Ends it, unless it has ended."""
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _lines(self) -> list[str]:
        return self._log.read_text(errors="replace").splitlines()


def describe_device() -> dict[str, str]:
    """Asked in a process of its own, so that this one holds no memory on the device."""
    code = "import jax; x = jax.devices()[0]; print(x.platform, jax.__version__, x.device_kind)"
    answer = subprocess.check_output([sys.executable, "-c", code], text=True)
    return dict(zip(("platform", "jax", "device"), answer.strip().split(" ", 2), strict=True))


def child_environment(platform: str) -> dict[str, str]:
    """The parts share the device, and one cache of compiled programs."""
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
    flags = ["--wait", "--tiny"] if options.tiny else ["--wait"]
    start = time.monotonic()
    seconds = 60 * options.minutes
    with tempfile.TemporaryDirectory() as logs, contextlib.ExitStack() as stack:
        parts = {}
        for name in names:
            arguments = [*TIMED[name], *flags] if name in TIMED else ["-m", "pytest", "-q", *TESTS]
            parts[name] = Part(arguments, environment, Path(logs) / name)
            stack.callback(parts[name].kill)
        for part in parts.values():
            part.settle(start + _COMPILING_SHARE * seconds)
        for name, part in parts.items():
            try:
                lines = part.finish(start + seconds)
            except RuntimeError as error:
                print(f"{name} is not finished: {error}", file=sys.stderr, flush=True)
                continue
            objects = [json.loads(line) for line in lines if line.startswith('{"')]
            results[name] = objects if name in TIMED else lines[-1]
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
    if unknown := set(options.names) - set(PARTS):
        parser.error(f"unknown part {min(unknown)}; choose from {', '.join(PARTS)}")
    if options.tiny and options.out == RESULTS:
        parser.error("a rehearsal's figures do not belong among the results; choose an --out")
    machine = describe_device() | {"sizes": "tiny" if options.tiny else "paper"}
    if machine["platform"] != "gpu" and not options.tiny:
        parser.error("JAX found no GPU; --tiny rehearses without one")
    results = json.loads(options.out.read_text()) if options.out.exists() else {"machine": machine}
    if results.get("machine") != machine:
        parser.error(f"{options.out} is of {results.get('machine')}; choose another --out")

    options.out.parent.mkdir(parents=True, exist_ok=True)
    wanted = [name for name in options.names or PARTS if name not in results]
    measure(wanted, results, options)
    if left := [name for name in wanted if name not in results]:
        sys.exit(f"Left for another call: {', '.join(left)}")
    print(f"All is in {options.out}.")


if __name__ == "__main__":
    main()
