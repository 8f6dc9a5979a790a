"""A JAX environment's state as plain arrays, which a loop can carry and a checkpoint can hold."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxwm.aliases import PyTree
from jaxwm.errors import UserError

Physics = tuple[jax.Array, ...]


class PhysicsLayout:
    """Converts states to arrays of fixed types, given the shapes after a reset and after a step.

    Keys become their data. Empty arrays, of which MuJoCo has many, are left out.
    """

    def __init__(self, first: PyTree, later: PyTree) -> None:
        structures: list[PyTree] = [jax.tree.structure(x) for x in (first, later)]
        self._structure = structures[0]
        if structures[0] != structures[1]:
            paths = [set(map(_name, dict(jax.tree.leaves_with_path(x)))) for x in (first, later)]
            odd = ", ".join(sorted(paths[0] ^ paths[1])) or "their classes or static fields"
            raise UserError(f"reset and step must return states alike, and they differ in {odd}")
        self._leaves = []
        pairs = zip(jax.tree.leaves_with_path(first), jax.tree.leaves(later), strict=True)
        for (path, old), new in pairs:
            if old.shape != new.shape:
                raise UserError(
                    f"the state's {_name(path)} has shape {old.shape} after reset, and "
                    f"{new.shape} after step"
                )
            # A reward of 0 after a reset must not make integers of the later ones.
            dtype = old.dtype if _is_key(old) else jnp.promote_types(old.dtype, new.dtype)
            self._leaves.append(jax.ShapeDtypeStruct(old.shape, dtype))

    @classmethod
    def of(cls, state: PyTree, step: Callable[[PyTree, PyTree], PyTree], action: PyTree) -> Self:
        """The layout for all steps from a `state` of these shapes.

        A float may take several steps to reach a field that began as an integer.
        """
        while True:
            layout = cls(state, jax.eval_shape(step, state, action))
            if [x.dtype for x in layout._leaves] == [x.dtype for x in jax.tree.leaves(state)]:
                return layout
            state = jax.tree.unflatten(layout._structure, layout._leaves)

    def pack(self, state: PyTree) -> Physics:
        """The arrays of a state."""
        pairs = zip(jax.tree.leaves(state), self._leaves, strict=True)
        return tuple(
            jax.random.key_data(x) if _is_key(like) else jnp.asarray(x, like.dtype)
            for x, like in pairs
            if like.size
        )

    def unpack(self, physics: Physics) -> PyTree:
        """The inverse of `pack`."""
        arrays = iter(physics)

        def leaf(like: jax.ShapeDtypeStruct) -> PyTree:
            if _is_key(like):
                return jax.random.wrap_key_data(next(arrays))
            return next(arrays) if like.size else np.zeros(like.shape, like.dtype)

        return jax.tree.unflatten(self._structure, list(map(leaf, self._leaves)))


def _is_key(x: jax.ShapeDtypeStruct) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
