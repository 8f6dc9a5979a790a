"""Lone readings that lie far from both their neighbours, and that no pulse of an input explains.

A few of those would outweigh all other rows in a sum of squares.
"""

import numpy as np

from jaxwm.aliases import Array

# A glitch stands out this many times as far as all but one row in 50 do, and by some of the range.
_FACTOR, _USUAL_SHARE, _LEAST = 10, 0.98, 0.5
_PULSE_ROWS = range(-1, 4)


def limits(outputs: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """[P + M]: how far a standardised column, of [N, P] and [N, M], may stand out."""
    jumps = np.abs(_standing_out(np.hstack([outputs, inputs])))
    return np.maximum(_FACTOR * np.quantile(jumps, _USUAL_SHARE, 0), _LEAST)


def removed(outputs: Array, inputs: Array, is_first: Array, limits: Array) -> Array:
    """`outputs`, [..., T, P], with the nearer neighbour for each glitch. JAX can trace it."""
    xp, size = outputs.__array_namespace__(), outputs.shape[-1]
    excess = _standing_out(outputs)
    is_pulse = (abs(_standing_out(inputs)) > limits[size:]).any(-1)
    is_edge = is_first | (xp.arange(is_first.shape[-1]) == 0)
    is_explained = is_edge | xp.roll(is_edge, -1, -1)
    for rows in _PULSE_ROWS:
        is_explained = is_explained | xp.roll(is_pulse, rows, -1)
    return outputs - excess * ((abs(excess) > limits[:size]) & ~is_explained[..., None])


def _standing_out(values: Array) -> Array:
    """How far each row of [..., T, D] lies beyond both its neighbours."""
    xp = values.__array_namespace__()
    neighbours = xp.roll(values, 1, -2), xp.roll(values, -1, -2)
    return values - xp.clip(values, xp.minimum(*neighbours), xp.maximum(*neighbours))
