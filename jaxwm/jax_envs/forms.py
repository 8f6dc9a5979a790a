"""Gives the libraries of JAX environments one interface, still in their own units."""

import abc
import contextlib
import functools
import importlib.util
import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxwm.aliases import Array, PyTree
from jaxwm.envs import simulators
from jaxwm.envs.config import EnvConfig
from jaxwm.errors import UserError, unknown
from jaxwm.integers import ceil_div

# What gymnax puts in `info` beside the task's own numbers.
_BOOKKEEPING = "discount", "terminated", "truncated", "final_observation"
_RESETS_ITSELF = (
    "it is wrapped to reset itself, which loses each episode's last observation; return it "
    "without that wrapper"
)


class Transition(NamedTuple):
    """What came of one simulator step."""

    state: PyTree
    observation: PyTree
    reward: Array
    terminated: Array
    truncated: Array
    metrics: Mapping[str, Any]  # Its numbers are summed over each episode.
    info: Mapping[str, Any]  # With the metrics, the source of `env.info_targets`.


class Form(abc.ABC):
    """One environment as pure functions. It never resets by itself."""

    observation_space: spaces.Space
    action_space: spaces.Space

    def __init__(self, env: Any) -> None:
        self.env = env
        #: The steps in its longest episode, if it says, as Brax and Playground do.
        self.time_limit = getattr(env, "episode_length", None) or _setting(env, "episode_length")

    @abc.abstractmethod
    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """A new state, and its observation."""

    @abc.abstractmethod
    def step(self, state: PyTree, action: jax.Array) -> Transition:
        """Takes one simulator step."""

    @functools.cached_property
    def start(self) -> tuple[PyTree, PyTree]:
        """The shapes of what `reset` returns."""
        return jax.eval_shape(self.reset, jax.random.key(0))


def adapt(env: Any, config: EnvConfig) -> Form:
    """The form of an environment, or of a gymnax environment and its parameters."""
    if isinstance(env, tuple):
        return GymnaxForm(env[0], env[1], config.time_limit)
    if hasattr(env, "default_params"):
        return GymnaxForm(env, env.default_params, config.time_limit)
    if type(env).__module__.startswith("navix."):
        raise UserError(
            "Navix has a form of its own; return navix.environments.wrappers.ToGymnax(env)"
        )
    if (repeat := _setting(env, "action_repeat")) not in (None, 1, config.action_repeat):
        raise UserError(f"its config has an action_repeat of {repeat}; set env.action_repeat to it")
    return StateForm(env)


class StateForm(Form):
    """Playground's and Brax's: `reset(key)` and `step(state, action)` each return a state."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        if hasattr(env, "action_space"):
            self.action_space = env.action_space
        elif hasattr(env, "action_size"):
            self.action_space = spaces.Box(-1, 1, (env.action_size,))
        else:
            raise UserError("a JAX environment needs an action_size or a Gymnasium action_space")
        # MuJoCo takes seconds to trace, and jaxwm would otherwise do so several times.
        self._reset = jax.jit(_in_full_precision(env.reset))
        self._step = jax.jit(_in_full_precision(env.step))
        declared = getattr(env, "observation_space", None)
        self.observation_space = _space_of(self.start[1]) if declared is None else declared

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        state = self._reset(key)
        return state, _field(state, "obs")

    def step(self, state: PyTree, action: jax.Array) -> Transition:
        state = self._step(state, action)
        observation, reward, done = (_field(state, name) for name in ("obs", "reward", "done"))
        metrics, info = (_field(state, name, {}) for name in ("metrics", "info"))
        if "first_obs" in info or "AutoResetWrapper_first_obs" in info:
            raise UserError(f"{_RESETS_ITSELF}, and set env.time_limit")
        # Brax's wrapper for episodes is also `done` at its time limit.
        truncated = info.get("truncation", False)
        terminated = jnp.logical_and(done, jnp.logical_not(truncated))
        return Transition(state, observation, reward, terminated, truncated, metrics, info)


class GymnaxForm(Form):
    """gymnax's and Craftax's: through all its wrappers, but without the reset in its `step`."""

    def __init__(self, env: Any, params: Any, time_limit: int | None) -> None:
        super().__init__(env)
        limits = [getattr(params, name, None) for name in ("max_steps_in_episode", "max_timesteps")]
        self.time_limit = next((int(limit) for limit in limits if limit is not None), None)
        if time_limit and limits[0] is None and limits[1] and hasattr(params, "replace"):
            # Craftax reports achievements only in a step that it knows to be the last.
            self.time_limit = min(time_limit, int(limits[1]))
            params = params.replace(max_timesteps=self.time_limit)
        self._params = params
        self.action_space = _from_gymnax(env.action_space(params))
        self.observation_space = _from_gymnax(env.observation_space(params), self.start[1])

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        reset_key, later_key = jax.random.split(key)
        reset = self.env.reset if hasattr(self.env, "reset") else self.env.reset_env
        observation, inner = _in_full_precision(reset)(reset_key, self._params)
        return (inner, later_key, jnp.int32(0)), observation

    def step(self, state: PyTree, action: jax.Array) -> Transition:
        inner, key, steps = state
        step_key, later_key = jax.random.split(key)
        with _without_reset(self.env):
            result = _in_full_precision(self.env.step)(step_key, inner, action, self._params)
        observation, inner, reward, done, *further, info = result
        if further:
            truncated = further[0]
        else:  # Craftax, and gymnax before 1.0, are also `done` at their time limit.
            truncated = self.time_limit is not None and steps + 1 >= self.time_limit
            done = jnp.logical_and(done, jnp.logical_not(truncated))
        metrics = {name: x for name, x in info.items() if name not in _BOOKKEEPING}
        state = inner, later_key, steps + 1
        return Transition(state, observation, reward, done, truncated, metrics, {})


@contextlib.contextmanager
def _without_reset(env: Any) -> Iterator[None]:
    """Replaces the library's own `step`, under all wrappers and subclasses, while it is traced."""
    core = next((x for x in simulators.wrapper_layers(env) if hasattr(type(x), "step_env")), None)
    if core is None:
        if not hasattr(env, "step_env"):
            raise UserError("a gymnax environment needs step_env, in itself or under its wrappers")
        core = env.step_env.__self__
    own = type(core)
    library = [kind for kind in own.__mro__ if "step_env" in vars(kind)][-1]

    def step(self: Any, key: jax.Array, state: PyTree, action: Array, params: Any = None) -> tuple:
        params = self.default_params if params is None else params
        observation, state, reward, done, info = self.step_env(key, state, action, params)
        if not hasattr(self, "is_truncated"):
            return observation, state, reward, done, info
        truncated = self.is_truncated(state, params)
        ending = {"terminated": done, "truncated": truncated, "final_observation": observation}
        return observation, state, reward, done, truncated, {**info, **ending}

    def reset(*_: object, **__: object) -> NoReturn:
        raise UserError(_RESETS_ITSELF)

    plain = type(own.__name__, (library,), {"step": step})
    bases = (plain,) if own is library else (own, plain)
    core.__class__ = type(own.__name__, bases, {"reset": reset})
    try:
        yield
    finally:
        core.__class__ = own


def _in_full_precision(simulate: Callable) -> Callable:
    """`simulate` with true float32 products. In a GPU's usual TF32, learning can collapse."""

    def precisely(*arguments: PyTree) -> PyTree:
        with jax.default_matmul_precision("highest"):
            return simulate(*arguments)

    return precisely


def _setting(env: Any, name: str) -> Any:
    """A value of a Playground task's config, which only Playground's own wrappers would heed."""
    settings = getattr(env, "_config", None)
    return settings.get(name) if isinstance(settings, Mapping) else getattr(settings, name, None)


def _field(state: PyTree, name: str, default: Any = None) -> Any:
    is_dict = isinstance(state, Mapping)
    value = state.get(name, default) if is_dict else getattr(state, name, default)
    if value is None and default is None:
        raise UserError(
            f"a JAX environment's state needs obs, reward and done, and this "
            f"{type(state).__name__} has no {name}"
        )
    return default if value is None else value


def _space_of(shapes: PyTree) -> spaces.Space:
    """The space of an observation that declares none. Only bytes can then be an image."""
    if isinstance(shapes, Mapping):
        return spaces.Dict({key: _space_of(value) for key, value in shapes.items()})
    if isinstance(shapes, tuple | list):
        return spaces.Tuple(map(_space_of, shapes))
    if shapes.dtype == np.uint8:
        return spaces.Box(0, 255, shapes.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, shapes.shape)


def _from_gymnax(space: Any, shapes: PyTree = None) -> spaces.Space:
    """A Gymnasium space. An observation's real `shapes` overrule those that are declared."""
    if hasattr(space, "n") and not getattr(shapes, "shape", ()):
        return spaces.Discrete(int(space.n))
    if hasattr(space, "low") and getattr(shapes, "shape", space.shape) == tuple(space.shape):
        low, high = (np.full(space.shape, x, np.float32) for x in (space.low, space.high))
        if shapes is not None and getattr(space, "dtype", None) == np.uint8:
            return spaces.Box(low.astype(np.uint8), high.astype(np.uint8), dtype=np.uint8)
        return spaces.Box(low, high)
    if shapes is None:
        raise UserError(f"its action space is {type(space).__name__}, and not Box or Discrete")
    return _space_of(shapes)


# The control suite of MuJoCo Playground (Zakka et al. 2025).

# Playground's own wrappers read these, and its environments do not.
_OWN_KEYS = {"episode_length": "env.time_limit", "action_repeat": "env.action_repeat"}
# Playground sizes Warp's contacts, which all copies share, for as many copies as it trains with.
_USUAL_COPIES = 2048


def load_playground(config: EnvConfig) -> Any:
    """The task that `config` names, on MuJoCo's JAX back end unless its options ask for Warp."""
    if not importlib.util.find_spec("mujoco_playground"):
        raise UserError('it needs the playground extra: pip install ".[playground]"')
    for option in sorted(config.options.keys() & _OWN_KEYS.keys()):
        raise UserError(f"env.options.{option} would do nothing; set {_OWN_KEYS[option]}")
    if config.options.get("vision"):
        raise UserError("jaxwm runs Playground without vision")
    options = {"impl": "jax", **config.options}
    if options["impl"] not in ("jax", "warp"):
        raise unknown("env.options.impl", str(options["impl"]), ("jax", "warp"))
    # It prints notes on Warp, which would spoil the output of --json.
    with contextlib.redirect_stdout(io.StringIO()):
        suite = importlib.import_module("mujoco_playground").dm_control_suite
    if config.task not in suite.ALL_ENVS:
        raise unknown("env.name", config.name, [f"playground/{x}" for x in suite.ALL_ENVS])
    if options["impl"] == "jax":
        return suite.load(config.task, config_overrides=options)
    contacts = suite.get_default_config(config.task).naconmax
    options.setdefault("naconmax", contacts * ceil_div(config.count, _USUAL_COPIES))
    return _WarpTask(suite.load(config.task, config_overrides=options))


class _WarpTask:
    """A task whose states leave out Warp's working arrays, which every step computes anew.

    Some of those are shared by all copies, so they could not be reset or saved one copy at a time.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self.action_size = env.action_size
        self.mj_model = env.mj_model
        env._mjx_model = _adapted(env.mjx_model)

    def reset(self, key: jax.Array) -> Any:
        return _with_workspace(self._env.reset(key), None)

    def step(self, state: Any, action: jax.Array) -> Any:
        mjx = importlib.import_module("mujoco.mjx")
        sizes = {name: self._env._config[name] for name in ("naconmax", "njmax")}
        fresh = mjx.make_data(self.mj_model, impl="warp", **sizes)
        return _with_workspace(self._env.step(_with_workspace(state, fresh._impl), action), None)


def _adapted(model: Any) -> Any:
    """A model of MJX 4.2 that steps under Warp, and does so quietly."""
    # Its masks of sensor types are Python's integers, which JAX refuses beyond 32 bits, as for the
    # walker. Warp reads them on the host, and so gets NumPy's whole.
    fields = vars(model._impl).items()
    changes = {f"_impl.{k}": np.int64(x) for k, x in fields if type(x) is int and x >= 2**31}
    # Playground allows the solver few iterations on purpose, and every step would print so.
    kinds = importlib.import_module("mujoco.mjx.third_party.mujoco_warp").OverflowType
    warnings = model.opt._impl.warn_overflow & ~int(kinds.ITERATIONS | kinds.LS_ITERATIONS)
    return model.tree_replace(changes | {"opt._impl.warn_overflow": warnings})


def _with_workspace(state: Any, workspace: Any) -> Any:
    return state.replace(data=state.data.replace(_impl=workspace))
