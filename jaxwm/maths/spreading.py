"""Lets a search mark the axis along which its work can be divided."""

import jax
from jax.sharding import PartitionSpec

AXIS = "work"


def spread(x: jax.Array) -> jax.Array:
    """`x`, split along its first axis if the caller has devices to spare. Values are unchanged."""
    if AXIS in jax.sharding.get_abstract_mesh().auto_axes:
        return jax.lax.with_sharding_constraint(x, PartitionSpec(AXIS))
    return x
