"""Lets a search mark the axis along which its work can be divided."""

import jax
from jax.sharding import PartitionSpec

from jaxwm.aliases import PyTree
from jaxwm.maths import platforms

AXIS = "work"


def device_count() -> int:
    """The devices among which the program being traced may divide its work."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[AXIS] if AXIS in mesh.auto_axes else 1


def spread(x: jax.Array) -> jax.Array:
    """`x`, split along its first axis if the caller has devices to spare. Values are unchanged.

    GPUs do not split it: launches bound a search there, and each round would add two collectives.
    """
    if device_count() > 1 and platforms.target() != "gpu":
        return jax.lax.with_sharding_constraint(x, PartitionSpec(AXIS))
    return x


def divided(tree: PyTree) -> PyTree:
    """Arrays of [N, ...], split along N among the caller's devices, if their number divides it."""
    count = device_count()
    if count == 1 or len(jax.tree.leaves(tree)[0]) % count:
        return tree
    return jax.lax.with_sharding_constraint(tree, PartitionSpec(AXIS))
