"""`jaxwm sweep`: a run for each config, task and seed, here in turn or as jobs of Slurm."""

import hashlib
import itertools
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxwm import files
from jaxwm.errors import Interrupted, RunError, UserError
from jaxwm.runs import resuming, run_folder, status
from jaxwm.runs.config import Config
from jaxwm.runs.config_files import load_config

MAX_RUNS = 10_000
# Runs its arguments, and before the time limit stops them and puts the job back into the queue.
_SLURM_JOB = Path(__file__).with_name("slurm_job.sh")
_STOPPING = signal.SIGINT, signal.SIGTERM


class GridPoint(NamedTuple):
    """One run of the grid."""

    folder: Path
    command: list[str]
    reason_to_skip: str | None


def grid(
    configs: Sequence[str],
    tasks: Sequence[str],
    seeds: Sequence[int],
    overrides: Mapping[str, str],
    workdir: Path | None,
) -> list[GridPoint]:
    """Every run, with its settings checked. All of one seed come first, so that curves do too."""
    for key, flag, is_given in (("seed", "--seeds", True), ("env.name", "--tasks", tasks)):
        if is_given and key in overrides:
            raise UserError(f"--config.{key} would do nothing; use {flag}")
    if (count := len(configs) * max(len(tasks), 1) * len(seeds)) > MAX_RUNS:
        raise UserError(f"a sweep has at most {MAX_RUNS:,} runs, not {count:,}")
    cells: dict[Path, GridPoint] = {}
    for seed, task, source in itertools.product(seeds, tasks or [""], configs):
        changes = {**overrides, **({"env.name": task} if task else {}), "seed": str(seed)}
        config = load_config(source, changes)
        folder = run_folder.default_folder(config, workdir)
        if folder in cells:
            raise UserError(f"two runs would share {folder}; list each config, task and seed once")
        flags = [f"--config.{key}={value}" for key, value in changes.items()]
        command = [sys.executable, "-m", "jaxwm", "train", f"--config={source}", *flags]
        command.append(f"--workdir={files.place_of(str(folder))}")
        cells[folder] = GridPoint(folder, command, _reason_to_skip(folder, config))
    return list(cells.values())


def _reason_to_skip(folder: Path, config: Config) -> str | None:
    """Whether its run is finished or running. A folder that holds another run is refused."""
    config, stored_spec = resuming.settle(folder, config)
    if not stored_spec:
        return None
    found = status.read(folder)
    is_short = found.step < (config.steps or config.updates)
    is_finished = found.state == "finished" and not is_short
    return found.state if is_finished or found.state == "running" else None


def for_slurm(cell: GridPoint, options: str) -> list[str]:
    """The command that submits a run. A job waits for any earlier one with the same folder."""
    digest = hashlib.sha256(files.place_of(str(cell.folder)).encode()).hexdigest()[:8]
    own = [f"--job-name={cell.folder.name}-{digest}", "--dependency=singleton"]
    own += ["--requeue", "--open-mode=append", "--signal=B:USR1@180"]
    try:
        return ["sbatch", *own, *shlex.split(options), str(_SLURM_JOB), *cell.command]
    except ValueError as error:
        raise UserError(f"cannot read the options of --slurm: {error}") from error


def run(cells: Sequence[GridPoint], slurm: str | None, is_dry: bool) -> None:
    """Trains or submits those that are left. One that fails does not stop the others."""
    if slurm is not None and not (is_dry or shutil.which("sbatch")):
        raise UserError("--slurm needs sbatch, which is not on the PATH")
    failed = []
    for number, cell in enumerate(cells, 1):
        command = cell.command if slurm is None else for_slurm(cell, slurm)
        skipping = f" is {cell.reason_to_skip}" if cell.reason_to_skip else ""
        print(f"[{number}/{len(cells)}] {cell.folder}{skipping}", file=sys.stderr, flush=True)
        if skipping:
            continue
        if is_dry:
            print(shlex.join(command))
        elif _exit_status(command):
            failed.append(str(cell.folder))
    if failed:
        raise RunError(f"{len(failed)} of {len(cells)} runs failed: {', '.join(failed)}")


def _exit_status(command: Sequence[str]) -> int:
    """Runs a command. A signal to either process lets the run save, and ends the sweep."""
    received: list[int] = []
    # In a session of its own, it gets Ctrl-C only once. A second one would end it before its save.
    with subprocess.Popen(command, start_new_session=True) as process:

        def pass_on(number: int, _: object) -> None:
            received.append(number)
            process.send_signal(signal.SIGTERM if number == signal.SIGHUP else number)

        earlier = {x: signal.getsignal(x) for x in (*_STOPPING, signal.SIGHUP)}
        for number in (x for x, handler in earlier.items() if handler != signal.SIG_IGN):
            signal.signal(number, pass_on)
        try:
            code = process.wait()
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)
    received += [x for x in _STOPPING if code in (128 + x, -x)]
    if received:
        raise Interrupted(received[0])
    return code
