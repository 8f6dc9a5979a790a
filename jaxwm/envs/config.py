"""Which environment to run, and how."""

import dataclasses
import functools
import importlib.util
import re
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium

from jaxwm import errors
from jaxwm.aliases import Settings
from jaxwm.envs import plugins, rendering
from jaxwm.envs.families import FAMILIES
from jaxwm.errors import UserError, unknown
from jaxwm.imports import as_reference
from jaxwm.integers import ceil_div
from jaxwm.settings import (
    PATH,
    RESUMABLE,
    Convert,
    Count,
    Environments,
    Natural,
    Needs,
    NoneOrSeveral,
    Range,
)

Split = Literal["train", "val"]


class Level(NamedTuple):
    """How far camera and colours may stray, and how many clips each split uses. None is all."""

    scale: float
    train: int | None
    val: int | None


LEVELS = {
    "easy": Level(0.1, 4, 4),
    "medium": Level(0.2, 8, 8),
    "hard": Level(0.3, None, None),
    "hard_bg": Level(0, None, None),
    "pse": Level(0, 2, None),
}

_IF_ON = Needs("difficulty", none_of=("none",))
_IF_MOVING = Needs("difficulty", one_of=tuple(name for name in LEVELS if LEVELS[name].scale))


@dataclasses.dataclass(frozen=True)
class DistractionConfig:
    """What changes in a dm_control task's frames, and never in its physics."""

    # The level of the Distracting Control Suite. `hard_bg` and `pse` change only the background.
    difficulty: Literal["none", "easy", "medium", "hard", "hard_bg", "pse"] = "none"
    # Distractions change at every simulator step. Otherwise they are drawn at each reset, and held.
    dynamic: Annotated[bool, _IF_ON] = True
    # Distracts by moving and rolling the camera.
    camera: Annotated[bool, _IF_MOVING] = True
    # Distracts by shifting the colours of materials.
    colour: Annotated[bool, _IF_MOVING] = True
    # Distracts by playing a video clip in place of the sky.
    background: Annotated[bool, _IF_ON] = True
    # Background clips: the DAVIS 2017 folder, or one with `train` and `val`. By default, generated.
    clips: Annotated[str | None, _IF_ON, Needs("background"), PATH] = None
    # The split of the background clips that evaluations use.
    evaluate_on: Annotated[Split, _IF_ON, Needs("background")] = "val"
    # Adds the undistracted frame as `clean_image`, a target for CoRe's decoder.
    paired: bool = False

    @property
    def is_on(self) -> bool:
        """Whether there is any distraction."""
        return self.difficulty != "none"

    def check(self) -> None:
        """Refuses a difficulty with all of its parts turned off."""
        moves = self.is_on and LEVELS[self.difficulty].scale and (self.camera or self.colour)
        if self.is_on and not (moves or self.background):
            raise UserError(f"nothing is left of the {self.difficulty} env.distraction")


@dataclasses.dataclass(frozen=True)
class GoalConfig:
    """How an evaluation draws its goals, and when one is reached."""

    # The decisions between a start and its goal, in the episode from which they are drawn.
    offset: Annotated[int, Range(1, 10**5)] = 25
    # The decisions within which a goal must be reached. By default twice the offset, or 50 more
    # than it if that is less.
    budget: Count | None = None
    # The distance within which a goal is reached. By default the environment's `goal_tolerance`,
    # or 0.05 for each of dm_control's joints, or else a fifth of a goal's usual distance.
    tolerance: Annotated[float, Range(1e-30)] | None = None

    @property
    def decisions(self) -> int:
        """`budget`, or its default."""
        return self.budget or self.offset + min(self.offset, 50)


# Hafner et al. 2019, appendix A.
_PUBLISHED_REPEATS = {
    "cartpole": 8,
    "reacher": 4,
    "cheetah": 4,
    "finger": 2,
    "ball_in_cup": 4,
    "walker": 2,
}
# Camera 0 shows the quadruped as a speck. Dreamer and DrQ-v2 use this one.
_USUAL_CAMERAS = {"quadruped": 2}
_IF_RENDERED = Needs("renders_observations", "the agent sees no frames that jaxwm renders")

_UNLESS_RENDERED = Needs("renders_observations", "jaxwm renders the frames", one_of=(False,))
# Their usual camera keeps the body in the middle of the frame.
_CENTRED_DOMAINS = ("cheetah", "finger", "hopper", "humanoid", "quadruped", "walker")
# A worker process with MuJoCo and its renderer, and one with little more than NumPy.
_MUJOCO_WORKER_BYTES = 150 * 2**20
_PLAIN_WORKER_BYTES = 40 * 2**20
_PREFIXES = ("dmc", "gym", "atari", "crafter", "meta", "playground")
_DM_CONTROL_STEPS = 1000
_MAX_TARGET_SIZE = 2**20
# A budget that follows the time limit has this many episodes, or this many steps if that is more.
_EPISODES, _LEAST_STEPS = 400, 20_000
# However long episodes are, it has this many.
_LEAST_EPISODES = 20

NO_ENV = "none"
DOT = "jaxwm.envs.dot:Dot"

Rendering = Literal["standard", "fast"]


@dataclasses.dataclass(frozen=True)
class EnvConfig:
    """The `env` section of a config."""

    # The environment: dmc/<domain>-<task>, gym/<id>, atari/<game>, crafter/reward, meta/<family>,
    # playground/<task> or package.module:factory. From Python, also the factory itself. With
    # `none`, a world model learns from a dataset alone.
    name: Annotated[str, Convert(as_reference)] = "dmc/cheetah-run"
    # What a built-in task shows the agent. A factory's environment is taken as it comes.
    observation: Literal["pixels", "state"] = "pixels"
    # Simulator steps for which one decision holds.
    action_repeat: Annotated[int, Range(1, 10**4)] = 1
    # Environments that collect side by side.
    count: Environments = 1
    # Side, in pixels, of the frames that jaxwm renders.
    image_size: Annotated[int, Range(8, 1024), _IF_RENDERED] = 64
    # The dm_control camera. By default that of pixel benchmarks: 2 for the quadruped, and else 0.
    camera: NoneOrSeveral | None = None
    # "fast" leaves out dm_control's shadows and reflections, and gives round shapes fewer faces.
    rendering: Rendering = "standard"
    # Truncates episodes after this many simulator steps.
    time_limit: Count | None = None
    # The time limit that the environment keeps itself, or 0 for none. Small variants derive their
    # discount and budget from it. By default, a factory or a gym/ task is asked when a run starts.
    episode_steps: Natural | None = None
    # Whether the environment's own observation has an image, for `tdmpc2:cpu` to choose its
    # settings. By default, a run looks when it starts.
    has_images: Annotated[bool | None, _UNLESS_RENDERED] = None
    # The entries of an observation that are used, as names or patterns. By default, all.
    observation_keys: tuple[str, ...] = ()
    # The entries of an observation that are images, and so are rounded to bytes. All others are
    # numbers. By default, those that look like frames, as long as rounding loses nothing.
    images: Annotated[tuple[str, ...] | None, _UNLESS_RENDERED] = None
    # Keeps discrete actions to those that an `action_mask` allows: an entry of the observation or
    # of `info`, or the method `action_masks`. By default it does, except for an agent of your own.
    action_mask: bool | None = None
    # Shows the entry `privileged_state` to critics alone. Otherwise it is an input like any other.
    # By default it does, except for an agent of your own.
    privileged_state: bool | None = None
    # Stands in for infinite action bounds: they become minus and plus this.
    action_limit: Annotated[float, Range(1e-6)] | None = None
    # Keyword arguments for the factory, `gymnasium.make` or the dm_control task.
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Entries of the environment's `info` that are stored as targets for a loss, each with its count
    # of numbers, as in `env.info_targets.position=2`. No encoder sees them.
    info_targets: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Picks one task of a family, such as a goal's position. By default, a fixed random one.
    task_vector: Annotated[
        tuple[float, ...], Needs("agent.adapts", "the dataset has the tasks", one_of=(False,))
    ] = ()
    # Runs each environment in a process of its own. By default, only when there are several.
    workers: Annotated[bool | None, RESUMABLE] = None
    # Seconds after which an environment's silent worker process counts as hung.
    timeout: Annotated[float, Range(0.1, 10**9), RESUMABLE] = 300.0
    # Lets jaxwm repeat an episode's actions without looking, to rebuild it on resume and for the
    # plan video. By default not for a factory, which may drive hardware.
    repeatable: Annotated[bool | None, RESUMABLE] = None
    # Resumes a run although its environment's code has been edited since.
    allow_edits: Annotated[bool, RESUMABLE] = False
    # Accepts wrappers that keep statistics across episodes, such as `NormalizeObservation`. Nothing
    # saves those, so one policy gets different scores in its run, in `evaluate` and once exported.
    stateful_wrappers: Annotated[bool, RESUMABLE] = False
    distraction: DistractionConfig = DistractionConfig()

    # Not settings: `Config.evaluation_env` sets them.
    goals: GoalConfig | None = dataclasses.field(default=None, compare=False, repr=False)
    is_for_evaluation: bool = dataclasses.field(default=False, compare=False, repr=False)
    # Nor is this: a `Pool` sets it, once it has seen what the factory returns.
    has_jax_factory: bool = dataclasses.field(default=False, compare=False, repr=False)

    @functools.cached_property
    def family(self) -> str:
        """The kind of environment that `name` gives: its prefix, such as "dmc", or "factory"."""
        prefix = self.name.partition("/")[0]
        return prefix if prefix in _PREFIXES or not self.exists else "factory"

    @property
    def exists(self) -> bool:
        """Whether there is an environment at all."""
        return self.name != NO_ENV

    @property
    def task(self) -> str:
        """The name without its family."""
        return self.name.removeprefix(f"{self.family}/")

    @property
    def domain(self) -> str:
        """The body of a dm_control or Playground task, such as "ball_in_cup". Otherwise empty."""
        if self.family == "playground":
            name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", self.task).lower()
            return next((x for x in _PUBLISHED_REPEATS if name.startswith(x)), name.split("_")[0])
        return self.task.partition("-")[0] if self.family == "dmc" else ""

    @property
    def task_family(self) -> str:
        """The name of a built-in family of tasks, such as "grid". Otherwise empty."""
        return self.task if self.family == "meta" else ""

    @property
    def is_jax(self) -> bool:
        """Whether it is known to be written in JAX, and so is stepped on the devices."""
        return self.family == "playground" or self.has_jax_factory

    @property
    def is_control_suite(self) -> bool:
        """Whether it is a task of dm_control's, paying at most 1 a step until a time limit."""
        return self.family in ("dmc", "playground")

    @property
    def step_limit(self) -> int | None:
        """The steps after which jaxwm truncates an episode: `time_limit`, or its default."""
        return self.time_limit or (_DM_CONTROL_STEPS if self.family == "playground" else None)

    @property
    def may_have_own_limit(self) -> bool:
        """Whether the environment has yet to be asked for `episode_steps`."""
        return self.episode_steps is None and self.family in ("factory", "gym")

    @property
    def horizon(self) -> int | None:
        """The most decisions in an episode of a built-in family of tasks."""
        family = FAMILIES.get(self.task_family)
        return ceil_div(family.horizon, self.action_repeat) if family else None

    @property
    def renders_observations(self) -> bool:
        """Whether jaxwm draws the frames that the agent sees."""
        return self.family not in ("factory", NO_ENV) and self.observation == "pixels"

    @property
    def has_margin(self) -> bool:
        """Whether its frames are known to show nothing of importance where a crop would cut."""
        is_usual_view = self.camera_id == _USUAL_CAMERAS.get(self.domain, 0)
        is_centred = self.family == "dmc" and self.domain in _CENTRED_DOMAINS and is_usual_view
        return is_centred or self.name == DOT

    @property
    def has_empty_edges(self) -> bool:
        """Whether nothing is lost with the pixel or two that strided convolutions pass over."""
        return self.has_margin or (self.family == "dmc" and self.domain != "point_mass")

    @property
    def worker_bytes(self) -> int:
        """About how much memory a worker process takes."""
        is_heavy = self.family == "dmc" or self.renders_observations
        return _MUJOCO_WORKER_BYTES if is_heavy else _PLAIN_WORKER_BYTES

    @property
    def own_limit(self) -> int | None:
        """The simulator steps after which the task itself ends an episode, if that is known."""
        horizon = self.horizon and self.horizon * self.action_repeat
        return (
            self.episode_steps or horizon or (_DM_CONTROL_STEPS if self.is_control_suite else None)
        )

    @property
    def camera_id(self) -> int:
        """The dm_control camera that is used: `camera`, or its default."""
        usual = _USUAL_CAMERAS.get(self.domain, 0) if self.family == "dmc" else 0
        return usual if self.camera is None else self.camera

    @property
    def uses_workers(self) -> bool:
        """Whether each environment has a process of its own: `workers`, or its default."""
        return not self.is_jax and (self.count > 1 if self.workers is None else self.workers)

    @property
    def repeats_actions(self) -> bool:
        """Whether an episode's actions may be played again: `repeatable`, or its default."""
        is_simulated = self.family != "factory" or self.is_jax
        return is_simulated if self.repeatable is None else self.repeatable

    @property
    def split(self) -> Split:
        """The split of the clips that its backgrounds come from."""
        return self.distraction.evaluate_on if self.is_for_evaluation else "train"

    def check(self) -> None:
        """Refuses a name of no known form, and settings that its family would ignore."""
        if self.family == "factory" and ":" not in self.name:
            raise unknown_env_name(self.name)
        if self.family == "meta" and self.task not in FAMILIES:
            raise unknown("env.name", self.name, [f"meta/{name}" for name in FAMILIES])
        if self.family == "playground" and self.observation == "pixels":
            raise UserError("playground/ tasks show no pixels; set env.observation=state")
        for key, size in self.info_targets.items():
            if type(size) is not int or not 1 <= size <= _MAX_TARGET_SIZE:
                raise UserError(
                    f"env.info_targets.{key} must be its count of numbers, from 1 to "
                    f"{_MAX_TARGET_SIZE:,}, not {size!r}"
                )
        distracts = self.distraction.is_on or self.distraction.paired
        if distracts and not (self.family == "dmc" and self.renders_observations):
            raise UserError(
                "env.distraction applies only to dmc/ tasks with env.observation=pixels"
            )
        for key, is_set in {"camera": self.camera, "rendering": self.rendering == "fast"}.items():
            if is_set and self.family != "dmc":
                raise UserError(f"env.{key} applies only to dmc/ tasks, not to {self.name}")


def published_action_repeat(env: EnvConfig) -> int:
    """PlaNet's repeat for its six domains, 2 for other dm_control tasks, and otherwise 1."""
    return _PUBLISHED_REPEATS.get(env.domain, 2) if env.is_control_suite else 1


def game_defaults(env: EnvConfig) -> Settings:
    """The settings under which a game's scores are published, whatever the agent."""
    if env.family not in ("atari", "crafter"):
        return {}
    frames = {"env.observation": "pixels", "env.image_size": min(env.image_size, 64)}
    return frames | {"env.action_repeat": 4 if env.family == "atari" else 1}


def episode_limit(env: EnvConfig) -> int:
    """The most simulator steps in an episode, where that is declared. Otherwise, dm_control's."""
    limits = [env.step_limit, env.episode_steps, env.horizon and env.horizon * env.action_repeat]
    if env.family == "dmc":
        limits.append(_DM_CONTROL_STEPS)
    if env.family == "gym":
        limits.append(env.options.get("max_episode_steps", plugins.registered_limit(env.task)))
    return min((x for x in limits if isinstance(x, int) and x > 0), default=_DM_CONTROL_STEPS)


def discount_for(env: EnvConfig, usual: float) -> float:
    """`usual`, or less where that looks beyond a fifth of an episode, as in TD-MPC2."""
    if not env.episode_steps:
        return usual
    return min(max(1 - 5 / ceil_div(episode_limit(env), env.action_repeat), 0.95), usual)


def budget_for(env: EnvConfig, usual: int) -> int:
    """The `usual` simulator steps, or fewer for short episodes, or more for very long ones."""
    if not env.episode_steps:
        return usual
    limit = episode_limit(env)
    return max(min(max(_EPISODES * limit, _LEAST_STEPS), usual), _LEAST_EPISODES * limit)


# The names of the built-in environments, for telling a user which one was meant.


def dm_control_tasks() -> dict[str, tuple[str, str]]:
    """The domain and task of each dmc/ name. MuJoCo's back end must have been chosen."""
    if not importlib.util.find_spec("dm_control"):
        raise UserError(
            "dmc/ tasks need dm_control, which on Python 3.13 must be installed by itself: "
            'pip install --no-deps "dm_control==1.0.54"'
        )
    suite = importlib.import_module("dm_control.suite")
    return {f"dmc/{domain}-{task}": (domain, task) for domain, task in suite.ALL_TASKS}


def unknown_env_name(name: str) -> UserError:
    """The error for an `env.name` that starts with no family, and names no factory."""
    rendering.choose_backend(required=False)
    known = [*dm_control_tasks()] if importlib.util.find_spec("dm_control") else []
    known += [f"meta/{family}" for family in FAMILIES]
    known += [f"gym/{task_id}" for task_id in gymnasium.registry]
    if plugins.usual_for(name):
        known.append(f"gym/{name}")
    if errors.nearest_names(name, known):
        return unknown("env.name", name, known)
    return UserError(
        f"env.name {name!r} must look like 'dmc/cartpole-swingup', 'gym/Pendulum-v1', "
        "'atari/pong', 'meta/point-robot' or 'package.module:factory'"
    )
