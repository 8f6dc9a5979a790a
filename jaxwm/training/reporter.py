"""Everything that a run shows: metrics, dashboards, the progress bar, pictures and the page."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from jaxwm import redaction, settings
from jaxwm.agents.report import Report
from jaxwm.envs.pool import Pool
from jaxwm.envs.spec import Observation
from jaxwm.evaluation.diagnoses import Diagnosis
from jaxwm.evaluation.evaluator import Episode, Evaluator
from jaxwm.evaluation.reports import Reports, write_episode_video, write_pictures
from jaxwm.reporting import metrics, pictures, videos
from jaxwm.reporting.console import ProgressBar, optional
from jaxwm.reporting.dashboards import (
    WANDB_ID,
    Dashboard,
    Dashboards,
    TensorBoard,
    WeightsAndBiases,
)
from jaxwm.reporting.history import History
from jaxwm.reporting.live import WINDOW_SIZE, LiveView
from jaxwm.reporting.metrics import Row
from jaxwm.reporting.outbox import Outbox
from jaxwm.reporting.page import FILE_NAME as PAGE
from jaxwm.reporting.page import mark_state, write_page
from jaxwm.reporting.profiling import Profile
from jaxwm.runs import status
from jaxwm.training.examiner import Examiner
from jaxwm.training.run import Run

_SECONDS_PER_UPLOAD = 60


class NullReporter:
    """A reporter that does nothing, for the hosts that do not lead."""

    def __init__(self) -> None:
        self.progress = ProgressBar()
        self.profile: Profile | None = None
        #: What is wrong with the run, as of its last evaluation.
        self.diagnoses: list[Diagnosis] = []

    def write(self, row: Row, step: int) -> None:
        """Logs one row everywhere."""

    def sync(self) -> int:
        """Makes sure that every row is stored, and returns the size of their file."""
        return 0

    def show_live(self, pool: Pool, observation: Observation) -> None:
        """Shows the first camera that the agent sees, or without one a rendered frame."""


class Reporter(NullReporter):
    """The leader's reporter. It forgets whatever was reported after the run's checkpoint."""

    def __init__(
        self, folder: Path, run: Run, evaluator: Evaluator, require_newest: Callable[[], None]
    ) -> None:
        super().__init__()
        config = run.config
        report = config.report
        self.evaluator = evaluator
        self.reports = Reports(run.agent, evaluator, config, run.windows, run.example_batch)
        self._examiner = Examiner(run, evaluator) if report.diagnose else None
        self._folder = folder
        self._config = config
        self._shown_settings = redaction.redacted(settings.flatten(config))
        self._require_newest = require_newest
        self._outbox = Outbox(folder, keeps=(metrics.FILE_NAME, WANDB_ID, PAGE))
        self._uploaded = time.monotonic()
        local = self._outbox.local
        self._metrics = metrics.MetricsFile(local, run.metrics_size)
        self._history = History(metrics.each_row(local) if report.page or report.diagnose else ())
        for later in pictures.steps(folder):
            if later > run.step:
                pictures.remove(folder, later)

        builders: dict[str, Callable[[], Dashboard]] = {}
        if report.tensorboard:
            builders["TensorBoard"] = functools.partial(TensorBoard, local, run.step)
        if project := report.wandb_project:
            builders["Weights & Biases"] = functools.partial(
                WeightsAndBiases, local, project, config.to_json()
            )
        self._dashboards = Dashboards(builders)
        self._live: LiveView | None = None
        self.profile = Profile(local / "profile") if report.profile else None
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._cleanup.callback(self._outbox.close)
        self._cleanup.callback(self._try_to_upload)
        self._cleanup.callback(self._dashboards.close)
        self._cleanup.enter_context(self.progress)
        if self.profile:
            self._cleanup.callback(self.profile.close)
        if self._config.report.live:
            with optional("The live view"):
                self._live = LiveView(self._folder.name)
                self._cleanup.callback(self._live.close)
        if self._config.report.page:
            with optional("report.html"):
                if not mark_state(self._outbox.local, "running"):
                    write_page(self._outbox.local, History(), self._shown_settings, None)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with optional("report.html"):
            self._require_newest()
            cause = status.cause_of(error, self._config.to_json())
            mark_state(self._outbox.local, status.state_after(error), cause)
        self._cleanup.close()

    def write(self, row: Row, step: int) -> None:
        self._metrics.write(row)
        self._history.add(row)
        self._dashboards.write(row, step)
        if time.monotonic() - self._uploaded > _SECONDS_PER_UPLOAD:
            self._try_to_upload()

    def sync(self) -> int:
        size = self._metrics.sync()
        self._require_newest()
        self._outbox.send(metrics.FILE_NAME)
        return size

    def show_live(self, pool: Pool, observation: Observation) -> None:
        live = self._live
        self._live = None  # A failure closes it for good.
        if live is not None:
            with optional("The live view"):
                images = [x for x in observation.values() if x.ndim == 3]
                frame = images[0] if images else pool.call("render", {0: WINDOW_SIZE})[0]
                self._live = live if live.show(videos.as_rgb(frame[None])[0]) else None

    def examine(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Brings `diagnoses` up to date with an evaluation, and returns further metrics of it."""
        if not self._examiner:
            return {}
        further, self.diagnoses = self._examiner.examine(episodes, self._history.latest)
        return further

    def show_evaluation(self, step: int, episodes: Sequence[Episode], of_agent: Report) -> None:
        """Writes the pictures of an evaluation, and then the page."""
        local = self._outbox.local
        report = self._config.report
        folder = pictures.folder_of(local, step)
        with optional("The pictures"):
            folder.mkdir(parents=True, exist_ok=True)
            for episode in episodes[: report.videos]:
                write_episode_video(folder, episode, report)
            write_pictures(folder, of_agent)
            for path in sorted(folder.glob("*.*")):
                self._dashboards.show(path, step)
        if report.page:
            with optional("report.html"):
                write_page(local, self._history, self._shown_settings, folder, self.diagnoses)
        self._try_to_upload()
        with optional("Removing old pictures"):
            for old in [x for x in pictures.steps(self._folder) if x <= step][: -report.keep]:
                pictures.remove(self._folder, old)
                pictures.remove(local, old)

    def _try_to_upload(self) -> None:
        self._uploaded = time.monotonic()
        with optional(f"Copying reports to {self._folder}"):
            self._require_newest()
            self._outbox.send()
