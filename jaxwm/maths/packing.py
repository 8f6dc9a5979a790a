"""Joins named arrays into one, so that a single transfer brings them all to the host."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """Arrays of [N, ...], flattened and side by side."""

    values: jax.Array  # [N, X] float32.
    # Each array's name, and its shape after the first axis.
    layout: tuple[tuple[str, tuple[int, ...]], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, arrays: Mapping[str, jax.Array]) -> Self:
        """Packs one or more arrays."""
        columns = [x.reshape(len(x), -1).astype(jnp.float32) for x in arrays.values()]
        layout = tuple((name, x.shape[1:]) for name, x in arrays.items())
        return cls(jnp.concatenate(columns, 1), layout)

    def fetch(self) -> dict[str, np.ndarray]:
        """Waits for the arrays, and returns them on the host in float32."""
        values = np.asarray(self.values)
        arrays = {}
        start = 0
        for name, shape in self.layout:
            stop = start + math.prod(shape)
            arrays[name] = values[:, start:stop].reshape(len(values), *shape)
            start = stop
        return arrays
