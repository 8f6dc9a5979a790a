"""Many small arrays in few kernels and transfers."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.aliases import PyTree
from jaxwm.backend.platforms import is_for_cpu

# The norms of many small arrays, in few kernels.


def leaf_norms(tree: PyTree) -> PyTree:
    """The Euclidean norm of each array. On an accelerator, those of similar size share a kernel."""
    if is_for_cpu():
        return jax.tree.map(jnp.linalg.vector_norm, tree)
    groups = collections.defaultdict(list)
    for leaf in jax.tree.leaves(tree):
        groups[_size_class(leaf)].append(leaf.ravel())
    norms = {size_class: iter(_norms_together(group)) for size_class, group in groups.items()}
    return jax.tree.map(lambda leaf: next(norms[_size_class(leaf)]), tree)


def global_norm(tree: PyTree) -> jax.Array:
    """The norm of all arrays together. It shares its kernels with `leaf_norms` of the same tree."""
    return jnp.linalg.vector_norm(jnp.stack(jax.tree.leaves(leaf_norms(tree))))


def _size_class(array: jax.Array) -> int:
    """Sizes within a class differ by less than a factor of 4, which bounds the padding."""
    return array.size.bit_length() // 2


def _norms_together(vectors: list[jax.Array]) -> jax.Array:
    longest = max(map(len, vectors))
    rows = [jnp.pad(vector, (0, longest - len(vector))) for vector in vectors]
    return jnp.linalg.vector_norm(jnp.stack(rows), axis=1)


# Joins named arrays, so that few transfers take them between the host and the devices.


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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Upload:
    """Groups of named NumPy arrays, as one flat array for each type."""

    values: dict[str, jax.Array | np.ndarray]
    # Each array's group, name, type and shape.
    layout: tuple[tuple[str, str, str, tuple[int, ...]], ...] = dataclasses.field(
        metadata={"static": True}
    )

    @classmethod
    def of(cls, groups: Mapping[str, Mapping[str, np.ndarray]]) -> Self:
        """Packs the arrays on the host."""
        by_type: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        layout = []
        for group, arrays in groups.items():
            for name, array in arrays.items():
                by_type[array.dtype.char].append(array)
                layout.append((group, name, array.dtype.char, array.shape))
        values = {kind: np.concatenate(arrays, axis=None) for kind, arrays in by_type.items()}
        return cls({**values}, tuple(layout))

    def unpack(self) -> dict[str, dict[str, jax.Array]]:
        """The groups that hold any array, inside a compiled program."""
        groups: dict[str, dict[str, jax.Array]] = {}
        starts = dict.fromkeys(self.values, 0)
        for group, name, kind, shape in self.layout:
            stop = starts[kind] + math.prod(shape)
            flat = self.values[kind][starts[kind] : stop]
            groups.setdefault(group, {})[name] = jnp.reshape(flat, shape)
            starts[kind] = stop
        return groups
