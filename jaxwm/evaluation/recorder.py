"""Saves an evaluation's episodes as a dataset."""

import collections
from pathlib import Path

from jaxwm.data import rows
from jaxwm.data.formats import native
from jaxwm.data.recording import Task
from jaxwm.evaluation.evaluator import Episode, Evaluator


class Recorder:
    """Writes each episode as it comes, or those of several tasks by task at the end."""

    def __init__(self, folder: Path, evaluator: Evaluator) -> None:
        self._folder = folder
        self._evaluator = evaluator
        self._pool = evaluator.pool
        self._by_task: dict[Task, list[rows.Rows]] = collections.defaultdict(list)

    def add(self, episode: Episode) -> None:
        """Takes a recorded episode."""
        if task := self._evaluator.task_of(episode):
            self._by_task[task].append(episode.rows)
        else:
            native.write_episode(self._folder, episode.number, episode.rows)

    def finish(self) -> None:
        """Writes what is left."""
        for number, episodes in enumerate(self._by_task.values()):
            native.write_task(self._folder, number, rows.concatenate(episodes))
        details = {"tasks": [task.vector for task in self._by_task]} if self._by_task else {}
        native.write_header(self._folder, self._pool.spec, self._pool.config, **details)
