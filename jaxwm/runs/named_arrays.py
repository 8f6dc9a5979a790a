"""Names the arrays of a pytree, so that files do not depend on Python classes."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxwm.errors import UserError


def names(tree: Any) -> Any:
    """The same tree, with each leaf replaced by its path, such as "params/rssm/cell/in/bias"."""
    return jax.tree.map_with_path(
        lambda path, _: jax.tree_util.keystr(path, simple=True, separator="/"), tree
    )


def flatten(tree: Any) -> dict[str, Any]:
    """Each leaf, by name."""
    return dict(zip(jax.tree.leaves(names(tree)), jax.tree.leaves(tree), strict=True))


def fill(template: Any, leaf_names: Any, arrays: Mapping[str, np.ndarray], source: object) -> Any:
    """`template`, with each leaf replaced by the array that `leaf_names` gives for it."""

    def pick(leaf: Any, name: str) -> np.ndarray:
        if name not in arrays:
            raise UserError(f"{source} has no array {name!r}")
        if arrays[name].shape != leaf.shape:
            raise UserError(
                f"{name!r} has shape {arrays[name].shape} in {source}, but this config needs "
                f"{leaf.shape}"
            )
        return arrays[name].astype(leaf.dtype, copy=False)

    return jax.tree.map(pick, template, leaf_names)
