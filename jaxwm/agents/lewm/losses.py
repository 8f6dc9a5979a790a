"""SIGReg, which keeps latents from collapsing, and the loss of a distance counted in steps."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.nn.losses import masked_mean

_KNOTS = np.linspace(0, 3, 17, dtype=np.float32)
# The standard normal's characteristic function there, and the trapezoid rule over both signs.
_NORMAL = np.exp(-(_KNOTS**2) / 2)
_WEIGHTS = np.where(_KNOTS[-1] > _KNOTS, 2, 1) * _KNOTS[1] * _NORMAL
# Beyond about this many steps, two states are pushed apart ever less.
_FAR = 10.0


def sigreg(latents: jax.Array, directions: jax.Array, valid: jax.Array) -> jax.Array:
    """How far a batch is from a standard normal (Balestriero and LeCun 2025).

    It is the Epps-Pulley statistic of the whole batch, as a mean over directions and steps. That is
    about 1.05 for normal latents, and otherwise grows with the size of the batch.

    Args:
        latents: [B, T, L].
        directions: [L, M], of any length.
        valid: [B], false for padding.
    """
    chex.assert_shape(latents, (len(valid), None, len(directions)))
    units = directions / jnp.linalg.norm(directions, axis=0)
    angles = _KNOTS[1] * (latents @ units).reshape(len(valid), -1)
    count = valid.sum()
    shares = valid / jnp.maximum(count, 1)
    # The knots are evenly spaced, so each one's wave is the last one's, turned by the first angle.
    cos, sin = turn = jnp.cos(angles), jnp.sin(angles)
    total = jnp.zeros(angles.shape[1])
    for normal, weight in zip(_NORMAL[1:], _WEIGHTS[1:], strict=True):
        real, imaginary = (jnp.dot(shares, x, precision="highest") for x in (cos, sin))
        total += weight * ((real - normal) ** 2 + imaginary**2)
        cos, sin = cos * turn[0] - sin * turn[1], sin * turn[0] + cos * turn[1]
    return count * total.mean()


def distance(first: jax.Array, second: jax.Array) -> jax.Array:
    """The Euclidean distance along the last axis. Its gradient is finite at zero."""
    return jnp.sqrt(jnp.sum((first - second) ** 2, -1) + 1e-6)


def step_map_loss(
    places: jax.Array, predicted: jax.Array, valid: jax.Array, stiffness: float
) -> jax.Array:
    """Spreads an episode's states out, while one step moves by at most 1 (Wang et al. 2023).

    A distance on the map then approaches the fewest steps between two states. Those of different
    episodes are not compared: if no steps join them, the map would hold little but the gap.

    Args:
        places: [B, T + 1, D], of the latents of B windows. Each two in a row share an episode.
        predicted: [B, T, D], of the predictions of all but the first.
        valid: [B], false for padding.
        stiffness: the weight of the squared excess of a step.
    """
    chex.assert_equal_shape([places[:, 1:], predicted])
    steps = jnp.concatenate([distance(places[:, :-1], x) for x in (places[:, 1:], predicted)], 1)
    excess = masked_mean(jnp.mean(jnp.maximum(steps - 1, 0) ** 2, 1), valid)
    first, second = slice(0, -1, 2), slice(1, None, 2)
    apart = distance(places[first, :, None], places[second, None])
    gains = _FAR * jnp.log1p(apart / _FAR)
    spread = masked_mean(gains.mean((1, 2)), valid[first] & valid[second])
    return stiffness * excess - spread
