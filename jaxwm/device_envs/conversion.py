"""What a `Spec` does to observations and actions, as functions that can be compiled."""

import math

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.aliases import PyTree
from jaxwm.envs.spec import ActionSpec, Choices, Entry
from jaxwm.errors import UserError
from jaxwm.maths.distributions import Categoricals, masked


def find(entry: Entry, observation: PyTree) -> jax.Array:
    """An entry's part of an environment's observation, [*source_shape]."""
    for part in entry.path:
        observation = observation[part]
    value = jnp.asarray(observation)
    if value.shape != entry.source_shape and not value.size == 1 == math.prod(entry.source_shape):
        raise UserError(
            f"observation {entry.key!r}: expected shape {entry.source_shape}, got {value.shape}"
        )
    return value.reshape(entry.source_shape)


def encode(entry: Entry, value: jax.Array) -> jax.Array:
    """`value`, [*source_shape], as agents see it, [*shape]."""
    if entry.kind == "image":
        if value.dtype != np.uint8 or entry.image_scale != 1:
            value = jnp.clip(jnp.rint(value * entry.image_scale), 0, 255).astype(np.uint8)
        return jnp.moveaxis(value, entry.image_axes, (0, 1)).reshape(entry.shape)
    if entry.choices:
        return _one_hot(entry.choices, value.ravel() - np.array(entry.choices.starts))
    return value.ravel().astype(np.float32)


def fits(entry: Entry, value: jax.Array, must_be_bytes: bool) -> jax.Array:
    """Whether `Entry.convert` would accept a finite `value`, [*source_shape]."""
    if choices := entry.choices:
        indices = value.ravel() - np.array(choices.starts)
        return ((indices % 1 == 0) & (indices >= 0) & (indices < np.array(choices.counts))).all()
    if entry.kind != "image" or (value.dtype == np.uint8 and entry.image_scale == 1):
        return jnp.array(True)
    scaled = jnp.rint(value * entry.image_scale)
    is_unscaled = (entry.image_scale == 1) & (value % 1 != 0).any() & (value.max() <= 1)
    is_whole = entry.are_bytes(value) if must_be_bytes else ~is_unscaled
    return is_whole & (scaled.min() >= 0) & (scaled.max() <= 255)


def decode(spec: ActionSpec, action: jax.Array) -> jax.Array:
    """An agent's action, [size], in the environment's own units."""
    chex.assert_shape(action, (spec.size,))
    if spec.choices:
        blocks = jnp.split(action, np.cumsum(spec.choices.counts)[:-1])
        values = jnp.stack([block.argmax() for block in blocks]) + np.array(spec.choices.starts)
    else:
        low, high = np.array(spec.low), np.array(spec.high)
        values = jnp.clip((high + low) / 2 + action * ((high - low) / 2), low, high)
    dtype = jax.dtypes.canonicalize_dtype(spec.source_dtype)
    return values.astype(dtype).reshape(spec.source_shape)


def random_action(spec: ActionSpec, key: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    """A uniformly random action, [size], among those that a `mask`, [size], allows."""
    if spec.choices and mask is not None:
        scores = masked(jax.random.uniform(key, mask.shape), mask)
        return Categoricals.from_logits(scores, spec.choices.counts).mode()
    if spec.choices:
        counts = np.array(spec.choices.counts)
        return _one_hot(spec.choices, jax.random.randint(key, counts.shape, 0, counts))
    return jax.random.uniform(key, (spec.size,), minval=-1, maxval=1)


def _one_hot(choices: Choices, indices: jax.Array) -> jax.Array:
    owners = np.repeat(np.arange(len(choices.counts)), choices.counts)
    places = np.concatenate([np.arange(count) for count in choices.counts])
    return (indices[owners] == places).astype(np.float32)
