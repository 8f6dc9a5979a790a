"""A dataset in any format that jaxwm reads, checked and converted piece by piece."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxwm import files
from jaxwm.data.config import DatasetConfig
from jaxwm.data.fitting import fit
from jaxwm.data.formats import detection
from jaxwm.data.recording import Recording
from jaxwm.data.rows import TASK, Rows
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError

log = logging.getLogger(__name__)

_LARGEST = np.finfo(np.float32).max
# A step is suspicious if its state moves this many times as far as in 19 of 20 steps near it.
_JUMP_FACTOR = 10


class Dataset:
    """Read it once, with `blocks` or `summary`. `faults` then lists what was skipped."""

    def __init__(
        self,
        path: str | Path,
        config: DatasetConfig = DatasetConfig(),  # noqa: B008
        horizon: int | None = None,
    ) -> None:
        self.path, self._config = files.as_path(path), config
        self._contents = detection.read(self.path, config, horizon)
        self.tasks, marked = self._contents.tasks, self._contents.held_out
        #: How many of the last tasks are not trained on.
        self.held_out = config.held_out_tasks or marked or len(self.tasks) // 2
        self._refuse_unused_keys()
        self.faults: list[str] = []
        self._returns: list[np.ndarray] = []
        self._counts = dict.fromkeys(("usable_steps", "dropped_rows", "terminated"), 0)

    def blocks(
        self, spec: Spec, env: EnvConfig | None = None, by_task: bool = False
    ) -> Iterator[Rows]:
        """Runs of whole episodes, [N, ...], as an agent sees them in an environment.

        `by_task`, each row has its task's number as an extra.
        """
        contents, config = self._contents, self._config
        if len(self.tasks) > 1 and not by_task:
            raise UserError(
                f"{self.path} holds {len(self.tasks)} tasks, which only offline_meta tells apart; "
                "name one task's file or folder"
            )
        if contents.spec:
            spec.require_same(contents.spec, f"the dataset {self.path}")
        if env:
            self._compare(env)
        is_scaled = config.actions == "scaled" if config.actions else contents.has_scaled_actions
        for recording in self._recordings():
            # An episode whose only step was dropped has nothing to learn from.
            rows = _only(recording.rows, ~(recording.rows.is_first & recording.rows.is_last))
            if not len(rows.reward):
                continue
            if not contents.spec:
                rows = fit(recording._replace(rows=rows), spec, is_scaled, config.clip_actions)
            if by_task:
                rows = rows._replace(extras={TASK: np.full_like(rows.reward, recording.task)})
            yield rows

    def summary(self) -> dict[str, Any]:
        """Counts and returns as the file has them, so with the steps that cannot be used."""
        jumps = sum(_count_jumps(recording.rows) for recording in self._recordings())
        returns, counts = np.concatenate(self._returns), self._counts
        known = self._contents.settings
        return {
            "format": self._contents.format,
            "env": known.get("name"),
            "action_repeat": known.get("action_repeat"),
            **({"tasks": len(self.tasks), "held_out_tasks": self.held_out} if self.tasks else {}),
            "episodes": len(returns),
            "steps": counts["usable_steps"] + counts["dropped_rows"],
            **counts,
            "truncated": len(returns) - counts["terminated"],
            "skipped": len(self.faults),
            "suspicious_jumps": jumps,
            "mean_return": float(returns.mean()),
            "min_return": float(returns.min()),
            "max_return": float(returns.max()),
        }

    def describe(self) -> str:
        """One line about what has been read."""
        returns, counts = np.concatenate(self._returns), self._counts
        return (
            f"{self.path} ({self._contents.format}), {counts['usable_steps']:,} steps in "
            f"{len(returns):,} episodes of mean return {returns.mean():.1f}; "
            f"{counts['dropped_rows']:,} rows dropped and {len(self.faults)} episodes skipped"
        )

    def _recordings(self) -> Iterator[Recording]:
        for read in self._contents.parts:
            try:
                recording = read()
            except UserError as error:
                self._fault(str(error))
                continue
            rows = self._finite_episodes(recording)
            if self._config.terminals_are_timeouts:
                rows = _without_terminals(rows)
            if len(rows.reward):
                self._count(rows)
                yield recording._replace(rows=rows)
        if not self._counts["usable_steps"]:
            raise UserError(f"{self.path} holds no usable episode")

    def _fault(self, message: str) -> None:
        if not self._config.skip_faulty:
            raise UserError(message)
        self.faults.append(message)

    def _finite_episodes(self, recording: Recording) -> Rows:
        rows, faulty = recording.rows, set[int]()
        episodes = np.cumsum(rows.is_first)
        lost = {recording.reward_key: rows.extras["dropped_reward"]} if rows.extras else {}
        for key, array in (*recording.arrays().items(), *lost.items()):
            if array.dtype.kind == "f":
                fits = (np.abs(array) <= _LARGEST).reshape(len(array), -1).all(1)
                for row in np.flatnonzero(~fits).tolist():
                    if episodes[row] not in faulty:
                        self._fault(f"{recording.place(row)}: {key!r} is not finite in float32")
                        faulty.add(episodes[row])
        return _only(rows, ~np.isin(episodes, list(faulty)))

    def _count(self, rows: Rows) -> None:
        reward = rows.reward.astype(np.float64) + rows.extras.get("dropped_reward", 0)
        self._returns.append(np.add.reduceat(reward, np.flatnonzero(rows.is_first)))
        self._counts["usable_steps"] += int((~rows.is_first).sum())
        self._counts["dropped_rows"] += int(np.sum(rows.extras.get("dropped", 0)))
        self._counts["terminated"] += int(rows.is_terminal.sum())

    def _compare(self, env: EnvConfig) -> None:
        known = dict(self._contents.settings)
        distraction = known.pop("distraction", {})
        if len(self.tasks) == 1:
            known["task_vector"] = self.tasks[0].vector
        if distraction.get("difficulty", env.distraction.difficulty) != env.distraction.difficulty:
            log.warning("%s was recorded at difficulty %s.", self.path, distraction["difficulty"])
        elif env.distraction.is_on and distraction.get("split") == "val":
            log.warning("%s shows the validation clips, so they are no longer held out.", self.path)
        if (repeat := known.get("action_repeat", env.action_repeat)) != env.action_repeat:
            raise UserError(
                f"{self.path} was recorded with action repeat {repeat}, but env.action_repeat is "
                f"{env.action_repeat}"
            )
        camera = known.pop("camera", None)
        others = [f"env.{key}={x}" for key, x in known.items() if getattr(env, key) != x]
        if env.renders_observations and camera not in (None, env.camera_id):
            others.append(f"env.camera={camera}")
        if others:
            log.warning("%s was recorded with %s.", self.path, ", ".join(others))

    def _refuse_unused_keys(self) -> None:
        config, kind = self._config, self._contents.format
        unused = {
            "episode_length": config.episode_length
            and not kind.startswith(("D4RL", "PTGOOD", "pickled", "CORRO")),
            "actions": config.actions and self._contents.spec,
            "clip_actions": config.clip_actions and self._contents.spec,
        }
        for key in filter(unused.get, unused):
            raise UserError(f"dataset.{key} would do nothing: {self.path} has the format {kind}")


def _only(rows: Rows, is_kept: np.ndarray) -> Rows:
    return rows if is_kept.all() else rows.map(lambda x: x[is_kept])


def _without_terminals(rows: Rows) -> Rows:
    """Every ending as a time limit, where a step with no next observation is of no use."""
    is_lost, extras = np.roll(rows.is_unseen, -1), dict(rows.extras)
    extras["dropped"] = extras.get("dropped", 0) + is_lost
    extras["dropped_reward"] = extras.get("dropped_reward", 0) + is_lost * np.roll(rows.reward, -1)
    ends = {"is_last": rows.is_last | is_lost, "is_terminal": np.zeros_like(is_lost)}
    return _only(rows._replace(**ends, extras=extras), ~rows.is_unseen)


def _count_jumps(rows: Rows) -> int:
    """The steps that look like an unmarked reset."""
    vectors = [x.reshape(len(x), -1) for x in rows.observation.values() if x.dtype.kind == "f"]
    is_step = ~(rows.is_first | rows.is_unseen)[1:]
    if not vectors or not is_step.any():
        return 0
    distances = np.abs(np.diff(np.concatenate(vectors, 1), axis=0)).max(1)[is_step]
    return int((distances > _JUMP_FACTOR * np.quantile(distances, 0.95)).sum())
