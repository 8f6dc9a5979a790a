"""Passes around only the leaves of a tree that a function replaces.

A leaf that goes through a loop, a branch or a compiled call gets copied, even if it is untouched.
That matters when the state holds a large buffer which most updates only read.
"""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp

from jaxwm.aliases import PyTree

Changes = dict[int, jax.Array]  # New leaves, by their position in the flattened tree.
Changing = Callable[..., tuple[Changes, PyTree]]


def changes_of(function: Callable[..., tuple[PyTree, PyTree]]) -> Changing:
    """Turns `(tree, ...) -> (tree, other)` into `(tree, ...) -> (changes, other)`, traced once."""

    def changing(tree: PyTree, *arguments: PyTree) -> tuple[Changes, PyTree]:
        leaves = jax.tree.leaves(tree)
        result, other = function(tree, *arguments)
        chex.assert_trees_all_equal_structs(tree, result)
        pairs = enumerate(zip(leaves, jax.tree.leaves(result), strict=True))
        return {index: new for index, (old, new) in pairs if new is not old}, other

    return jax.jit(changing)


def no_changes(changing: Changing, tree: PyTree, *arguments: PyTree) -> tuple[Changes, PyTree]:
    """A result of `changing` with the leaves as they are, and zeros for the other."""
    changes, other = jax.eval_shape(changing, tree, *arguments)
    leaves = jax.tree.leaves(tree)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), other)
    return {index: leaves[index] for index in changes}, zeros


def changed(tree: PyTree, changes: Changes) -> PyTree:
    """`tree` with the changes applied."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [changes.get(i, leaf) for i, leaf in enumerate(leaves)])
