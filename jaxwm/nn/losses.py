"""What losses are made of: masked means, discounted returns, and contrastive objectives.

In a return, index t is the step from state t to state t + 1.
"""

import chex
import jax
import jax.numpy as jnp

from jaxwm.aliases import Array, PyTree


def masked_mean(values: jax.Array, mask: jax.Array) -> jax.Array:
    """The mean of `values` where `mask`, of the same shape, is set; zero if it never is.

    A mask of numbers weights the values.
    """
    chex.assert_equal_shape([values, mask])
    total = jnp.sum(mask)
    return jnp.sum(jnp.where(mask, mask * values, 0)) / jnp.where(total > 0, total, 1)


def standardised(values: jax.Array, mask: jax.Array) -> jax.Array:
    """`values`, with zero mean and unit variance where `mask` is set."""
    centred = values - masked_mean(values, mask)
    return centred / (jnp.sqrt(masked_mean(centred**2, mask)) + 1e-8)


def least(values: jax.Array) -> jax.Array:
    """`values.min(0)` of [C, B], for where its gradient is needed.

    That of `min` divides by how many values equal the result. XLA may compute them twice with
    different rounding, and then none does.
    """
    return jnp.where(jnp.arange(len(values))[:, None] == values.argmin(0), values, 0).sum(0)


def all_finite(tree: PyTree) -> jax.Array:
    """Whether no array of a tree holds an infinity or a NaN."""
    # Arrays of one shape, such as a weight and Adam's moments of it, share a reduction.
    by_shape: dict[tuple[int, ...], jax.Array] = {}
    for x in map(jnp.asarray, jax.tree.leaves(tree)):
        if jnp.issubdtype(x.dtype, jnp.inexact):
            by_shape[x.shape] = jnp.isfinite(x) & by_shape.get(x.shape, True)
    return jnp.array([is_finite.all() for is_finite in by_shape.values()], bool).all()


# Discounted sums along consecutive steps. Index t is the step from state t to the next.


def advantages(
    reward: jax.Array,
    value: jax.Array,
    next_value: jax.Array,
    is_terminal: jax.Array,
    is_last: jax.Array,
    discount: float,
    lambda_: float,
) -> jax.Array:
    """Generalised advantage estimates (Schulman et al. 2016). All arrays are [T].

        delta_t = r_t + discount (1 - terminal_t) V(s'_t) - V(s_t)
        A_t = delta_t + discount lambda (1 - last_t) A_{t+1}

    A time limit ends the sum but still bootstraps, from the episode's real last observation.
    """
    chex.assert_rank(reward, 1)
    chex.assert_equal_shape([reward, value, next_value, is_terminal, is_last])
    deltas = reward + discount * ~is_terminal * next_value - value
    return _accumulate(deltas, discount * lambda_ * ~(is_last | is_terminal), reverse=True)


def lambda_returns(
    reward: jax.Array, discount: jax.Array, next_value: jax.Array, lambda_: jax.Array | float
) -> jax.Array:
    """R_t = r_t + discount_t ((1 - lambda_t) V_{t+1} + lambda_t R_{t+1}). All arrays are [T, B].

    The last step bootstraps fully.
    """
    chex.assert_rank(reward, 2)
    chex.assert_equal_shape([reward, discount, next_value])
    carried = jnp.multiply(discount, lambda_).at[-1].set(0)
    own = reward + (discount - carried) * next_value
    return _accumulate(own, carried, reverse=True)


def running_returns(reward: jax.Array, is_last: jax.Array, discount: float) -> jax.Array:
    """G_t = r_t + discount G_{t-1}, starting afresh after each last step. All are [T]."""
    chex.assert_equal_shape([reward, is_last])
    return _accumulate(reward, discount * ~jnp.roll(is_last, 1), reverse=False)


def _accumulate(values: jax.Array, carried: jax.Array, reverse: bool) -> jax.Array:
    """x_t = values_t + carried_t x_{t-1}, [T, ...], in log T rounds that double their reach."""
    direction = -1 if reverse else 1
    times = jnp.arange(len(values))

    def double(number: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        totals, factors = sums
        earlier = times - (1 << number)
        has_earlier = jax.lax.broadcast_in_dim(earlier >= 0, factors.shape, (0,))
        reach = jnp.where(has_earlier, factors, 0)
        return totals + reach * totals[earlier], reach * factors[earlier]

    start = values[::direction], carried[::direction].astype(values.dtype)
    return jax.lax.fori_loop(0, (len(values) - 1).bit_length(), double, start)[0][::direction]


# Contrastive losses: InfoNCE (van den Oord et al. 2018), FOCAL's and Barlow Twins'.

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
