"""Contrastive losses: InfoNCE (van den Oord et al. 2018), FOCAL's and Barlow Twins'."""

import chex
import jax
import jax.numpy as jnp

from jaxwm.aliases import Array
from jaxwm.maths.reductions import masked_mean

# Keeps the gradient finite where an entry is the same in every row.
_LEAST_VARIANCE = 1e-8


def info_nce(logits: jax.Array, valid: jax.Array, competes: Array = True) -> jax.Array:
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


def metric_loss(embeddings: jax.Array, labels: jax.Array) -> jax.Array:
    """Draws [B, D] of one label, [B], together and pushes others apart (Li et al. 2021)."""
    chex.assert_rank([embeddings, labels], [2, 1])
    distance = jnp.mean((embeddings[:, None] - embeddings) ** 2, -1)
    same = jnp.triu(labels[:, None] == labels, 1)
    other = jnp.triu(labels[:, None] != labels, 1)
    pull = jnp.sum(same * jnp.sqrt(distance + 0.001)) / (same.sum() + 0.001)
    return pull + jnp.sum(other / (distance + 0.1)) / (other.sum() + 0.001)


def barlow_twins(x: jax.Array, y: jax.Array, valid: jax.Array, redundancy: float) -> jax.Array:
    """How far the correlations of two views, [N, D], are from the identity (Zbontar et al. 2021).

    Only the rows that `valid`, [N], marks count. `redundancy` weights all but the diagonal.
    """
    chex.assert_shape([x, y], (len(valid), x.shape[1]))
    weights = valid / jnp.maximum(valid.sum(), 1)

    def standardise(view: jax.Array) -> jax.Array:
        centred = view - weights @ view
        return centred * jax.lax.rsqrt(weights @ centred**2 + _LEAST_VARIANCE)

    correlations = (weights[:, None] * standardise(x)).T @ standardise(y)
    is_diagonal = jnp.eye(len(correlations), dtype=bool)
    return jnp.sum(jnp.where(is_diagonal, 1, redundancy) * (correlations - is_diagonal) ** 2)
