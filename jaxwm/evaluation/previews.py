"""Shows an evaluation: its episodes, and a world model's predictions beside them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np

from jaxwm.agents.base import Illustrator, Prediction, Predictor
from jaxwm.data.rows import Rows
from jaxwm.evaluation.evaluator import Episode, Evaluator, write_rewards
from jaxwm.evaluation.illustrations import Illustrations
from jaxwm.evaluation.task_evaluator import TaskEvaluator
from jaxwm.evaluation.task_pictures import TaskPictures
from jaxwm.inference.actor import Actor
from jaxwm.parallel.devices import jit
from jaxwm.reporting import figures, videos
from jaxwm.reporting.console import optional
from jaxwm.runs.config import ReportConfig

# Episodes of every length go through one compiled call, this many rows at a time.
_ROWS_PER_CALL = 32
_OPEN_LOOP_ROWS = 50
_MAX_VECTOR_PANELS = 11

Comparison = tuple[Rows, Prediction]


def write_episode_video(folder: Path, episode: Episode, config: ReportConfig) -> None:
    """Writes a filmed episode, and holds its last frame for a second."""
    with optional("The episode's video"):
        frames = episode.frames
        if config.captions:
            frames = videos.captioned(frames, episode.captions)
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"episode-{episode.number:03d}.mp4"
        videos.write_video(path, [*frames, *frames[-1:] * videos.FPS])


def previews_for(
    evaluator: Evaluator, config: ReportConfig, draw_batch: Callable[[], Rows | None] = lambda: None
) -> "Previews | Illustrations | TaskPictures | None":
    """Nothing if the agent has nothing to show, or no episode is to be shown."""
    actor = cast(Actor, evaluator.actor)
    if config.episodes and isinstance(evaluator, TaskEvaluator):
        return TaskPictures(evaluator)
    if config.episodes and isinstance(actor.agent, Illustrator):
        return Illustrations(actor.agent, config, actor.quick_compile, draw_batch)
    return (
        Previews(evaluator, config)
        if config.episodes and isinstance(actor.agent, Predictor)
        else None
    )


class Previews:
    """For agents that are `Predictor`s."""

    def __init__(self, evaluator: Evaluator, config: ReportConfig) -> None:
        self._evaluator, self._config, self._actor = evaluator, config, cast(Actor, evaluator.actor)
        self._report = jit(cast(Predictor, self._actor.agent).report, self._actor.quick_compile)
        self._image_keys = [entry.key for entry in evaluator.pool.spec.images]

    def write(self, folder: Path, state: Any, episodes: Sequence[Episode]) -> None:
        """Writes every picture for recorded `episodes`. One that fails leaves the others."""
        folder.mkdir(parents=True, exist_ok=True)
        with optional("The reward plot"):
            write_rewards(folder, episodes)
        for name, write in {
            "The evaluation video": self._write_reconstructions,
            "The open-loop video": self._write_open_loop,
            "The plan video": self._write_plan,
        }.items():
            with optional(name):
                write(folder, state, episodes)

    def predict(self, state: Any, rows: Rows, known: int) -> Prediction:
        """What the model expects of `rows`, [T, ...], from the first `known` observations."""
        length, carry, parts = len(rows.reward), self._actor.initial_carry(1), []
        rows = rows.padded(length + -length % _ROWS_PER_CALL)
        for numbers in np.arange(len(rows.reward)).reshape(-1, 1, _ROWS_PER_CALL):
            piece = rows.map(functools.partial(np.take, indices=numbers, axis=0))
            carry, part = jax.device_get(self._report(state, carry, piece, numbers < known))
            parts.append(part)
        return jax.tree.map(lambda *x: np.concatenate(x, 1)[0, :length], *parts)

    def _write_reconstructions(self, folder: Path, state: Any, episodes: Sequence[Episode]) -> None:
        if self._image_keys:
            heads = [episode.rows.map(lambda x: x[: videos.MAX_FRAMES]) for episode in episodes]
            frames = self._frames([(r, self.predict(state, r, videos.MAX_FRAMES)) for r in heads])
            if self._config.frames:
                videos.write_frames(folder / "evaluation_frames", frames)
            videos.write_video(folder / "evaluation.mp4", frames)

    def _write_open_loop(self, folder: Path, state: Any, episodes: Sequence[Episode]) -> None:
        context = self._config.context
        rows = episodes[0].rows.map(lambda x: x[: context + _OPEN_LOOP_ROWS])
        self._write_imagined(folder / "open_loop", (rows, self.predict(state, rows, context)), 0)

    def _write_plan(self, folder: Path, state: Any, episodes: Sequence[Episode]) -> None:
        extras = episodes[0].extras
        if not (extras and "plan" in extras[0] and self._evaluator.pool.config.repeats_actions):
            return
        decision = max(min(self._config.plan_step, len(extras) - len(extras[0]["plan"])), 0)
        rows = self._evaluator.follow_plan(episodes[0], decision)
        comparison = rows, self.predict(state, rows, known=decision + 1)
        comparison = jax.tree.map(lambda x: x[decision:], comparison)
        if self._image_keys:
            videos.write_frames(folder / "plan_frames", self._frames([comparison]))
        self._write_imagined(folder / "plan", comparison, decision)

    def _write_imagined(self, stem: Path, comparison: Comparison, first: int) -> None:
        rows, prediction = comparison
        entries = (
            (f"{key}[{i}]", (real[:, i], prediction.observation[key][:, i]))
            for key, real in rows.observation.items()
            if key not in self._image_keys
            for i in range(real.shape[1])
        )
        pairs = {"reward": (rows.reward, prediction.reward)}
        pairs.update(itertools.islice(entries, _MAX_VECTOR_PANELS))
        figures.traces(pairs, first).savefig(f"{stem}_values.png", dpi=90)
        if self._image_keys:
            frames = self._frames([comparison])
            videos.write_strip(stem.with_suffix(".png"), frames)
            videos.write_video(stem.with_suffix(".mp4"), frames, fps=8)

    def _frames(self, comparisons: Sequence[Comparison]) -> np.ndarray:
        """A column per episode, and for each camera a real row above a predicted one."""
        return videos.grid(
            [
                [videos.as_rgb(comparison[side].observation[key]) for comparison in comparisons]
                for key in self._image_keys
                for side in (0, 1)
            ]
        )
