"""PTGOOD's search (McInroe et al. 2024): pick the first action whose subtree scores best."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Literal

import chex
import jax
import jax.numpy as jnp

from jaxwm.errors import UserError
from jaxwm.maths.spreading import spread
from jaxwm.settings import Fraction, Range, Several

# From states, [N, S], and a key to actions, [N, A].
Propose = Callable[[jax.Array, jax.Array], jax.Array]
# From states, actions and a key to the next states, [N, S], and which have ended, bool [N].
Advance = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
# From states and actions to scores, [N].
Score = Callable[[jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class TreeConfig:
    """The shape of the tree, and how it is scored."""

    # Actions proposed at each node of the search tree.
    width: Several = 10
    # Levels of actions in the search tree, the first included.
    depth: Several = 5
    # The most nodes that a search tree may have. Memory grows with this times `env.count`.
    max_nodes: Annotated[int, Range(1, 10**8)] = 200_000
    # The discount for each level of the search tree.
    discount: Fraction = 0.99
    # How the search tree is scored. "signed" gives a node after an ending its level's lowest score.
    # "released" is the authors' code: an absolute first term, no discount on the second, and zero
    # at an ending. "random" picks any first action, as a control.
    scoring: Literal["signed", "released", "random"] = "signed"

    def check(self) -> None:
        """Refuses a tree over the limit."""
        # The levels and the exponent are capped, so that an absurd depth is refused at once.
        levels = min(self.depth, self.max_nodes + 1)
        nodes = sum(self.width ** min(level + 1, 64) for level in range(levels))
        if nodes > self.max_nodes:
            raise UserError(
                f"a tree of width {self.width} and depth {self.depth} has more nodes than "
                f"agent.planner.max_nodes ({self.max_nodes:,})"
            )


def search(
    propose: Propose,
    advance: Advance,
    score: Score,
    root: jax.Array,
    key: jax.Array,
    config: TreeConfig,
) -> tuple[jax.Array, jax.Array]:
    """The first actions, [width, A], from the state `root`, [S], and their values, [width].

    A value adds, for each level, the mean score of the action's descendants there. The nodes of a
    level are stored so that each parent's children are neighbours.
    """
    chex.assert_rank(root, 1)
    width = config.width
    keys = jax.random.split(key, (config.depth, 2))
    states = jnp.tile(root, (width, 1))
    alive = jnp.ones(width, bool)
    first = actions = propose(states, keys[0, 0])
    if config.scoring == "random":
        return first, jax.random.uniform(keys[0, 1], (width,))
    is_signed = config.scoring == "signed"
    values = score(states, actions) if is_signed else jnp.abs(score(states, actions))
    for level in range(1, config.depth):
        states, ended = advance(states, actions, keys[level, 1])
        alive = alive & ~ended if is_signed else ~ended
        states = spread(states.repeat(width, 0))
        alive = alive.repeat(width)
        actions = propose(states, keys[level, 0])
        scores = score(states, actions)
        counts = alive & jnp.isfinite(scores)
        lowest = jnp.where(counts.any(), scores.min(where=counts, initial=jnp.inf), 0)
        scores = jnp.where(counts, scores, lowest if is_signed else 0)
        weight = config.discount ** (level if is_signed else level - 1)
        values += weight * scores.reshape(width, -1).mean(1)
    return first, values
