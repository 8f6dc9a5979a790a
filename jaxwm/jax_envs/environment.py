"""One JAX environment as agents see it: decisions in, arrays out. Batch it with `vmap`."""

import copy
import functools
import importlib
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.aliases import Array, PyTree
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.environment import FINAL_SUCCESS, SUCCESS_KEYS
from jaxwm.envs.simulators import StepResult, resized_frame
from jaxwm.envs.spaces import read_spec
from jaxwm.envs.spec import ActionSpec, Entry
from jaxwm.errors import UserError
from jaxwm.jax_envs import forms
from jaxwm.jax_envs.forms import Form, StateForm, Transition, adapt
from jaxwm.nn.distributions import Categoricals, masked
from jaxwm.nn.losses import all_finite

# What a `Spec` does to observations and actions, as functions that can be compiled.


def find_entry(entry: Entry, observation: PyTree) -> jax.Array:
    """An entry's part of an environment's observation, [*source_shape]."""
    for part in entry.path:
        observation = observation[part]
    value = jnp.asarray(observation)
    if value.shape != entry.source_shape and not value.size == 1 == math.prod(entry.source_shape):
        raise UserError(
            f"observation {entry.key!r}: expected shape {entry.source_shape}, got {value.shape}"
        )
    return value.reshape(entry.source_shape)


def decode_action(spec: ActionSpec, action: jax.Array) -> jax.Array:
    """An agent's action, [size], in the environment's own units."""
    chex.assert_shape(action, (spec.size,))
    return spec.for_environment(action).astype(jax.dtypes.canonicalize_dtype(spec.source_dtype))


def random_action(spec: ActionSpec, key: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    """A uniformly random action, [size], among those that a `mask`, [size], allows."""
    if spec.choices and mask is not None:
        scores = masked(jax.random.uniform(key, mask.shape), mask)
        return Categoricals.from_logits(scores, spec.choices.counts).mode()
    if spec.choices:
        counts = np.array(spec.choices.counts)
        return spec.choices.one_hot(jax.random.randint(key, counts.shape, 0, counts))
    return jax.random.uniform(key, (spec.size,), minval=-1, maxval=1)


# A JAX environment's state as plain arrays, which a loop can carry and a checkpoint can hold.

Physics = tuple[jax.Array, ...]


class PhysicsLayout:
    """Converts states to arrays of fixed types, given the shapes after a reset and after a step.

    Keys become their data. Empty arrays, of which MuJoCo has many, are left out.
    """

    def __init__(self, first: PyTree, later: PyTree) -> None:
        structures: list[PyTree] = [jax.tree.structure(x) for x in (first, later)]
        self._structure = structures[0]
        if structures[0] != structures[1]:
            paths = [set(map(_name, dict(jax.tree.leaves_with_path(x)))) for x in (first, later)]
            odd = ", ".join(sorted(paths[0] ^ paths[1])) or "their classes or static fields"
            raise UserError(f"reset and step must return states alike, and they differ in {odd}")
        self._leaves = []
        pairs = zip(jax.tree.leaves_with_path(first), jax.tree.leaves(later), strict=True)
        for (path, old), new in pairs:
            if old.shape != new.shape:
                raise UserError(
                    f"the state's {_name(path)} has shape {old.shape} after reset, and "
                    f"{new.shape} after step"
                )
            # A reward of 0 after a reset must not make integers of the later ones.
            dtype = old.dtype if _is_key(old) else jnp.promote_types(old.dtype, new.dtype)
            self._leaves.append(jax.ShapeDtypeStruct(old.shape, dtype))

    @classmethod
    def of(cls, state: PyTree, step: Callable[[PyTree, PyTree], PyTree], action: PyTree) -> Self:
        """The layout for all steps from a `state` of these shapes.

        A float may take several steps to reach a field that began as an integer.
        """
        while True:
            layout = cls(state, jax.eval_shape(step, state, action))
            if [x.dtype for x in layout._leaves] == [x.dtype for x in jax.tree.leaves(state)]:
                return layout
            state = jax.tree.unflatten(layout._structure, layout._leaves)

    def pack(self, state: PyTree) -> Physics:
        """The arrays of a state."""
        pairs = zip(jax.tree.leaves(state), self._leaves, strict=True)
        return tuple(
            jax.random.key_data(x) if _is_key(like) else jnp.asarray(x, like.dtype)
            for x, like in pairs
            if like.size
        )

    def unpack(self, physics: Physics) -> PyTree:
        """The inverse of `pack`."""
        arrays = iter(physics)

        def leaf(like: jax.ShapeDtypeStruct) -> PyTree:
            if _is_key(like):
                return jax.random.wrap_key_data(next(arrays))
            return next(arrays) if like.size else np.zeros(like.shape, like.dtype)

        return jax.tree.unflatten(self._structure, list(map(leaf, self._leaves)))


def _is_key(x: jax.ShapeDtypeStruct) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


# Decisions fold their numbers into the episode's seed, and none gets as far as this.
_RESET_NUMBER = np.uint32(2**32 - 1)
# A reset of no more operations is cheaper to repeat at every step than to branch around on a GPU.
_MAX_CHEAP_OPERATIONS = 500


class Stepped(NamedTuple):
    """What came of a decision. All but the dicts are scalars."""

    observation: dict[str, Array]
    reward: Array
    simulator_steps: Array
    is_last: Array
    is_terminal: Array
    is_finite: Array  # If not, the physics has failed, and the rest means nothing.
    metrics: dict[str, Array]  # Each summed over the simulator steps.
    targets: dict[str, Array]  # `env.info_targets`, of the last of them.
    misfit: Array  # 1 + the number of an entry that lies outside its space, or 0.


class JaxEnvironment:
    """A `Form` with action repeat and a time limit, as `Environment` adds them on the host."""

    def __init__(self, form: Form, config: EnvConfig) -> None:
        self.form = form
        self.spec = read_spec(
            form.observation_space, form.action_space, config.action_limit, config
        )
        self._config = config
        #: The steps after which an episode is truncated here. A bare task counts none itself.
        self.step_limit = config.step_limit or (isinstance(form, StateForm) and form.time_limit)
        action = np.zeros(self.spec.action.size, np.float32)
        command = jax.eval_shape(functools.partial(decode_action, self.spec.action), action)
        self.layout = PhysicsLayout.of(form.start[0], lambda *x: form.step(*x).state, command)
        #: The shapes of what `reset` returns, and of an outcome. Finding them also checks them.
        self.start = jax.eval_shape(self.reset, np.uint32(0))
        _, self.outcome = jax.eval_shape(self._step_once, self.start[0], np.int32(0), command)

    def reset(self, seed: Array) -> tuple[Physics, dict[str, Array], Array]:
        """An episode's physics, its first observation, and whether that is finite."""
        state, observation = self.form.reset(reset_key(seed))
        encoded, is_sound, _ = self._observe(observation)
        return self.layout.pack(state), encoded, is_sound

    def step(self, physics: Physics, steps: Array, action: Array) -> tuple[Physics, Stepped]:
        """Holds an action, [size], for the action repeat or until the episode ends.

        `steps` are the episode's simulator steps so far.
        """
        command = decode_action(self.spec.action, action)
        if self._config.action_repeat == 1:
            return self._step_once(physics, steps, command)

        def repeat(_: Array, before: tuple[Physics, Stepped]) -> tuple[Physics, Stepped]:
            physics, so_far = before
            physics, outcome = self._step_once(physics, steps + so_far.simulator_steps, command)
            outcome = outcome._replace(
                reward=so_far.reward + outcome.reward,
                simulator_steps=so_far.simulator_steps + 1,
                metrics=jax.tree.map(jnp.add, so_far.metrics, outcome.metrics),
            )
            has_ended = so_far.is_last | ~so_far.is_finite
            return jax.tree.map(functools.partial(jnp.where, has_ended), before, (physics, outcome))

        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.outcome)
        nothing = zeros._replace(is_finite=jnp.array(True))
        return jax.lax.fori_loop(0, self._config.action_repeat, repeat, (physics, nothing))

    def refuse(self, misfit: int) -> None:
        """Raises `UserError` for an outcome's `misfit`, unless that is 0."""
        if misfit:
            entry = self.spec.stored[misfit - 1]
            expected = entry.expected
            if entry.kind == "image" and not self._config.images:
                expected += ", in 256 levels unless env.images names it"
            raise UserError(f"{self._config.name}: observation {entry.key!r}: expected {expected}")

    @functools.cached_property
    def has_cheap_reset(self) -> bool:
        """Whether a reset is a few draws, and not a simulation."""
        program = jax.make_jaxpr(self.reset)(np.uint32(0))
        return _operations(program) <= _MAX_CHEAP_OPERATIONS

    def _step_once(self, physics: Physics, steps: Array, command: Array) -> tuple[Physics, Stepped]:
        after = self.form.step(self.layout.unpack(physics), command)
        observation, is_finite, misfit = self._observe(after.observation)
        reward = _scalar("reward", after.reward, np.float32)
        is_terminal = _scalar("done", after.terminated, bool)
        is_last = is_terminal | _scalar("truncated", after.truncated, bool)
        if limit := self.step_limit:
            is_last |= steps + 1 >= min(limit, np.iinfo(np.int32).max)
        targets = {key: _target(after, key, n) for key, n in self._config.info_targets.items()}
        is_finite &= all_finite((reward, targets))
        flags = is_last, is_terminal, is_finite
        metrics = numbers(after.metrics)
        if successes := [metrics[key] > 0 for key in SUCCESS_KEYS & metrics.keys()]:
            # It is zero before the last step, and so survives being summed.
            metrics[FINAL_SUCCESS] = jnp.float32(jnp.stack(successes).any() & is_last)
        outcome = Stepped(observation, reward, jnp.int32(1), *flags, metrics, targets, misfit)
        return self.layout.pack(after.state), outcome

    def _observe(self, observation: PyTree) -> tuple[dict[str, Array], Array, Array]:
        """The encoded observation, whether it is finite and fits, and an `Stepped`'s `misfit`."""
        entries = self.spec.stored
        values = [find_entry(entry, observation) for entry in entries]
        encoded = {x.key: x.for_agent(v) for x, v in zip(entries, values, strict=True)}
        fits = jnp.array(list(map(self._fits, entries, values)))
        is_finite = all_finite(values)
        misfit = jnp.where(is_finite & ~fits.all(), 1 + fits.argmin(), 0)
        return encoded, is_finite & fits.all(), misfit

    def _fits(self, entry: Entry, value: jax.Array) -> Array:
        is_guessed_image = entry.kind == "image" and self._config.images is None
        must_be_bytes = is_guessed_image and (value.dtype != np.uint8 or entry.image_scale != 1)
        return entry.fits(value) & (entry.are_bytes(value) if must_be_bytes else True)


def reset_key(seed: Array) -> jax.Array:
    """The key with which the episode of this seed is reset."""
    return jax.random.fold_in(jax.random.key(seed), _RESET_NUMBER)


def numbers(metrics: Mapping[str, Any]) -> dict[str, Array]:
    """The metrics that are single numbers. One that is not finite counts as zero."""
    arrays = {str(key): x for key, x in metrics.items() if isinstance(x, jax.Array | int | float)}
    return {
        key: jnp.nan_to_num(jnp.asarray(x, np.float32).reshape(()), posinf=0, neginf=0)
        for key, x in arrays.items()
        if jnp.size(x) == 1 and not jax.dtypes.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)
    }


def _scalar(name: str, value: Array, dtype: type) -> jax.Array:
    if jnp.size(value) != 1:
        raise UserError(
            f"{name}: expected one number, got shape {jnp.shape(value)}. The environment must not "
            "be batched, since env.count makes the copies"
        )
    return jnp.asarray(value).astype(dtype).reshape(())


def _target(transition: Transition, key: str, size: int) -> jax.Array:
    info = {**transition.info, **transition.metrics}
    if key not in info:
        raise UserError(f"env.info_targets has {key!r}, but the step's info has only {list(info)}")
    if jnp.size(info[key]) != size:
        raise UserError(f"info {key!r}: expected {size} numbers, got {jnp.size(info[key])}")
    return jnp.ravel(jnp.asarray(info[key], np.float32))


def _operations(program: Any) -> float:
    """How many operations a jaxpr runs. A loop of unknown length counts as endless."""
    total = 0.0
    for equation in program.eqns:
        if equation.primitive.name == "while":
            return np.inf
        inner = [x for x in jax.tree.leaves(equation.params) if hasattr(x, "eqns")]
        total += 1 + equation.params.get("length", 1) * sum(map(_operations, inner))
    return total


# Steps a JAX environment from Python, for videos and whatever else takes one step at a time.


class PhysicsError(Exception):
    """The simulation has left the finite numbers. `Environment` knows this error by its name."""


class JaxSimulator:
    """A `Simulator` around what a factory has returned, or else around a Playground task."""

    def __init__(self, config: EnvConfig, env: Any = None) -> None:
        form = adapt(forms.load_playground(config) if env is None else env, config)
        #: The same environment, for compiled loops.
        self.compiled = JaxEnvironment(form, config)
        self.observation_space: gymnasium.Space = form.observation_space
        self.action_space: gymnasium.Space = form.action_space
        self.time_limit = form.time_limit
        self._config = config
        self._reset = jax.jit(self._traced_reset)
        self._step = jax.jit(self._traced_step)
        self._physics: Physics = ()
        self._renderers: dict[int, Any] = {}

    def twin(self) -> Self:
        """Another copy, which shares this one's programs and renderers."""
        return copy.copy(self)

    def reset(self, seed: int) -> PyTree:
        self._physics, observation = self._reset(np.uint32(seed))
        return _finite(jax.device_get(observation))

    def step(self, action: np.ndarray | int) -> StepResult:
        self._physics, result = self._step(self._physics, np.asarray(action))
        observation, reward, terminated, truncated, info = jax.device_get(result)
        _finite((observation, reward))
        return observation, reward, bool(terminated), bool(truncated), info

    def render(self, size: int) -> np.ndarray:
        env = self.compiled.form.env
        state = self.compiled.layout.unpack(self._physics)
        if hasattr(env, "mj_model") and hasattr(state, "data"):
            return self._draw_with_mujoco(env.mj_model, state.data, size)
        # gymnax and Brax each have a `render` of another kind.
        is_of_library = hasattr(env, "step_env") or hasattr(state, "pipeline_state")
        if is_of_library or not hasattr(env, "render"):
            raise UserError("to be filmed, it needs an image, or a render(state) that returns one")
        return resized_frame(np.asarray(env.render(state)), size)

    def close(self) -> None:
        while self._renderers:
            self._renderers.popitem()[1].close()

    def _traced_reset(self, seed: Array) -> tuple[Physics, PyTree]:
        state, observation = self.compiled.form.reset(reset_key(seed))
        return self.compiled.layout.pack(state), observation

    def _traced_step(self, physics: Physics, action: Array) -> tuple[Physics, PyTree]:
        layout = self.compiled.layout
        after = self.compiled.form.step(layout.unpack(physics), action)
        offered = {**after.info, **after.metrics}
        info = numbers(after.metrics) | {key: offered[key] for key in self._config.info_targets}
        result = after.observation, after.reward, after.terminated, after.truncated, info
        return layout.pack(after.state), result

    def _draw_with_mujoco(self, model: Any, data: Any, size: int) -> np.ndarray:
        mujoco = importlib.import_module("mujoco")
        if size not in self._renderers:
            self._renderers[size] = mujoco.Renderer(model, size, size)
        posed = mujoco.MjData(model)
        for name in ("qpos", "mocap_pos", "mocap_quat"):
            setattr(posed, name, np.asarray(getattr(data, name)))
        mujoco.mj_forward(model, posed)
        self._renderers[size].update_scene(posed, 0 if model.ncam else -1)
        return self._renderers[size].render()


def _finite(values: PyTree) -> PyTree:
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(values)):
        raise PhysicsError("an observation or a reward is not finite")
    return values
