"""Calls an agent's `report` on an evaluation, and writes the pictures."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxwm import files
from jaxwm.agents.base import Agent, Evaluation, Histograms, Report, Traces, Video
from jaxwm.aliases import PyTree
from jaxwm.backend.platforms import jit
from jaxwm.data.draws import Draw
from jaxwm.data.rows import Rows
from jaxwm.evaluation.evaluator import Episode, Evaluator
from jaxwm.reporting import figures, videos
from jaxwm.reporting.console import optional
from jaxwm.runs.config import Config
from jaxwm.runs.sections import ReportConfig


class Reports:
    """The reports of one agent. `windows` and `training_batch` are those of `Evaluation`."""

    def __init__(
        self,
        agent: Agent,
        evaluator: Evaluator,
        config: Config,
        windows: Draw | None = None,
        training_batch: Callable[[], Rows | None] = lambda: None,
    ) -> None:
        self._agent = agent
        self._evaluator = evaluator
        report = config.report
        #: How many episodes must be recorded for the pictures.
        has_pictures = agent.has_report or config.agent.adapts or config.agent.takes_goals
        self.shown = report.episodes if has_pictures else 0
        compiled = functools.cache(functools.partial(jit, quick=config.quick_compile))
        options = report.context, report.plan_step, report.frames
        self._empty = Evaluation([], [], [], windows, training_batch, None, compiled, *options)

    def of(self, state: PyTree, episodes: Sequence[Episode], scores: bool) -> Report:
        """The report on `episodes`, in order. If it `scores` them, all must be recorded."""
        shown = episodes[: self.shown]
        evaluation = self._empty._replace(
            scored=[episode.rows for episode in episodes] if scores else [],
            shown=[episode.rows for episode in shown],
            extras=[episode.extras for episode in shown],
        )
        if self._evaluator.pool.config.repeats_actions:
            replay = functools.partial(self._evaluator.replay, episodes[0])
            evaluation = evaluation._replace(replay=replay)
        report = self._agent.report(state, evaluation) | self._evaluator.pictures(state, shown)
        return {name: x for name, x in report.items() if shown or not callable(x)}


def metrics_of(report: Report) -> dict[str, float]:
    """The numbers of a report, under their names in a row of metrics."""
    return {f"eval/{name}": float(x) for name, x in report.items() if not callable(x)}


def write_pictures(folder: Path, report: Report) -> None:
    """Makes and writes each picture of a report. One that fails leaves the others."""
    for name, make in report.items():
        if not callable(make):
            continue
        is_usual = name in figures.CAPTIONS
        stem = folder / (name if is_usual else figures.OWN_PREFIX + re.sub(r"\W", "_", name))
        with optional(f"The picture {name!r}"):
            folder.mkdir(parents=True, exist_ok=True)
            picture = make()
            if isinstance(picture, Video):
                _write_video(stem, picture)
            elif isinstance(picture, Traces):
                _write_figure(stem, figures.traces(*picture))
            elif isinstance(picture, Histograms):
                _write_figure(stem, figures.histograms(*picture))
            elif picture is not None:
                _write_figure(stem, picture)


def write_episode_video(folder: Path, episode: Episode, config: ReportConfig) -> None:
    """Writes a filmed episode, and holds its last frame for a second."""
    with optional("The episode's video"):
        frames = episode.frames
        if config.captions:
            frames = videos.captioned(frames, episode.captions)
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"episode-{episode.number:03d}.mp4"
        videos.write_video(path, [*frames, *frames[-1:] * videos.FPS])


def _write_figure(stem: Path, figure: Any) -> None:
    with files.replacing(stem.with_suffix(".png")) as file:
        figure.savefig(file, format="png", dpi=90)


def _write_video(stem: Path, video: Video) -> None:
    clips = [[videos.as_rgb(clip) for clip in row] for row in video.clips]
    if not clips:
        return
    if video.titles:
        frames = videos.titled_grid(list(zip(video.titles, clips, strict=True)))
    else:
        frames = videos.grid(clips)
    if video.saves_frames:
        videos.write_frames(stem.with_name(f"{stem.name}_frames"), frames)
    if video.still == "strip":
        videos.write_strip(stem.with_suffix(".png"), frames)
    if video.still == "middle":
        videos.write_strip(stem.with_suffix(".png"), frames[len(frames) // 2 :], count=1)
    videos.write_video(stem.with_suffix(".mp4"), frames, video.fps)
