"""Whether a dataset was recorded on the task that is to learn from it."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gymnasium.envs.registration import EnvSpec

from jaxwm import redaction
from jaxwm.aliases import Json
from jaxwm.data.config import DatasetConfig
from jaxwm.data.recording import Contents, Recording
from jaxwm.data.rows import Rows
from jaxwm.envs import plugins, tasks
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.spaces import read_action
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.integers import ceil_div

# The largest action repeat that is inferred from short episodes, which may simply have been cut.
_MAX_INFERRED_REPEAT = 8
# Rounding may put a state on the other side of a rule's bound in this share of the episodes.
_BORDERLINE_SHARE = 0.1
_REWARD_SLACK = 1.001
# Options and wrappers that leave a task as it is.
_NEUTRAL_OPTIONS = ("impl", "render_mode", "width", "height", "max_episode_steps")
_NEUTRAL_WRAPPERS = ("RecordEpisodeStatistics", "RecordVideo", "TimeLimit", "OrderEnforcing")


class Agreement:
    """Refuses a dataset that conflicts with a task: by its header at once, and then by its rows."""

    def __init__(
        self, path: Path, contents: Contents, config: DatasetConfig, env: EnvConfig, spec: Spec
    ) -> None:
        self._path = path
        self._config = config
        self._env = env
        self._repeat = config.action_repeat or contents.settings.get("action_repeat")
        self._rule = None if spec.images or env.observation_keys else tasks.termination(env)
        if tasks.termination(env) == "never":
            self._rule = "never"
        self._episodes = self._odd_endings = self._longest = self._longest_unmarked = 0
        self._odd_reward: float | None = None
        self._assumed_limit = contents.assumed_limit
        self._require_repeat(self._repeat or env.action_repeat, "was recorded with")
        if config.strict:
            if not config.actions:
                _require_same_actions(path, contents, env, spec)
            if others := list(_other_settings(contents, env)):
                self._refuse(f"was recorded with {', '.join(others)}")

    def add(self, recording: Recording, rows: Rows) -> None:
        """Takes in a recording, and its `rows` as the agent sees them."""
        starts = np.flatnonzero(rows.is_first)
        longest = int(np.diff(starts, append=len(rows.reward)).max()) - 1
        self._episodes += len(starts)
        self._longest = max(self._longest, longest)
        if recording.may_hide_resets:
            self._longest_unmarked = max(self._longest_unmarked, longest)
        # dm_control pays from 0 to 1 in each simulator step.
        is_odd = (rows.reward < 0) | (rows.reward > self._env.action_repeat * _REWARD_SLACK)
        if self._env.is_control_suite and self._rule and is_odd.any():
            self._odd_reward = float(rows.reward[is_odd][0])
        if self._rule == "never":
            self._odd_endings += int(rows.is_terminal.sum())
        elif self._rule:
            is_odd = tasks.TERMINATION_RULES[self._rule](rows.observation) != rows.is_terminal
            is_odd &= ~rows.is_first & ~rows.is_unseen
            self._odd_endings += int(np.logical_or.reduceat(is_odd, starts).sum())

    def finish(self) -> None:
        """Refuses what only all the episodes show."""
        if not self._config.strict:
            return
        env = self._env
        steps = env.own_limit or env.time_limit
        limit = steps and ceil_div(steps, env.action_repeat)
        if steps and self._longest_unmarked > steps // (self._repeat or 1):
            raise UserError(
                f"{self._path} has an episode of {self._longest_unmarked:,} steps and marks no "
                f"time limit, but {env.name} ends after {steps:,}; set dataset.episode_length to "
                "the rows in each episode"
            )
        if not self._repeat:
            self._require_repeat(self._inferred_repeat(), "has episodes whose length implies")
        reaches_limit = bool(limit) and self._longest >= (limit or 0) - 1
        if self._assumed_limit not in (None, limit) and (self._assumed_limit or reaches_limit):
            raise UserError(
                f"{self._path} does not say whether its longest episodes "
                "terminated; set dataset.episode_length to its time limit in decisions"
            )
        if self._odd_reward is not None:
            self._refuse(
                f"has a reward of {self._odd_reward:.4g}, and a decision of {env.name} pays from 0 "
                f"to {env.action_repeat}"
            )
        is_timed = self._config.terminals_are_timeouts
        if self._rule == "never" and self._odd_endings:
            self._refuse(
                f"has {self._odd_endings:,} episodes that terminate, which those of {env.name} "
                "never do. If they reached a time limit, set dataset.terminals_are_timeouts=true"
            )
        elif not is_timed and self._odd_endings > _BORDERLINE_SHARE * self._episodes:
            self._refuse(
                f"has {self._odd_endings:,} of {self._episodes:,} episodes that do not terminate "
                f"where {env.name} does"
            )

    def _inferred_repeat(self) -> int:
        """From the longest episode, for a file that records no action repeat."""
        env, limit = self._env, self._env.own_limit
        # Only dm_control's episodes are always whole. A table may lack a step or two of each.
        repeats = range(1, _MAX_INFERRED_REPEAT + 1) if env.is_control_suite else (1,)
        for repeat in (env.action_repeat, *repeats) if limit else ():
            if 0 <= ceil_div(limit or 0, repeat) - self._longest <= 2:
                return repeat
        if env.action_repeat > 1:
            raise UserError(
                f"{self._path} does not record its action repeat, and env.action_repeat is "
                f"{env.action_repeat}; set dataset.action_repeat to that of the data"
            )
        return 1

    def _require_repeat(self, repeat: int, evidence: str) -> None:
        if repeat != self._env.action_repeat:
            raise UserError(
                f"{self._path} {evidence} action repeat {repeat}, but env.action_repeat is "
                f"{self._env.action_repeat}"
            )

    def _refuse(self, conflict: str) -> None:
        raise UserError(
            f"{self._path} {conflict}. To learn from another task's data on purpose, set "
            "dataset.strict=false"
        )


def _require_same_actions(path: Path, contents: Contents, env: EnvConfig, spec: Spec) -> None:
    if contents.action_space is None:
        return
    ours = spec.action
    theirs = read_action(contents.action_space, env.action_limit or np.inf)
    is_bounded = np.isfinite(theirs.low + theirs.high).all()
    own_bounds, bounds = (np.array(x.low + x.high) for x in (ours, theirs))
    is_alike = ours.size == theirs.size and ours.choices == theirs.choices
    if not is_alike or (is_bounded and not np.allclose(own_bounds, bounds, rtol=1e-3)):
        declared, own = (Spec((), x).describe()["action"] for x in (theirs, ours))
        raise UserError(
            f"{path} declares its action as {declared}, and the environment's is {own}. If -1 and "
            "1 stand for the environment's bounds, set dataset.actions=scaled"
        )


def _other_settings(contents: Contents, env: EnvConfig) -> Iterator[str]:
    """Each recorded setting that is not the environment's."""
    known = contents.settings
    name = known.get("name", env.name)
    # Minari's id says nothing of what a factory returns.
    if _plain(name) != _plain(env.name) and not (contents.gym_spec and env.family == "factory"):
        yield f"env.name={name}"
        return
    if contents.gym_spec and env.family == "gym":
        yield from _other_gym_settings(contents.gym_spec, env)
    yield from _other_options(known.get("options", env.options), env.options)
    vector = contents.tasks[0].vector if len(contents.tasks) == 1 else known.get("task_vector")
    if vector is not None and vector != env.task_vector:
        yield f"env.task_vector={','.join(map(str, vector))}"
    if not env.renders_observations:
        return
    distraction = known.get("distraction", {})
    scene = {
        "camera": (known.get("camera"), env.camera_id),
        "rendering": (known.get("rendering"), env.rendering),
        "distraction.difficulty": (distraction.get("difficulty"), env.distraction.difficulty),
    }
    yield from (f"env.{key}={x}" for key, (x, own) in scene.items() if x not in (None, own))
    if env.distraction.is_on and distraction.get("split") == "val":
        yield "the validation clips, which would then no longer be held out"


def _other_gym_settings(recorded: EnvSpec, env: EnvConfig) -> Iterator[str]:
    usual = plugins.usual_options(env.task)
    yield from _other_options(usual | recorded.kwargs, usual | env.options)
    own = plugins.registered(env.task)
    harmless = {*_NEUTRAL_WRAPPERS, *(x.name for x in (own.additional_wrappers if own else ()))}
    names = (wrapper.name for wrapper in recorded.additional_wrappers)
    yield from (f"the wrapper {name}" for name in names if name not in harmless)


def _other_options(recorded: Json, own: Json) -> Iterator[str]:
    theirs, ours = map(redaction.redacted, (recorded, own))
    for key in sorted((theirs.keys() | ours.keys()) - set(_NEUTRAL_OPTIONS)):
        value = theirs.get(key)
        # As JSON, a tuple equals the list that was stored for it.
        stored, chosen = (json.loads(json.dumps(x, default=str)) for x in (value, ours.get(key)))
        if stored != chosen and redaction.WITHHELD not in (stored, chosen):
            yield f"env.options.{key}={value}" if key in theirs else f"no env.options.{key}"


def _plain(name: str) -> str:
    """A name without the module that only says where to find it."""
    module, _, rest = name.rpartition(":")
    if module.startswith("gym/"):
        return f"gym/{rest}"
    return f"{module.rpartition('.')[2]}:{rest.strip('<>')}" if module else name
