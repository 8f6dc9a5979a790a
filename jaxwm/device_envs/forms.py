"""Gives the libraries of JAX environments one interface, still in their own units."""

import abc
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxwm.aliases import Array, PyTree
from jaxwm.errors import UserError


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
        #: The steps after which it ends an episode by itself, if it says. This is Brax's name.
        self.time_limit = getattr(env, "episode_length", None)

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


def adapt(env: Any) -> Form:
    """The form of an environment, or of a gymnax environment and its parameters."""
    if isinstance(env, tuple):
        return GymnaxForm(*env)
    return GymnaxForm(env, env.default_params) if hasattr(env, "step_env") else StateForm(env)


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
            raise UserError(
                "it is wrapped to reset itself, which loses each episode's last observation and "
                "repeats one start; return it without wrappers, and set env.time_limit"
            )
        # Brax's wrapper for episodes is also `done` at its time limit.
        truncated = info.get("truncation", False)
        terminated = jnp.logical_and(done, jnp.logical_not(truncated))
        return Transition(state, observation, reward, terminated, truncated, metrics, info)


class GymnaxForm(Form):
    """gymnax's and Craftax's, through the methods that lie under their automatic resets."""

    def __init__(self, env: Any, params: Any) -> None:
        super().__init__(env)
        self._params = params
        limits = [getattr(params, name, None) for name in ("max_steps_in_episode", "max_timesteps")]
        self.time_limit = next((int(limit) for limit in limits if limit is not None), None)
        self.action_space = _from_gymnax(env.action_space(params))
        self.observation_space = _from_gymnax(env.observation_space(params), self.start[1])

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        reset_key, later_key = jax.random.split(key)
        observation, inner = _in_full_precision(self.env.reset_env)(reset_key, self._params)
        return (inner, later_key, jnp.int32(0)), observation

    def step(self, state: PyTree, action: jax.Array) -> Transition:
        inner, key, steps = state
        step_key, later_key = jax.random.split(key)
        observation, inner, reward, done, info = _in_full_precision(self.env.step_env)(
            step_key, inner, action, self._params
        )
        if hasattr(self.env, "is_truncated"):
            truncated = self.env.is_truncated(inner, self._params)
        else:  # Craftax, and gymnax before 1.0, are also `done` at their time limit.
            truncated = self.time_limit is not None and steps + 1 >= self.time_limit
            done = jnp.logical_and(done, jnp.logical_not(truncated))
        metrics = {name: x for name, x in info.items() if name != "discount"}
        state = inner, later_key, steps + 1
        return Transition(state, observation, reward, done, truncated, metrics, {})


def _in_full_precision(simulate: Callable) -> Callable:
    """`simulate` with true float32 products. In a GPU's usual TF32, learning can collapse."""

    def precisely(*arguments: PyTree) -> PyTree:
        with jax.default_matmul_precision("highest"):
            return simulate(*arguments)

    return precisely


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
        return spaces.Box(low, high)
    if shapes is None:
        raise UserError(f"its action space is {type(space).__name__}, and not Box or Discrete")
    return _space_of(shapes)
