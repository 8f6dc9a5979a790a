"""Compares a world model's predictions with the guess that nothing changes."""

import functools

import jax
import jax.numpy as jnp

from jaxwm.agents.predictor import Predictor
from jaxwm.aliases import PyTree
from jaxwm.data.rows import Rows
from jaxwm.envs.spec import Spec

# The model sees this many rows, and then predicts this many more from their actions alone.
CONTEXT, HORIZON = 4, 6


def can_be_checked(predictor: Predictor | None, spec: Spec) -> bool:
    """Whether it predicts vectors or features. A frame's error is mostly that of its background."""
    if predictor is None:
        return False
    return predictor.predicts_features or (bool(spec.vectors) and not predictor.lacks_observations)


def relative_error(predictor: Predictor, spec: Spec, weights: PyTree, windows: Rows) -> jax.Array:
    """The model's squared error on `windows`, [B, CONTEXT + HORIZON], over that of no change.

    Each entry of a vector counts in units of its own variance. Where nothing changes, it is NaN.
    """
    rows = windows.map(lambda x: x.swapaxes(0, 1))
    observations = spec.inputs_in(rows.observation)

    def observe(latent: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        latent = predictor.observe(weights, inputs[0], latent, inputs[1], None)
        return latent, latent

    def imagine(latent: PyTree, action: jax.Array) -> tuple[PyTree, jax.Array]:
        latent = predictor.step(weights, latent, action, None).latent
        if predictor.predicts_features:
            return latent, predictor.features(latent)
        return latent, _joined(spec, predictor.decode(weights, latent))

    first = predictor.observe(weights, _at(observations, 0), None, None, None)
    _, seen = jax.lax.scan(observe, first, _at((observations, rows.action), slice(1, None)))
    _, predicted = jax.lax.scan(imagine, _at(seen, CONTEXT - 2), rows.action[CONTEXT:])
    if predictor.predicts_features:
        real = jax.vmap(predictor.features)(seen)[CONTEXT - 2 :]
        unit = jnp.ones(())
    else:
        real = _joined(spec, observations)[CONTEXT - 1 :]
        spread = jnp.std(real - real[0, 0], (0, 1))
        unit = jnp.where(spread > 0, spread, jnp.inf)

    is_known = (jnp.cumsum(rows.is_first.at[0].set(False), 0) == 0) & rows.valid & ~rows.is_unseen
    total = functools.partial(jnp.sum, where=is_known[CONTEXT:, :, None])
    error, change = (total(((x - real[1:]) / unit) ** 2) for x in (predicted, real[0]))
    return jnp.where(change > 0, error / change, jnp.nan)


def _at(tree: PyTree, index: int | slice) -> PyTree:
    return jax.tree.map(lambda x: x[index], tree)


def _joined(spec: Spec, observation: PyTree) -> jax.Array:
    return jnp.concatenate([observation[entry.key] for entry in spec.vectors], -1)
