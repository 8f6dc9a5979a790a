"""One JAX environment as agents see it: decisions in, arrays out. Batch it with `vmap`."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.aliases import Array, PyTree
from jaxwm.device_envs import conversion
from jaxwm.device_envs.forms import Form, StateForm, Transition
from jaxwm.device_envs.physics import Physics, PhysicsLayout
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.environment import FINAL_SUCCESS, SUCCESS_KEYS
from jaxwm.envs.spaces import read_spec
from jaxwm.errors import UserError
from jaxwm.maths.reductions import all_finite

# Decisions fold their numbers into the episode's seed, and none gets as far as this.
_RESET_NUMBER = np.uint32(2**32 - 1)
# A reset of no more operations is cheaper to repeat at every step than to branch around on a GPU.
_MAX_CHEAP_OPERATIONS = 500


class Outcome(NamedTuple):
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
        command = jax.eval_shape(functools.partial(conversion.decode, self.spec.action), action)
        self.layout = PhysicsLayout.of(form.start[0], lambda *x: form.step(*x).state, command)
        #: The shapes of what `reset` returns, and of an outcome. Finding them also checks them.
        self.start = jax.eval_shape(self.reset, np.uint32(0))
        _, self.outcome = jax.eval_shape(self._step_once, self.start[0], np.int32(0), command)

    def reset(self, seed: Array) -> tuple[Physics, dict[str, Array], Array]:
        """An episode's physics, its first observation, and whether that is finite."""
        state, observation = self.form.reset(reset_key(seed))
        encoded, is_sound, _ = self._observe(observation)
        return self.layout.pack(state), encoded, is_sound

    def step(self, physics: Physics, steps: Array, action: Array) -> tuple[Physics, Outcome]:
        """Holds an action, [size], for the action repeat or until the episode ends.

        `steps` are the episode's simulator steps so far.
        """
        command = conversion.decode(self.spec.action, action)
        if self._config.action_repeat == 1:
            return self._step_once(physics, steps, command)

        def repeat(_: Array, before: tuple[Physics, Outcome]) -> tuple[Physics, Outcome]:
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
            expected = f"values within {entry.choices}"
            if entry.kind == "image":
                expected = f"pixels from 0 to {255 / entry.image_scale:g}"
                expected += ", in 256 levels unless env.images names it" * (not self._config.images)
            raise UserError(f"{self._config.name}: observation {entry.key!r}: expected {expected}")

    @functools.cached_property
    def has_cheap_reset(self) -> bool:
        """Whether a reset is a few draws, and not a simulation."""
        program = jax.make_jaxpr(self.reset)(np.uint32(0))
        return _operations(program) <= _MAX_CHEAP_OPERATIONS

    def _step_once(self, physics: Physics, steps: Array, command: Array) -> tuple[Physics, Outcome]:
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
        outcome = Outcome(observation, reward, jnp.int32(1), *flags, metrics, targets, misfit)
        return self.layout.pack(after.state), outcome

    def _observe(self, observation: PyTree) -> tuple[dict[str, Array], Array, Array]:
        """The encoded observation, whether it is finite and fits, and an `Outcome`'s `misfit`."""
        entries = self.spec.stored
        values = [conversion.find(entry, observation) for entry in entries]
        encoded = {x.key: conversion.encode(x, v) for x, v in zip(entries, values, strict=True)}
        must_be_bytes = self._config.images is None
        pairs = zip(entries, values, strict=True)
        fits = jnp.stack([conversion.fits(x, value, must_be_bytes) for x, value in pairs])
        is_finite = all_finite(values)
        misfit = jnp.where(is_finite & ~fits.all(), 1 + fits.argmin(), 0)
        return encoded, is_finite & fits.all(), misfit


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
