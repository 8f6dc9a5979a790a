"""Everything that a run shows: metrics, dashboards, the progress bar, pictures and the page."""

import abc
import contextlib
import functools
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from jaxwm import redaction, settings
from jaxwm.aliases import PyTree
from jaxwm.backend.platforms import jit
from jaxwm.data.draws import Draw
from jaxwm.envs.pool import Pool
from jaxwm.envs.spec import Observation
from jaxwm.evaluation import diagnoses
from jaxwm.evaluation.diagnoses import Diagnosis, Evidence, diagnose
from jaxwm.evaluation.evaluator import Episode, Evaluator, summarise
from jaxwm.evaluation.reports import Reports, metrics_of, write_episode_video, write_pictures
from jaxwm.reporting import figures, metrics, videos
from jaxwm.reporting.console import ProgressBar, goal_summary, optional, spelt
from jaxwm.reporting.dashboards import (
    WANDB_ID,
    WINDOW_SIZE,
    Dashboard,
    Dashboards,
    LiveView,
    Outbox,
    TensorBoard,
    WeightsAndBiases,
)
from jaxwm.reporting.metrics import History, Row
from jaxwm.reporting.page import FILE_NAME as PAGE
from jaxwm.reporting.page import mark_state, write_page
from jaxwm.reporting.timing import Profile
from jaxwm.runs import random_streams, status
from jaxwm.runs.random_streams import Purpose
from jaxwm.training.run import Run

_SECONDS_PER_UPLOAD = 60


class Result(NamedTuple):
    """What an evaluation has found."""

    score: float  # The higher the better.
    row: dict[str, float]
    summary: str  # For the console.
    draw: Callable[[Path], None]  # Writes its pictures into a folder.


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

    def conclude(self) -> None:
        """Says what is left to say, once the budget is spent."""


class Reporter(NullReporter, abc.ABC):
    """The leader's reporter. It forgets whatever was reported after the run's checkpoint."""

    def __init__(self, folder: Path, run: Run, require_newest: Callable[[], None]) -> None:
        super().__init__()
        config = run.config
        report = config.report
        self._run = run
        self._folder = folder
        self._config = config
        self._shown_settings = redaction.redacted(settings.flatten(config))
        self._require_newest = require_newest
        self._outbox = Outbox(folder, keeps=(metrics.FILE_NAME, WANDB_ID, PAGE))
        self._uploaded = time.monotonic()
        local = self._outbox.local
        self._metrics = metrics.MetricsFile(local, run.metrics_size)
        self._history = History(metrics.each_row(local) if report.page or report.diagnose else ())
        for later in figures.picture_steps(folder):
            if later > run.step:
                figures.remove_pictures(folder, later)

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

    @abc.abstractmethod
    def evaluate(self, policy: Callable[[], PyTree], check: Callable[[], None]) -> Result:
        """Scores the present weights. It calls `check` wherever the run may stop."""

    def show_evaluation(self, step: int, result: Result) -> None:
        """Writes the pictures of an evaluation, and then the page."""
        local = self._outbox.local
        report = self._config.report
        folder = figures.picture_folder(local, step)
        with optional("The pictures"):
            folder.mkdir(parents=True, exist_ok=True)
            result.draw(folder)
            for path in sorted(folder.glob("*.*")):
                self._dashboards.show(path, step)
        self._write_page(folder)
        self._try_to_upload()
        with optional("Removing old pictures"):
            for old in [x for x in figures.picture_steps(self._folder) if x <= step][
                : -report.keep
            ]:
                figures.remove_pictures(self._folder, old)
                figures.remove_pictures(local, old)

    def _notes(self) -> list[str]:
        """Sentences for the page, below its result."""
        return []

    def _write_page(self, pictures: Path) -> None:
        if self._config.report.page:
            with optional("report.html"):
                shown = self._history, self._shown_settings, pictures, self.diagnoses, self._notes()
                write_page(self._outbox.local, *shown)

    def _try_to_upload(self) -> None:
        self._uploaded = time.monotonic()
        with optional(f"Copying reports to {self._folder}"):
            self._require_newest()
            self._outbox.send()


class EpisodeReporter(Reporter):
    """The reporter of a run that is scored in an environment."""

    def __init__(
        self, folder: Path, run: Run, require_newest: Callable[[], None], evaluator: Evaluator
    ) -> None:
        super().__init__(folder, run, require_newest)
        self._evaluator = evaluator
        self._reports = Reports(run.agent, evaluator, run.config, run.windows, run.example_batch)
        self._examiner = Examiner(run, evaluator) if run.config.report.diagnose else None

    def evaluate(self, policy: Callable[[], PyTree], check: Callable[[], None]) -> Result:
        run, evaluator, config = self._run, self._evaluator, self._config
        count, scores = config.evaluation.episodes, run.agent.scores_episodes
        evaluator.physics_errors = 0
        evaluator.on_decision = check
        recorded = sys.maxsize if scores else self._reports.shown
        ended = evaluator.run(policy(), count, recorded, config.report.videos)
        episodes = sorted(ended, key=lambda episode: episode.number)
        row = summarise([episode.stats for episode in episodes], config.env)
        row |= evaluator.further_scores(policy(), count, episodes)
        report = self._reports.of(run.devices.one_copy(run.learner.state), episodes, scores)
        if self._examiner:
            further, self.diagnoses = self._examiner.examine(episodes, self._history.latest)
            row |= further
        row |= metrics_of(report) | {"eval/physics_errors": evaluator.physics_errors}

        def draw(folder: Path) -> None:
            for episode in episodes[: config.report.videos]:
                write_episode_video(folder, episode, config.report)
            write_pictures(folder, report)

        mean = row["eval/return"]
        summary = f"evaluation return {spelt(mean)} over {len(episodes)} episodes."
        if config.agent.takes_goals:
            summary = f"over {len(episodes)} episodes, it {goal_summary(row)}"
        return Result(mean, row, summary, draw)


# Measures what a diagnosis needs: random actions' return, the rewards, the model's error.

# Early in a run, much would look wrong that only needs time.
_EARLIEST_SHARE = 0.5
_WINDOWS = 128
_WINDOWS_OF_FRAMES = 16


class Examiner:
    """Examines a run at its evaluations. Nothing that it does changes what is learned."""

    def __init__(self, run: Run, evaluator: Evaluator) -> None:
        self._run = run
        self._evaluator = evaluator
        self._predictor = predictor = run.agent.predictor()
        if predictor and diagnoses.can_be_checked(predictor, run.pool.spec):
            check = functools.partial(diagnoses.relative_model_error, predictor, run.pool.spec)
            self._check_model = jit(check, quick=True)
        else:
            self._predictor = None

    def examine(
        self, episodes: Sequence[Episode], latest: Mapping[str, float]
    ) -> tuple[dict[str, float], list[Diagnosis]]:
        """Further metrics of an evaluation, and what is wrong. `latest` has the run's metrics."""
        run, config = self._run, self._run.config
        random_returns = self._random_returns(len(episodes))
        metrics = {"eval/random_return": float(np.mean(random_returns))} if random_returns else {}
        if run.step < _EARLIEST_SHARE * (config.steps or config.updates):
            return metrics, []
        if (model_error := self._model_error()) is not None:
            metrics["eval/relative_model_error"] = model_error
        decisions = [episode.stats.decisions for episode in episodes]
        at_bounds = sum(episode.at_bounds for episode in episodes) / max(sum(decisions), 1)
        rewards, terminates = self._rewards()
        values = (latest.get(name) for name in ("critic/value", "critic/target"))
        is_of_task = config.agent.learns_from_rewards
        evidence = Evidence(
            returns=[episode.stats.reward for episode in episodes],
            random_returns=random_returns,
            longest_episode=max(decisions),
            at_bounds=None if run.pool.spec.action.choices else np.asarray(at_bounds),
            reward_range=(float(rewards.min()), float(rewards.max())) if len(rewards) else None,
            terminates=terminates,
            value=next(filter(None, values), None) if is_of_task else None,
            model_error=model_error,
        )
        return metrics, diagnose(evidence, config)

    def _random_returns(self, count: int) -> list[float] | None:
        """The returns of random actions in an evaluation's episodes, played once in a run."""
        config, scores = self._run.config, self._run.scores
        # A factory may drive hardware, which only a run that explores it anyway may shake.
        if not (config.steps or config.dataset.collect or config.env.repeats_actions):
            return None
        if scores.random is None or len(scores.random) != count:
            ended = self._evaluator.at_random(config.evaluation.episodes)
            scores.random = [x.stats.reward for x in sorted(ended, key=lambda x: x.number)]
        return scores.random

    def _rewards(self) -> tuple[np.ndarray, bool]:
        """The rewards of all steps in the replay and the dataset, and whether any terminates."""
        run = self._run
        rewards, terminates = [], False
        for store in (run.replay, *([run.selection.rows] if run.selection else [])):
            slots, _ = store.slots_since(np.zeros_like(store.written))
            arrays = store.take(slots, ("reward", "is_first", "is_terminal"))
            rewards.append(arrays["reward"][~arrays["is_first"]])
            terminates |= bool(arrays["is_terminal"].any())
        return np.concatenate(rewards), terminates

    def _model_error(self) -> float | None:
        """On windows of the training data. A good policy's own episodes may hardly change."""
        run, sources = self._run, self._run.learner.sources
        size = _WINDOWS_OF_FRAMES if run.pool.spec.images else _WINDOWS
        length = diagnoses.CONTEXT + diagnoses.HORIZON
        draw = Draw("windows", size, length, "dataset" if run.selection else "replay")
        if not (self._predictor and length <= sources.store(draw).ring_size):
            return None
        if not sources.can_draw(draw):
            return None
        rng = random_streams.generator(run.config.seed, Purpose.REPORT, run.step, 1)
        windows = sources.draw(draw, [rng])._replace(extras={}).map(lambda x: x[0])
        weights = self._predictor.weights(run.devices.one_copy(run.learner.state))
        error = float(self._check_model(weights, windows))
        return error if math.isfinite(error) else None
