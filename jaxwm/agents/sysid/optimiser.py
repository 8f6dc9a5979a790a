"""The Levenberg-Marquardt method, on a new batch at every step.

A small model that is fitted to free runs has a loss whose curvature spans many orders of magnitude.
Adam needs thousands of steps there, and a rate that suits the log. This needs hundreds, and none.
"""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.scipy import linalg

from jaxwm.agents.sysid.model import product

_DAMPING_RANGE = (1e-6, 1e8)
# What float32 can resolve of the curvature.
_ROUNDING = 2e-6


class Search(NamedTuple):
    """The optimiser's state, for D parameters."""

    curvature: jax.Array  # [D, D]. Earlier batches' part keeps a step from undoing their fit.
    damping: jax.Array

    @classmethod
    def create(cls, leading: tuple[int, ...], size: int) -> "Search":
        """States, [*leading, ...], before the first step, which will be short."""
        return cls(jnp.zeros((*leading, size, size)), jnp.ones(leading))


class Linearised(NamedTuple):
    """R residuals, and how they change with the parameters."""

    residuals: jax.Array  # [R].
    jacobian: jax.Array  # [R, D].
    sample: jax.Array  # [S, D], some rows of that, scaled to stand for all in the curvature.


def step(
    search: Search,
    linearised: Linearised,
    residuals_after: Callable[[jax.Array], jax.Array],
    offset: jax.Array,
    decay: jax.Array,
    memory: jax.Array,
) -> tuple[jax.Array, Search]:
    """A change, [D], that lowers |residuals|^2 + decay |offset|^2, or else zeros.

    Args:
        search: from the last step.
        linearised: at the present parameters.
        residuals_after: takes a change of the parameters to the new residuals.
        offset: [D], the parameters less those that the decay draws them to.
        decay: the weight of that offset.
        memory: the share of the curvature so far that is kept.
    """
    residuals, jacobian, sample = linearised
    chex.assert_shape(jacobian, (len(residuals), len(offset)))
    own = product(sample.T, sample) + decay * jnp.eye(len(offset))
    gradient = product(residuals, jacobian) + decay * offset
    curvature = own + memory * search.curvature
    scale = jax.lax.rsqrt(jnp.diag(curvature) + search.damping)
    damped = scale[:, None] * curvature * scale + jnp.diag(search.damping * scale**2 + _ROUNDING)
    change = -scale * linalg.cho_solve(linalg.cho_factor(damped), scale * gradient)

    def loss(residuals: jax.Array, offset: jax.Array) -> jax.Array:
        return jnp.sum(residuals**2) + jnp.sum(decay * offset**2)

    gain = loss(residuals, offset) - loss(residuals_after(change), offset + change)
    promised = loss(residuals, offset) - loss(
        residuals + product(jacobian, change), offset + change
    )
    is_better = gain > 0  # False for NaN.
    factor = jnp.select([gain > promised / 2, gain > promised / 4, is_better], [0.5, 1, 2], 4)
    damping = jnp.clip(search.damping * factor, *_DAMPING_RANGE)
    # A run that has diverged would block every later step.
    kept = jnp.where(is_better, curvature, memory * search.curvature)
    return jnp.where(is_better, change, 0), Search(kept, damping)
