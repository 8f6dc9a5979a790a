"""Where a run is watched: TensorBoard, Weights & Biases, a window, or a bucket."""

import contextlib
import importlib
import importlib.util
import logging
import os
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from jaxwm import files, redaction
from jaxwm.aliases import Json
from jaxwm.errors import UserError
from jaxwm.reporting.console import optional
from jaxwm.reporting.metrics import Row

log = logging.getLogger(__name__)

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


# A window that shows frames as they are collected.

WINDOW_SIZE = 256


class LiveView:
    """A pygame window, which needs a display. Closing it leaves training running."""

    def __init__(self, title: str) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        # An accelerated window would take the OpenGL context away from MuJoCo.
        os.environ.setdefault("SDL_FRAMEBUFFER_ACCELERATION", "0")
        self._pygame = pygame = importlib.import_module("pygame")
        pygame.display.init()
        driver = pygame.display.get_driver()
        if driver in ("dummy", "offscreen") and "SDL_VIDEODRIVER" not in os.environ:
            raise OSError("there is no display")
        self._window = pygame.display.set_mode((WINDOW_SIZE, WINDOW_SIZE))
        pygame.display.set_caption(title)

    def show(self, frame: np.ndarray) -> bool:
        """Draws uint8 [H, W, 3], and says whether the window is still open."""
        pygame = self._pygame
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            self.close()
            return False
        surface = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        self._window.blit(pygame.transform.scale(surface, self._window.get_size()), (0, 0))
        pygame.display.flip()
        return True

    def close(self) -> None:
        """Closes the window."""
        self._pygame.display.quit()


# A local folder for reports, whose writers append to files and start programs.


class Outbox:
    """Where reports go: `local` is the run folder, or a scratch folder copied to its bucket."""

    def __init__(self, folder: Path, keeps: Iterable[str]) -> None:
        """The files that it `keeps` are carried on from an earlier process."""
        self._folder = folder
        self._is_copy = not files.is_local(folder)
        self.local = Path(tempfile.mkdtemp()) / folder.name if self._is_copy else folder
        self._sent: dict[Path, tuple[int, int]] = {}
        if self._is_copy:
            self.local.mkdir()
            for name in keeps:
                if (folder / name).exists():
                    (self.local / name).write_bytes((folder / name).read_bytes())

    def send(self, pattern: str = "*") -> None:
        """Copies the matching files that have changed. W&B sends its own."""
        for path in self.local.rglob(pattern) if self._is_copy else ():
            name = path.relative_to(self.local)
            if name.parts[0] == "wandb" or not path.is_file():
                continue
            if self._sent.get(name) != (stamp := (path.stat().st_size, path.stat().st_mtime_ns)):
                files.write_bytes(self._folder / name, path.read_bytes())
                self._sent[name] = stamp

    def close(self) -> None:
        """Deletes the scratch folder."""
        if self._is_copy:
            shutil.rmtree(self.local.parent, ignore_errors=True)
