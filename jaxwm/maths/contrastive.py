"""InfoNCE (van den Oord et al. 2018): picking each item's partner out of the batch."""

from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxwm.maths.reductions import masked_mean


def info_nce(logits: jax.Array, valid: jax.Array, competes: Any = True) -> jax.Array:
    """The mean cross-entropy of each valid row's softmax, with the diagonal as its label.

    Args:
        logits: [N, N].
        valid: [N]. The others are neither scored nor offered as negatives.
        competes: [N, N], whether a column may be a negative for a row.
    """
    chex.assert_shape(logits, (len(valid), len(valid)))
    is_label = jnp.eye(len(valid), dtype=bool)
    total = jax.nn.logsumexp(jnp.where((valid & competes) | is_label, logits, -jnp.inf), axis=1)
    return masked_mean(total - jnp.where(is_label, logits, 0).sum(1), valid)
