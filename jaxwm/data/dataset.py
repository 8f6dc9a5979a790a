"""A dataset in any format that jaxwm reads, checked and converted piece by piece."""

import collections
import dataclasses
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np
from gymnasium import spaces

from jaxwm import files
from jaxwm.aliases import Json
from jaxwm.data.agreement import Agreement
from jaxwm.data.config import DatasetConfig
from jaxwm.data.fitting import fit, observed, with_entries_of
from jaxwm.data.formats import detection, logs
from jaxwm.data.frames import is_larger, shrunk
from jaxwm.data.recording import Recording, only, some_of, without_terminals
from jaxwm.data.rows import TASK, Rows
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.spaces import read_spec
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError

_LARGEST = np.finfo(np.float32).max
# A step is suspicious if its state moves this many times as far as in 19 of 20 steps near it.
_JUMP_FACTOR = 10
# `own_spec` keeps data of up to this size for `blocks`, which then need not decode it again.
_KEPT_BYTES = 2**30


class Dataset:
    """A dataset on disk, read once by `blocks` or `summary`. `faults` lists what was skipped."""

    def __init__(
        self,
        path: str | Path,
        config: DatasetConfig = DatasetConfig(),  # noqa: B008
        horizon: int | None = None,
        needs_rewards: bool = False,
    ) -> None:
        self.path = files.as_path(path)
        self._config = config
        self._contents = detection.read(self.path, config, horizon)
        if self._contents.spec and config.image_size:
            small = _with_shrunk_frames(self._contents.spec, config.image_size)
            self._contents = self._contents._replace(spec=small)
        self.tasks = self._contents.tasks
        #: How many of the last tasks are not trained on.
        self.held_out = config.held_out_tasks or self._contents.held_out or len(self.tasks) // 2
        self._refuse_unused_keys()
        self._horizon = horizon
        self._needs_rewards = needs_rewards
        self._start_counting()

    def _start_counting(self) -> None:
        self.faults: list[str] = []
        self._left_out: set[str] = set()
        self._has_rewards = True
        self._empty_episodes = 0
        self._layouts: set[frozenset[tuple[str, tuple[int, ...]]]] = set()
        self._clipped = 0
        self._returns: list[np.ndarray] = []
        self._counts = dict.fromkeys(("usable_steps", "dropped_rows", "terminated"), 0)

    def blocks(
        self, spec: Spec, env: EnvConfig | None = None, by_task: bool = False
    ) -> Iterator[Rows]:
        """Runs of whole episodes, [N, ...], as an agent sees them in an environment.

        `by_task`, each row has its task's number as an extra.
        """
        contents = self._contents
        config = self._config
        if len(self.tasks) > 1 and not by_task:
            raise UserError(
                f"{self.path} holds {len(self.tasks)} tasks, which only offline_meta tells apart; "
                "name one task's file or folder"
            )
        if contents.spec:
            spec.require_same(contents.spec.arranged_as(spec), f"the dataset {self.path}")
        self._require_same_rate(spec)
        env = env if env and env.exists else None
        agreement = env and Agreement(self.path, contents, config, env, spec)
        is_scaled = self._has_scaled_actions
        for recording in self._recordings(None if contents.spec else spec):
            # An episode whose only step was dropped has nothing to learn from.
            rows = only(recording.rows, ~(recording.rows.is_first & recording.rows.is_last))
            if not len(rows.reward):
                continue
            if not contents.spec:
                clips = config.clip_actions or (recording.is_unclipped and is_scaled)
                rows, clipped = fit(recording._replace(rows=rows), spec, is_scaled, clips)
                self._clipped += clipped
            rows = with_entries_of(spec, rows)
            if agreement:
                agreement.add(recording, rows)
            if by_task:
                rows = rows._replace(extras={TASK: np.full_like(rows.reward, recording.task)})
            yield rows
        if agreement:
            agreement.finish()

    @property
    def has_rewards(self) -> bool:
        """Whether all that has been read has rewards."""
        return self._has_rewards

    def own_spec(self) -> Spec:
        """For a run with no environment: the spec that the data shows. `blocks` may follow."""
        contents = self._contents
        if contents.spec:
            return contents.spec
        lows, highs, observed = [], [], {}
        kept, size = collections.deque[Recording](), 0
        for recording in self._recordings():
            rows = recording.rows
            size += sum(x.nbytes for x in (rows.action, *rows.observation.values()))
            kept.append(recording)
            if size > _KEPT_BYTES:
                kept.clear()
            taken = rows.action.reshape(len(rows.action), -1)[~rows.is_first]
            lows += [taken.min(0)] if len(taken) else []
            highs += [taken.max(0)] if len(taken) else []
            observed = {key: _space_of(x) for key, x in rows.observation.items()}
        low, high = np.min(lows, 0), np.max(highs, 0)
        if self._has_scaled_actions and low.dtype.kind == "f":
            low, high = np.full_like(low, -1), np.full_like(high, 1)
        action = contents.action_space
        if action is None or (isinstance(action, spaces.Box) and not action.is_bounded()):
            action = spaces.Box(low, high, dtype=low.dtype.type)
        spec = read_spec(spaces.Dict(observed), action, None, EnvConfig(observation="state"))
        entries = spec.entries
        if len(entries) == 1:  # A lone array is given and returned bare.
            entries = (dataclasses.replace(entries[0], path=()),)
        of_data = {"columns": contents.columns, "has_rewards": self._has_rewards}
        if kept and not self.faults:  # Faults are counted where they are met.
            self._contents = contents._replace(parts=(kept.popleft for _ in range(len(kept))))
        elif not isinstance(contents.parts, list):  # Those can be read only once.
            self._contents = detection.read(self.path, self._config, self._horizon)
        self._start_counting()
        return dataclasses.replace(spec, entries=entries, **of_data)  # type: ignore[arg-type]

    @property
    def _has_scaled_actions(self) -> bool:
        units = self._config.actions
        return units == "scaled" if units else self._contents.has_scaled_actions

    def _require_same_rate(self, spec: Spec) -> None:
        own, theirs = (x.columns and x.columns.period for x in (self._contents, spec))
        if own and theirs and abs(own / theirs - 1) > logs.RATE_TOLERANCE:
            raise UserError(
                f"{self.path} has a row every {own:.4g}, and the model's step is {theirs:.4g}"
            )

    def summary(self) -> dict[str, Json]:
        """Counts and returns as the file has them, so with the steps that cannot be used."""
        jumps = sum(_count_jumps(recording.rows) for recording in self._recordings())
        returns = np.concatenate(self._returns)
        statistics = {
            "mean_return": returns.mean(),
            "min_return": returns.min(),
            "max_return": returns.max(),
        }
        uneven = frozenset.union(*self._layouts) - frozenset.intersection(*self._layouts)
        notes = {
            "period": self._contents.columns and self._contents.columns.period,
            "empty_episodes": self._empty_episodes,
            "assumed_time_limit": self._contents.assumed_limit,
            "uneven_keys": some_of(sorted({key for key, _ in uneven})),
        }
        return {
            "format": self._contents.format,
            "env": self._contents.settings.get("name"),
            "action_repeat": self._contents.settings.get("action_repeat"),
            **({"tasks": len(self.tasks), "held_out_tasks": self.held_out} if self.tasks else {}),
            "episodes": len(returns),
            "steps": self._counts["usable_steps"] + self._counts["dropped_rows"],
            **self._counts,
            **self._contents.counts,
            "truncated": len(returns) - self._counts["terminated"],
            "skipped": len(self.faults),
            "suspicious_jumps": jumps,
            **{k: float(x) if self._has_rewards else None for k, x in statistics.items()},
            **{name: note for name, note in notes.items() if note},
            **{f"left_out_{kind}": names for kind, names in self._unread().items()},
        }

    def describe(self) -> str:
        """One line about what has been read."""
        returns = np.concatenate(self._returns)
        if columns := self._contents.columns:
            return self._describe_log(columns.period, len(returns))
        rewards = f"of mean return {returns.mean():.5g}" if self._has_rewards else "without rewards"
        line = (
            f"{self.path} ({self._contents.format}), {self._counts['usable_steps']:,} steps in "
            f"{len(returns):,} episodes {rewards}; "
            f"{self._counts['dropped_rows']:,} rows dropped and {len(self.faults)} episodes skipped"
        )
        if self._empty_episodes:
            line += f"; {self._empty_episodes:,} episodes with no step"
        if self._clipped:
            line += f"; {self._clipped:,} actions clipped"
        for kind, names in self._unread().items():
            line += f"; {kind} left out: {', '.join(names)}"
        return line

    def _describe_log(self, period: float | None, stretches: int) -> str:
        counts = self._contents.counts
        clock = f"one every {period:.4g}" if period else "with no clock"
        unread = "".join(f"; left out: {', '.join(x)}" for x in self._unread().values())
        return (
            f"{self.path} ({self._contents.format}), {counts['rows']:,} rows, {clock}, in "
            f"{stretches:,} stretch{'es' * (stretches != 1)}; {counts['gaps']:,} gaps, "
            f"{counts['blank_cells']:,} blank cells and {counts['dropped_rows']:,} rows dropped"
            f"{unread}"
        )

    def _unread(self) -> dict[str, list[str]]:
        unread = {"keys": sorted(self._left_out), "files": self._contents.strays}
        return {kind: some_of(names) for kind, names in unread.items() if names}

    def _recordings(self, spec: Spec | None = None) -> Iterator[Recording]:
        """Each part's sound episodes. With a `spec`, only its observations are kept and checked."""
        for recording in self._read_parts():
            if self._needs_rewards and not recording.has_rewards:
                raise UserError(
                    f"{recording.source} has no rewards, and this agent learns from them; BC, GAIL "
                    "and DAC do not"
                )
            if recording.marks_no_end and self._config.strict:
                raise UserError(
                    f"{recording.source} marks no end of an episode, since its timeouts are never "
                    "set; set dataset.episode_length to the time limit in decisions"
                )
            self._has_rewards &= recording.has_rewards
            if side := self._config.image_size:
                small = {key: shrunk(x, side) for key, x in recording.rows.observation.items()}
                recording = recording._replace(rows=recording.rows._replace(observation=small))
            if spec:
                recording = observed(recording, spec)
            self._left_out.update(recording.left_out)
            rows = self._finite_episodes(recording)
            if self._config.terminals_are_timeouts:
                rows = without_terminals(rows)
            if len(rows.reward):
                self._count(rows)
                self._layouts.add(frozenset((k, x.shape[1:]) for k, x in rows.observation.items()))
                yield recording._replace(rows=rows)
        if not self._counts["usable_steps"]:
            cause = f"; the first fault: {self.faults[0]}" if self.faults else ""
            raise UserError(f"{self.path} holds no usable episode{cause}")

    def _read_parts(self) -> Iterator[Recording]:
        parts = self._contents.parts
        try:
            for read in parts:
                try:
                    yield read()
                except UserError as error:
                    self._fault(str(error))
        finally:
            # A refused file is closed now, so that its user can mend it in the same process.
            if isinstance(parts, Generator):
                parts.close()

    def _fault(self, message: str) -> None:
        if not self._config.skip_faulty:
            raise UserError(message)
        self.faults.append(message)

    def _finite_episodes(self, recording: Recording) -> Rows:
        rows = recording.rows
        faulty: set[int] = set()
        episodes = np.cumsum(rows.is_first)
        steps = {recording.action_key: rows.action, recording.reward_key: rows.reward}
        lost = {recording.reward_key: rows.extras["dropped_reward"]} if rows.extras else {}
        for key, array in (*(rows.observation | steps).items(), *lost.items()):
            if array.dtype.kind == "f":
                fits = (np.abs(array) <= _LARGEST).reshape(len(array), -1).all(1)
                for row in np.flatnonzero(~fits).tolist():
                    if episodes[row] not in faulty:
                        self._fault(f"{recording.place(row)}: {key!r} is not finite in float32")
                        faulty.add(episodes[row])
        return only(rows, ~np.isin(episodes, list(faulty)))

    def _count(self, rows: Rows) -> None:
        reward = rows.reward.astype(np.float64) + rows.extras.get("dropped_reward", 0)
        is_empty = (rows.is_last & (rows.extras.get("dropped", 0) == 0))[rows.is_first]
        self._empty_episodes += int(is_empty.sum())
        self._returns.append(np.add.reduceat(reward, np.flatnonzero(rows.is_first))[~is_empty])
        self._counts["usable_steps"] += int((~rows.is_first).sum())
        self._counts["dropped_rows"] += int(np.sum(rows.extras.get("dropped", 0)))
        self._counts["terminated"] += int((rows.is_terminal & ~rows.is_first).sum())

    def _refuse_unused_keys(self) -> None:
        unused = [] if self._contents.takes_episode_length else ["episode_length"]
        if "action_repeat" in self._contents.settings:
            unused.append("action_repeat")
        if self._contents.spec:
            unused += ["actions", "clip_actions"]
        if not self._contents.columns:
            unused += ["time", "episode"]
        for key in unused:
            if getattr(self._config, key):
                cause = f"{self.path} has the format {self._contents.format}"
                raise UserError(f"dataset.{key} would do nothing: {cause}")


def _with_shrunk_frames(spec: Spec, side: int) -> Spec:
    """The spec that a dataset declares, once its frames are shrunk."""
    entries = list(spec.entries)
    for index, entry in enumerate(entries):
        if is_larger((1, *entry.shape), entry.dtype, side):
            shape = (side if i in entry.image_axes else x for i, x in enumerate(entry.source_shape))
            entries[index] = dataclasses.replace(entry, source_shape=tuple(shape))
    return dataclasses.replace(spec, entries=tuple(entries))


def _space_of(values: np.ndarray) -> spaces.Space:
    """The space of observations, [N, ...]. Bytes with three axes or two are frames."""
    if values.dtype == np.uint8 and values.ndim > 2:
        return spaces.Box(0, 255, values.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, values.shape[1:])


def _count_jumps(rows: Rows) -> int:
    """The number of steps that look like an unmarked reset."""
    vectors = [x.reshape(len(x), -1) for x in rows.observation.values() if x.dtype.kind == "f"]
    is_step = ~(rows.is_first | rows.is_unseen)[1:]
    if not vectors or not is_step.any():
        return 0
    distances = np.zeros(len(is_step))
    for vector in vectors:
        moves = np.diff(vector, axis=0)
        distances = np.maximum(distances, np.abs(moves, out=moves).max(1))
    distances = distances[is_step]
    return int((distances > _JUMP_FACTOR * np.quantile(distances, 0.95)).sum())
