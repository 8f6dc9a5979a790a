"""The pictures of a meta-RL evaluation: paths in held-out tasks, and a map of embeddings."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxwm.data.recording import Task
from jaxwm.data.tasks import TaskLogs
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.environment import Environment
from jaxwm.envs.families import FAMILIES
from jaxwm.evaluation.evaluator import Episode
from jaxwm.reporting import task_figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CONTEXTS_PER_TASK = 10
_SCENE_SIZE = 256


def paths(env: EnvConfig, episodes: Sequence[tuple[Episode, Task]]) -> "Figure | None":
    """Each recorded episode's path over its task's scene, if the family has a plane to show."""
    if env.family != "meta" or not (view := FAMILIES[env.task].view):
        return None
    panels = {}
    for episode, task in episodes:
        own = dataclasses.replace(env, task_vector=task.vector)
        with contextlib.closing(Environment(own, video_size=_SCENE_SIZE)) as scene:
            scene.reset(0)
            title = f"Episode {episode.number}: return {episode.tally.reward:.4g}"
            panels[title] = scene.render(_SCENE_SIZE), *episode.rows.observation.values()
    return task_figures.paths(panels, view)


def embedding_map(logs: TaskLogs, embed: Callable[[np.ndarray], np.ndarray]) -> "Figure":
    """A map of `embed(tasks)`, [N, D], for several contexts of every task, [N]."""
    tasks = np.arange(len(logs.tasks)).repeat(_CONTEXTS_PER_TASK)
    vectors = np.array([task.vector for task in logs.tasks])[tasks]
    is_held_out = np.isin(tasks, logs.splits["held_out"])
    return task_figures.embedding_map(embed(tasks), vectors, is_held_out)
