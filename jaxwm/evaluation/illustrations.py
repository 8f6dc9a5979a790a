"""An `Illustrator`'s videos of evaluation episodes and of a training batch, and its histograms."""

import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxwm.agents.base import Illustrator
from jaxwm.data.rows import Rows
from jaxwm.evaluation.evaluator import Episode
from jaxwm.parallel.devices import jit
from jaxwm.reporting import figures, videos
from jaxwm.reporting.console import optional
from jaxwm.runs.config import ReportConfig

# An episode goes through one compiled call, padded to a multiple of one and cut at the other.
_ROWS_STEP, _MAX_ROWS = 64, 256
_MAX_SEQUENCES = 16
_FPS = 20


class Illustrations:
    """`draw_batch` gives a training batch, [B, T, ...], or nothing if there is none to show."""

    def __init__(
        self,
        agent: Illustrator,
        config: ReportConfig,
        quick_compile: bool,
        draw_batch: Callable[[], Rows | None],
    ) -> None:
        self._config, self._draw_batch = config, draw_batch
        self._illustrate, self._samples = (
            jit(f, quick_compile) for f in (agent.illustrate, agent.samples)
        )

    def write(self, folder: Path, state: Any, episodes: Sequence[Episode]) -> None:
        """Writes every picture for recorded `episodes`. One that fails leaves the others."""
        folder.mkdir(parents=True, exist_ok=True)
        with optional("The validation video"):
            heads = [episode.rows.map(lambda x: x[:_MAX_ROWS]) for episode in episodes]
            length = -(-max(len(rows.reward) for rows in heads) // _ROWS_STEP) * _ROWS_STEP
            self._write_video(
                folder / "validation", [self._clips(state, x, length, None) for x in heads]
            )
        if (batch := self._draw_batch()) is None:
            return
        with optional("The training batch's video"):
            size, length = batch.reward.shape
            sequences = (
                batch.map(operator.itemgetter(i)) for i in range(min(size, _MAX_SEQUENCES))
            )
            clips = [
                self._clips(state, x, length, jax.random.key(i)) for i, x in enumerate(sequences)
            ]
            self._write_video(folder / "batch", clips)
        with optional("The histograms"):
            samples = jax.device_get(self._samples(state, batch, jax.random.key(0)))
            figures.histograms(samples).savefig(folder / "histograms.png", dpi=90)

    def _clips(self, state: Any, rows: Rows, length: int, key: Any) -> dict[str, np.ndarray]:
        """Of one sequence, [T, ...], each [about T, H, W, C]."""
        padded, known = rows.padded(length), np.arange(length) < self._config.context
        clips = jax.device_get(
            self._illustrate(state, padded.map(lambda x: x[None]), known[None], key)
        )
        return {title: x[0, : x.shape[1] - length + len(rows.reward)] for title, x in clips.items()}

    def _write_video(self, stem: Path, columns: Sequence[dict[str, np.ndarray]]) -> None:
        rows = {title: [videos.as_rgb(column[title]) for column in columns] for title in columns[0]}
        if rows:
            frames = videos.titled_grid(
                [(title.partition(" ")[2], row) for title, row in rows.items()]
            )
            videos.write_video(stem.with_suffix(".mp4"), frames, _FPS)
            videos.write_strip(stem.with_suffix(".png"), frames[len(frames) // 2 :], count=1)
            if self._config.frames:
                videos.write_frames(stem.with_name(f"{stem.name}_frames"), frames)
