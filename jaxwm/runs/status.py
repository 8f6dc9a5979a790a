"""Whether a run is running, has finished, was stopped or has failed."""

import contextlib
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from jaxwm import files, redaction
from jaxwm.aliases import Json
from jaxwm.errors import Interrupted, UserError, summarise
from jaxwm.reporting.console import optional

State = Literal["running", "finished", "stopped", "failed"]

FILE_NAME = ".status.json"
_SECONDS_PER_BEAT = 20
# A run on another machine counts as killed once it has been silent for this long.
_SILENT_SECONDS = 15 * 60
# The start of a process is computed from the clock, which may have been adjusted since.
_CLOCK_SLACK_SECONDS = 10


class Status(NamedTuple):
    """One line of `jaxwm status`. Steps are in the budget's unit."""

    run: str
    state: State
    step: int
    budget: int
    error: str | None = None
    diagnoses: Sequence[str] = ()  # What looked wrong when it finished.


def state_after(error: BaseException | None) -> State:
    """The state of a run that has ended with this error, or with none."""
    if error is None:
        return "finished"
    return "stopped" if isinstance(error, Interrupted | KeyboardInterrupt) else "failed"


def cause_of(error: BaseException | None, settings: Json) -> str | None:
    """One line on why a run has failed, if it has, without the credentials of its settings."""
    if error is None or state_after(error) != "failed":
        return None
    cause = str(error) if isinstance(error, UserError) else summarise(error)
    return redaction.scrubbed(cause, settings)


class Heartbeat:
    """Keeps a run's status file current, from `start` on."""

    def __init__(self, folder: Path, budget: int) -> None:
        self._path = folder / FILE_NAME
        self._budget = budget
        self._step = 0
        self._written: float | None = None
        self.diagnoses: Sequence[str] = ()

    def start(self, step: int) -> None:
        """Says that this process is running it."""
        self._step = step
        self._write("running")

    def beat(self, step: int) -> None:
        """Notes the run's progress, and now and then writes it down."""
        self._step = step
        if self._written is not None and time.monotonic() - self._written > _SECONDS_PER_BEAT:
            self._write("running")

    def end(self, error: BaseException | None, settings: Json) -> None:
        """Says how the run has ended, if it has started and no other process has taken over."""
        if self._written is not None:
            with optional("Writing the run's status"):
                if files.read_json(self._path)["process"][:2] == _this_process()[:2]:
                    self._write(state_after(error), cause_of(error, settings))

    def _write(self, state: State, error: str | None = None) -> None:
        self._written = time.monotonic()
        content: dict[str, Json] = {
            "state": state,
            "step": self._step,
            "budget": self._budget,
            "error": error,
        }
        content["diagnoses"] = list(self.diagnoses)
        with optional("Writing the run's status"):
            files.write_json(
                self._path, content | {"time": time.time(), "process": _this_process()}
            )


def read(folder: Path) -> Status:
    """The status of a run folder. One that was killed has stopped, since it can resume."""
    with contextlib.suppress(UserError, LookupError, TypeError, ValueError):
        content = files.read_json(folder / FILE_NAME)
        if content["state"] != "running" or _is_alive(content):
            state, step, budget, error = (content[x] for x in ("state", "step", "budget", "error"))
            diagnoses = content.get("diagnoses", ())
            return Status(str(folder), state, int(step), int(budget), error, diagnoses)
    try:
        return _from_checkpoints(folder)
    except UserError as error:
        return Status(str(folder), "failed", 0, 0, str(error))


def _from_checkpoints(folder: Path) -> Status:
    """For a run that was killed, or whose status file is missing or damaged."""
    from jaxwm.runs.checkpoints import Checkpoints  # It imports JAX, which takes seconds.

    config = files.read_json(folder / "config.json")
    budget = config.get("steps") or config.get("updates", 0)
    saved = Checkpoints(folder).all()
    step = saved[0].step if saved else 0
    has_finished = saved and step >= budget and saved[0].manifest().get("eval_return") is not None
    return Status(str(folder), "finished" if has_finished else "stopped", step, budget)


def _this_process() -> list[Json]:
    process = psutil.Process()
    return [socket.gethostname(), process.pid, process.create_time()]


def _is_alive(content: Json) -> bool:
    host, number, started = content["process"]
    if host != socket.gethostname():
        return time.time() - content["time"] < _SILENT_SECONDS
    try:
        process = psutil.Process(number)
        is_same = abs(process.create_time() - started) < _CLOCK_SLACK_SECONDS
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def runs_in(path: Path, depth: int = 2) -> list[Path]:
    """The run at `path`, or those inside it, such as the seeds that `--seeds` wrote."""
    if (path / "config.json").is_file():
        return [path]
    inside = [child for child in files.children(path) if child.is_dir()] if depth else []
    return [run for child in inside for run in runs_in(child, depth - 1)]
