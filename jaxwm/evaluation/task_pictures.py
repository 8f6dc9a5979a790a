"""Shows an `Adapter`'s evaluation: its paths, its predicted rewards and a map of its embeddings."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from jaxwm.envs.environment import Environment
from jaxwm.envs.families import FAMILIES
from jaxwm.evaluation.evaluator import Episode, write_rewards
from jaxwm.evaluation.task_evaluator import TaskEvaluator
from jaxwm.inference.actor import Actor
from jaxwm.reporting import task_figures
from jaxwm.reporting.console import optional

_CONTEXTS_PER_TASK = 10
_SCENE_SIZE = 256


class TaskPictures:
    """Episodes are of held-out tasks."""

    def __init__(self, evaluator: TaskEvaluator) -> None:
        self._evaluator, self._logs = evaluator, evaluator.logs

    def write(self, folder: Path, state: Any, episodes: Sequence[Episode]) -> None:
        """Writes every picture for recorded `episodes`. One that fails leaves the others."""
        folder.mkdir(parents=True, exist_ok=True)
        with optional("The reward plot"):
            write_rewards(folder, episodes)
        with optional("The paths"):
            self._write_paths(folder, episodes)
        with optional("The map of embeddings"):
            policy = cast(Actor, self._evaluator.actor).agent.policy(state)
            tasks = np.arange(len(self._logs.tasks)).repeat(_CONTEXTS_PER_TASK)
            figure = task_figures.embedding_map(
                self._evaluator.logged_embeddings(policy, tasks),
                np.array([task.vector for task in self._logs.tasks])[tasks],
                np.isin(tasks, self._logs.splits["held_out"]),
            )
            figure.savefig(folder / "embeddings.png", dpi=90)

    def _write_paths(self, folder: Path, episodes: Sequence[Episode]) -> None:
        env = self._evaluator.pool.config
        if env.family != "meta" or not (view := FAMILIES[env.task].view):
            return
        paths = {}
        for episode in episodes:
            own = dataclasses.replace(env, task_vector=self._evaluator.task_of(episode).vector)
            with contextlib.closing(Environment(own, video_size=_SCENE_SIZE)) as scene:
                scene.reset(0)
                title = f"Episode {episode.number}: return {episode.tally.reward:.1f}"
                paths[title] = scene.render(_SCENE_SIZE), *episode.rows.observation.values()
        task_figures.paths(paths, view).savefig(folder / "paths.png", dpi=90)
