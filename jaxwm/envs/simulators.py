"""Gives Gymnasium, dm_env, Atari and Crafter one interface, still in their own units."""

import collections
import contextlib
import copy
import functools
import importlib
import importlib.util
import inspect
import logging
import random
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from PIL import Image

from jaxwm.aliases import PyTree
from jaxwm.envs import plugins, spaces, tasks
from jaxwm.envs.config import EnvConfig, dm_control_tasks
from jaxwm.envs.families import FAMILIES
from jaxwm.envs.spec import ACTION_MASK
from jaxwm.errors import UserError, unknown
from jaxwm.imports import import_object

# The observation, reward, terminated, truncated and info. Only the two flags have been checked.
StepResult = tuple[PyTree, object, bool, bool, object]

# Imported only when it is needed, so that other environments need no JAX.
_JAX_SIMULATOR = "jaxwm.jax_envs.environment:JaxSimulator"


class Simulator(Protocol):
    """An environment in its own units, with no action repeat."""

    observation_space: gymnasium.Space
    action_space: gymnasium.Space

    def reset(self, seed: int) -> PyTree:
        """Starts an episode and returns its first observation."""

    def step(self, action: np.ndarray | int) -> StepResult:
        """Takes one simulator step."""

    def render(self, size: int) -> np.ndarray:
        """Draws the scene as uint8 [size, size, 3]."""

    def close(self) -> None:
        """Releases the simulator and its renderer."""


def make_simulator(config: EnvConfig, render_size: int | None) -> Simulator:
    """Builds `config.name`, able to draw frames up to `render_size` if that is given."""
    if config.distraction.is_on:
        return DistractedSimulator(config, render_size)
    if config.family == "dmc":
        return SuiteSimulator(config, render_size)
    if config.family == "meta":
        return GymSimulator(_load_family(config, render_size))
    if config.family == "atari":
        return Atari(config)
    if config.family == "crafter":
        return Crafter(config)
    if config.family == "playground":
        return import_object(_JAX_SIMULATOR)(config)
    env = _load_gymnasium(config, render_size) if config.family == "gym" else _load_own(config)
    if not config.stateful_wrappers:
        refuse_stateful_wrappers(env[0] if isinstance(env, tuple) and env else env, _is_jax(env))
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise UserError("expected one environment, got a vector of them; env.count makes copies")
    if _is_jax(env):
        return import_object(_JAX_SIMULATOR)(config, env)
    if hasattr(env, "observation_space"):
        return GymSimulator(env)
    if hasattr(env, "observation_spec"):
        return DmEnvSimulator(env, config.camera_id)
    raise UserError(f"expected a Gymnasium, dm_env or JAX environment, got {type(env).__name__}")


def _is_jax(env: Any) -> bool:
    """Whether its `step` takes a state beside the action. gymnax pairs it with parameters."""
    if isinstance(env, tuple) and len(env) == 2:
        return _is_jax(env[0])
    if hasattr(env, "step_env"):
        return True
    if isinstance(env, gymnasium.Env) or not callable(getattr(env, "step", None)):
        return False
    try:
        parameters = inspect.signature(env.step).parameters.values()
    except ValueError:  # It is written in C.
        return False
    return sum(x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD for x in parameters) > 1


def resized_frame(frame: object, size: int) -> np.ndarray:
    """What an environment has drawn, as uint8 [size, size, 3]."""
    if not isinstance(frame, np.ndarray):
        came = type(frame).__name__
        raise UserError(f"expected an RGB array (render_mode='rgb_array'), got {came}")
    if frame.dtype != np.uint8 or frame.shape[2:] not in ((), (3,), (4,)) or frame.ndim < 2:
        raise UserError(f"expected uint8 [H, W, 3], got {frame.dtype} {list(frame.shape)}")
    image = Image.fromarray(frame).convert("RGB")
    return np.asarray(image.resize((size, size), Image.Resampling.BOX))


class GymSimulator:
    """A Gymnasium environment."""

    def __init__(self, env: gymnasium.Env) -> None:
        self.env = env
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self._info: object = None

    @property
    def time_limit(self) -> object:
        """The time limit that a `TimeLimit` wrapper or an attribute of a usual name gives."""
        names = "_max_episode_steps", "max_episode_steps", "max_steps"
        return next(filter(None, map(self.method, names)), None)

    def action_mask(self) -> Any:
        """What the last `info`, or else the method `action_masks`, says is allowed now."""
        if isinstance(self._info, Mapping) and ACTION_MASK in self._info:
            mask = self._info[ACTION_MASK]
        else:
            method = self.method("action_masks")
            mask = method() if callable(method) else None
        # Gymnasium masks a MultiDiscrete with one array for each element.
        return np.hstack(mask) if isinstance(mask, tuple) else mask

    def method(self, name: str) -> Callable | None:
        """The environment's method of this name, under any wrappers, if it has one."""
        find = getattr(self.env, "get_wrapper_attr", functools.partial(getattr, self.env))
        with contextlib.suppress(AttributeError):
            return find(name)
        return None

    def reset(self, seed: int) -> PyTree:
        self._use_own_gl_context()
        observation, self._info = _unpack(self.env.reset(seed=seed), "observation", "info")
        return observation

    def step(self, action: np.ndarray | int) -> StepResult:
        self._use_own_gl_context()
        parts = ("observation", "reward", "terminated", "truncated", "info")
        observation, reward, terminated, truncated, info = _unpack(self.env.step(action), *parts)
        self._info = info
        terminated = _flag("terminated", terminated)
        return observation, reward, terminated, _flag("truncated", truncated), info

    def render(self, size: int) -> np.ndarray:
        self._use_own_gl_context()
        return resized_frame(self.env.render(), size)

    def close(self) -> None:
        self.env.close()

    def _use_own_gl_context(self) -> None:
        """Makes this environment's GL context current, since a wrapper may draw within any call.

        Gymnasium's MuJoCo tasks assume that no other has been drawn or closed in the process.
        """
        renderer = getattr(getattr(self.env, "unwrapped", None), "mujoco_renderer", None)
        if viewer := getattr(renderer, "viewer", None):
            viewer.make_context_current()


class DmEnvSimulator:
    """A dm_env environment, from dm_control or not."""

    def __init__(self, env: Any, camera: int) -> None:
        self._env = env
        self._camera = camera
        self.observation_space = spaces.from_dm_env(env.observation_spec())
        self.action_space = spaces.from_dm_env(env.action_spec())
        self.time_limit = getattr(env, "_step_limit", None)  # dm_control's own name for it.

    def reset(self, seed: int) -> PyTree:
        # dm_env has no seeding call. These are the generators of the suite and of Composer.
        task = getattr(self._env, "task", None)
        for generator in (getattr(task, "random", None), getattr(self._env, "random_state", None)):
            if isinstance(generator, np.random.RandomState):
                generator.seed(seed)
        return self._env.reset().observation

    def step(self, action: np.ndarray | int) -> StepResult:
        step = self._env.step(action)
        terminated = bool(step.last() and step.discount == 0)
        return step.observation, step.reward, terminated, step.last() and not terminated, {}

    def render(self, size: int) -> np.ndarray:
        return self._env.physics.render(size, size, self._camera)

    def close(self) -> None:
        if hasattr(getattr(self._env, "physics", None), "free"):
            self._env.physics.free()
        self._env.close()


class SuiteSimulator(DmEnvSimulator):
    """A task of dm_control's suite. It keeps its cameras: making one takes as long as a frame."""

    def __init__(self, config: EnvConfig, render_size: int | None) -> None:
        super().__init__(_load_dm_control(config, render_size), config.camera_id)
        self._cameras: dict[int, Any] = {}
        self.physics = self._env.physics

    def joint_differences(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The motion from one `qpos` to another. A hinge with no limit takes the shorter way."""
        mujoco, model = importlib.import_module("mujoco"), self.physics.model
        mujoco.mj_differentiatePos(model.ptr, motion := np.zeros(model.nv), 1, first, second)
        spins = (model.jnt_type == int(mujoco.mjtJoint.mjJNT_HINGE)) & (model.jnt_limited == 0)
        return np.where(spins[model.dof_jntid], (motion + np.pi) % (2 * np.pi) - np.pi, motion)

    def render(self, size: int) -> np.ndarray:
        if size not in self._cameras:
            camera = import_object("dm_control.mujoco:Camera")
            self._cameras[size] = camera(self._env.physics, size, size, self._camera)
        return self._cameras[size].render().copy()


class DistractedSimulator(SuiteSimulator):
    """A dm_control task under distractions. If they are paired, `twin` follows it without them."""

    def __init__(self, config: EnvConfig, render_size: int | None) -> None:
        from jaxwm.envs.distractions import Scene  # SciPy would slow every worker's start.

        super().__init__(config, render_size)
        self.scene = Scene(self._env.physics, config)
        self.twin = SuiteSimulator(config, render_size) if config.distraction.paired else None

    def reset(self, seed: int) -> PyTree:
        if self.twin:
            self.twin.reset(seed)
        observation = super().reset(seed)
        self.scene.reset(seed)
        return observation

    def step(self, action: np.ndarray | int) -> StepResult:
        if self.twin:
            self.twin.step(action)
        self.scene.advance()
        return super().step(action)

    def render(self, size: int) -> np.ndarray:
        with self.scene.showing():
            return super().render(size)

    def close(self) -> None:
        if self.twin:
            self.twin.close()
        super().close()


def _unpack(result: object, *names: str) -> tuple:
    if not isinstance(result, tuple) or len(result) != len(names):
        came = f"a {len(result)}-tuple" if isinstance(result, tuple) else type(result).__name__
        raise UserError(f"expected Gymnasium's ({', '.join(names)}), got {came}")
    return result


def _flag(name: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    array = np.asarray(value)
    if value is not None and (array.size != 1 or array.dtype.kind not in "biuf"):
        raise UserError(f"{name}: expected true or false, got {reprlib.repr(value)}")
    return bool(value)


def _load_own(config: EnvConfig) -> Any:
    factory = import_object(config.name)
    plugins.mend_robotics_if_loaded()
    return factory(**config.options)


def _load_gymnasium(config: EnvConfig, render_size: int | None) -> gymnasium.Env:
    module, _, name = config.task.rpartition(":")
    if module:
        import_object(f"{module}:__name__")  # Importing it registers the id.
    options: dict[str, Any] = {"render_mode": "rgb_array"} if render_size else {}
    if task := tasks.find(config):
        name = task.base or name
        options = {**task.options, **options}
    plugins.register(name)
    untimed = {"max_episode_steps": -1} if config.goals else {}  # A goal has its own budget.
    try:
        # Our own checks cover Gymnasium's, at every step, and name the key.
        env = gymnasium.make(name, disable_env_checker=True, **options | config.options | untimed)
    except gymnasium.error.Error as error:
        # Gymnasium says why an old version is gone, and takes a bare name for the newest.
        is_bare = any(task_id.startswith(f"{name}-v") for task_id in gymnasium.registry)
        is_old = isinstance(error, gymnasium.error.DeprecatedEnv)
        if name in gymnasium.registry or is_bare or is_old:
            raise
        known = (f"gym/{id}" for id in (*gymnasium.registry, *tasks.TASKS))
        raise unknown("env.name", config.name, known) from None
    if render_size and hasattr(env.unwrapped, "mujoco_renderer"):
        # The camera aims at whatever the first frame shows, which must not depend on the episode.
        env.reset(seed=0)
        env.render()
    return plugins.Kitchen(env) if name == "FrankaKitchen-v1" else env


def _load_family(config: EnvConfig, render_size: int | None) -> gymnasium.Env:
    family = FAMILIES[config.task]
    env = import_object(family.factory)("rgb_array" if render_size else None, **config.options)
    env.set_task(env.draw_tasks(np.random.default_rng(0), 1, 0)[0])
    return gymnasium.wrappers.TimeLimit(env, family.horizon)


def _is_news(record: logging.LogRecord) -> bool:
    """False for MuJoCo's notice about the cheetah's own file, which every worker would print."""
    return "'settotalmass' is deprecated" not in record.getMessage()


def _load_dm_control(config: EnvConfig, render_size: int | None) -> Any:
    known = dm_control_tasks()
    suite = importlib.import_module("dm_control.suite")
    if config.name not in known:
        raise unknown("env.name", config.name, known)
    logging.getLogger("absl").addFilter(_is_news)
    env = suite.load(*known[config.name], task_kwargs={"random": 0, **config.options})
    model = env.physics.model
    if render_size and config.camera_id >= model.ncam:
        raise UserError(f"env.camera is {config.camera_id}, but the task has {model.ncam} cameras")
    if render_size:
        # A software renderer pays for the whole buffer and shadow map, however small the frame.
        model.vis.global_.offwidth = model.vis.global_.offheight = render_size
        model.vis.quality.shadowsize = max(256, 4 * config.image_size)
    if config.rendering == "fast":
        model.vis.quality.shadowsize = 0
        model.vis.quality.numslices = 12
        model.vis.quality.numstacks = 6
        model.mat_reflectance[:] = 0
    return env


# Atari 100k and Crafter, as DreamerV3 plays them.

_MOST_NO_OPS = 30
_CRAFTER_TASKS = ("reward", "noreward")


class Atari:
    """A game with its own actions alone, none of them sticky, and up to 30 no-ops at the start.

    A step is one frame. Losing a life ends nothing, and rewards are not clipped. The state is the
    console's memory.
    """

    def __init__(self, config: EnvConfig) -> None:
        _require("ale_py", config)
        games = import_object("ale_py.roms:get_all_rom_ids")()
        if config.task not in games:
            raise unknown("env.name", config.name, [f"atari/{game}" for game in games])
        options = {"repeat_action_probability": 0.0, "max_num_frames_per_episode": 108_000}
        make = import_object("ale_py.env:AtariEnv")
        self._env = make(config.task, obs_type="ram", frameskip=1, **options | config.options)
        self._screens: collections.deque[np.ndarray] = collections.deque(maxlen=2)
        self.observation_space = self._env.observation_space
        self.action_space = self._env.action_space

    def reset(self, seed: int) -> np.ndarray:
        self._env.reset(seed=seed)
        console = self._env.ale
        for _ in range(np.random.default_rng(seed).integers(_MOST_NO_OPS + 1)):
            console.act(0)
            if console.game_over():
                console.reset_game()
        self._screens.clear()
        self._screens.append(console.getScreenRGB())
        return console.getRAM()

    def step(self, action: np.ndarray | int) -> "StepResult":
        memory, reward, terminated, truncated, _ = self._env.step(action)
        self._screens.append(self._env.ale.getScreenRGB())
        return memory, reward, terminated, truncated, {}

    def render(self, size: int) -> np.ndarray:
        # Many games draw each sprite only in every other frame.
        screen = Image.fromarray(np.max(self._screens, 0))
        return np.asarray(screen.resize((size, size), Image.Resampling.BILINEAR))

    def close(self) -> None:
        self._env.close()
        # ALE reports a console that outlives the interpreter as a leak, in 20 lines.
        self._env.ale = None


class Crafter:
    """Crafter (Hafner 2022). Its info has a 1 for each achievement, in the step that unlocks it."""

    def __init__(self, config: EnvConfig) -> None:
        _require("crafter", config)
        if config.task not in _CRAFTER_TASKS:
            raise unknown("env.name", config.name, [f"crafter/{x}" for x in _CRAFTER_TASKS])
        if not config.renders_observations:
            raise UserError("Crafter has no state to observe; set env.observation=pixels")
        self._size = config.image_size
        self._options = {"reward": config.task == "reward", "size": self._size, **config.options}
        self._env = self._make(seed=0)
        frames = gymnasium.spaces.Box(0, 255, (self._size, self._size, 3), np.uint8)
        self.observation_space: gymnasium.Space = frames
        self.action_space: gymnasium.Space = gymnasium.spaces.Discrete(self._env.action_space.n)

    def reset(self, seed: int) -> np.ndarray:
        self._env = self._make(seed)  # Only its constructor takes a seed.
        self._unlocked: set[str] = set()
        self._frame = self._env.reset()
        return self._frame

    def step(self, action: np.ndarray | int) -> "StepResult":
        self._frame, reward, is_over, info = self._env.step(action)
        before = self._unlocked
        self._unlocked = {name for name, count in info["achievements"].items() if count}
        news = {name: name in self._unlocked - before for name in info["achievements"]}
        has_died = info["discount"] == 0
        return self._frame, reward, has_died, is_over and not has_died, news

    def render(self, size: int) -> np.ndarray:
        # Drawing again would take the night's noise from the game's own generator.
        return np.asarray(Image.fromarray(self._frame).resize((size, size), Image.Resampling.BOX))

    def close(self) -> None:
        """Does nothing, since the game holds no resources."""

    def _make(self, seed: int) -> Any:
        env = import_object("crafter:Env")(seed=seed, **self._options)
        # It picks creatures from a set, whose order follows their addresses in memory.
        balance = env._balance_chunk
        env._balance_chunk = lambda chunk, held: balance(chunk, sorted(held, key=_position))
        return env


def _position(creature: Any) -> tuple[int, ...]:
    return tuple(creature.pos)


def _require(module: str, config: EnvConfig) -> None:
    if not importlib.util.find_spec(module):
        extra = config.family
        raise UserError(f'{config.name} needs the {extra} extra: pip install ".[{extra}]"')


# Refuses wrappers whose state would change a score, since no checkpoint or export holds it.

_STATISTICS = re.compile(r"Running(Mean|Stat|Norm|Moment)")
# JAX wrappers keep their statistics in the state, and so are known only by name.
_JAX_NORMALISER = re.compile(r"Normali[sz]e(Vec)?(Obs|Rew)")


def wrapper_layers(env: Any) -> Iterator[Any]:
    """An environment's wrappers from the outermost in, and then the environment itself."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        own = getattr(env, "__dict__", {})
        env = next((own[x] for x in ("env", "_env") if hasattr(own.get(x), "step")), None)


def refuse_stateful_wrappers(env: Any, is_jax: bool) -> None:
    """Refuses a wrapper that keeps running statistics, unless they are frozen."""
    for wrapper in list(wrapper_layers(env))[:-1]:
        kinds = (type(x).__name__ for x in vars(wrapper).values())
        is_named = is_jax and _JAX_NORMALISER.search(type(wrapper).__name__)
        is_moving = vars(wrapper).get("_update_running_mean", True)
        if is_moving and (is_named or any(map(_STATISTICS.search, kinds))):
            raise _refusal(wrapper, "keeps running statistics")


def refuse_unsteady_wrappers(env: Any) -> None:
    """Refuses the innermost wrapper that does not start alike, if the environment itself does."""
    innermost, *around = reversed(list(wrapper_layers(env)))
    if hasattr(innermost, "observation_space") and around and _starts_alike(innermost):
        for wrapper in around:
            if not _starts_alike(wrapper):
                raise _refusal(wrapper, "changes what one seed's episode shows from time to time")


def _starts_alike(env: Any) -> bool:
    def start(seed: int) -> Any:
        # Noise from the global generators is no state.
        random.seed(seed)
        np.random.seed(seed)
        return copy.deepcopy(env.reset(seed=seed)[0])

    first, _, again = map(start, (0, 1, 0))
    return data_equivalence(first, again)


def _refusal(wrapper: Any, fault: str) -> UserError:
    return UserError(
        f"its wrapper {type(wrapper).__name__} {fault}, so one policy would get different scores "
        "in its run, in `evaluate` and once exported. Leave it out: jaxwm scales readings and "
        "rewards itself. env.stateful_wrappers=true accepts it"
    )
