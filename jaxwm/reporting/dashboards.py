"""Copies metrics and pictures to TensorBoard and Weights & Biases."""

import contextlib
import importlib.util
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from jaxwm import files, redaction
from jaxwm.aliases import Json
from jaxwm.errors import UserError
from jaxwm.reporting.console import optional
from jaxwm.reporting.metrics import Row

WANDB_ID = "wandb_id"


class Dashboard(Protocol):
    """Somewhere to watch a run."""

    def write(self, row: Row, step: int) -> None:
        """Shows one row of metrics."""

    def show(self, path: Path, step: int) -> None:
        """Shows a PNG or MP4 file, if it can."""

    def close(self) -> None:
        """Sends what is pending."""


class TensorBoard:
    """Event files in the run folder."""

    def __init__(self, folder: Path, step: int) -> None:
        # The low-level writer has no thread of its own, which on a full disk would die and leave
        # the run waiting on its queue.
        with _without("torch"):
            from tensorboardX import event_file_writer, summary
            from tensorboardX.proto import event_pb2

        self._summary = summary
        self._event = event_pb2.Event
        self._writer = event_file_writer.EventsWriter(str(folder / "events"))
        # Tells TensorBoard to forget what a killed process logged after its last checkpoint.
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._add(step + 1, session_log=restart)

    def write(self, row: Row, step: int) -> None:
        scalars = [self._summary.scalar(name, x).value[0] for name, x in row.items() if "/" in name]
        self._add(step, summary=self._summary.Summary(value=scalars))

    def show(self, path: Path, step: int) -> None:
        if path.suffix == ".png":
            with Image.open(path) as file:
                image = np.asarray(file.convert("RGB"))
            self._add(step, summary=self._summary.image(path.stem, image, dataformats="HWC"))

    def close(self) -> None:
        self._writer.close()

    def _add(self, step: int, **content: object) -> None:
        self._writer.write_event(self._event(step=step, wall_time=time.time(), **content))
        self._writer.flush()


@contextlib.contextmanager
def _without(module: str) -> Iterator[None]:
    """Hides an optional module that is not loaded yet, and that would take seconds to import."""
    is_hidden = sys.modules.setdefault(module, None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules[module]


class WeightsAndBiases:
    """One W&B run per run folder. `WANDB_MODE` and `WANDB_ENTITY` work as usual."""

    def __init__(self, folder: Path, project: str, config: Mapping[str, Json]) -> None:
        self._wandb = importlib.import_module("wandb")
        id_file = folder / WANDB_ID
        if not id_file.exists():
            files.write_bytes(id_file, uuid.uuid4().hex.encode())
        # W&B would also send the command line, the script and the console, where secrets may be.
        quiet = {"x_disable_meta": True, "save_code": False, "console": "off"}
        self._run = self._wandb.init(
            project=project,
            name=folder.resolve().name,
            id=id_file.read_text(),
            resume="allow",
            reinit="create_new",  # Several seeds may share a process.
            dir=folder,
            config=redaction.redacted(config),
            settings=quiet if any(redaction.secrets_in(config)) else None,
        )
        self._run.define_metric("*", step_metric="step")

    def write(self, row: Row, step: int) -> None:
        self._run.log({**row, "step": step})

    def show(self, path: Path, step: int) -> None:
        if path.suffix == ".mp4":
            self.write({f"video/{path.stem}": self._wandb.Video(str(path), format="mp4")}, step)
        else:
            self.write({f"image/{path.stem}": self._wandb.Image(str(path))}, step)

    def close(self) -> None:
        self._run.finish()


def require_wandb() -> None:
    """Refuses to start a run that reports to W&B if the package is missing."""
    if importlib.util.find_spec("wandb") is None:
        raise UserError('report.wandb_project needs the wandb extra: pip install ".[wandb]"')


class Dashboards:
    """Several dashboards as one. One that fails is dropped with a warning."""

    def __init__(self, builders: Mapping[str, Callable[[], Dashboard]]) -> None:
        self._open: dict[str, Dashboard] = {}
        for name, build in builders.items():
            with optional(name):
                self._open[name] = build()

    def write(self, row: Row, step: int) -> None:
        self._each(lambda dashboard: dashboard.write(row, step))

    def show(self, path: Path, step: int) -> None:
        self._each(lambda dashboard: dashboard.show(path, step))

    def close(self) -> None:
        self._each(lambda dashboard: dashboard.close())

    def _each(self, call: Callable[[Dashboard], None]) -> None:
        for name in list(self._open):
            dashboard = self._open.pop(name)
            with optional(name):
                call(dashboard)
                self._open[name] = dashboard
