"""Names the arrays of a pytree, so that files do not depend on Python classes."""

import collections
import re
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from jaxwm.aliases import Array, PyTree
from jaxwm.errors import UserError


def names(tree: PyTree) -> PyTree:
    """The same tree, with each leaf replaced by its path, such as "params/rssm/cell/in/bias".

    A class whose fields have been renamed keeps its stored names through `stored_as`, which maps
    regular expressions to their replacements. Of leaves that would share one, the last takes it.
    """
    paths, structure = jax.tree.flatten_with_path(tree)
    plain = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in paths]
    renamed = [_renamed(tree, name) for name in plain]
    last = {name: index for index, name in enumerate(renamed)}
    chosen = [x if last[x] == i else plain[i] for i, x in enumerate(renamed)]
    for name, count in collections.Counter(chosen).most_common(1):
        if count > 1:
            raise UserError(f"two arrays would be stored as {name!r}; keep / out of their keys")
    return jax.tree.unflatten(structure, chosen)


def _renamed(tree: PyTree, name: str) -> str:
    for pattern, replacement in getattr(tree, "stored_as", {}).items():
        name = re.sub(pattern, replacement, name)
    return name


def flatten(tree: PyTree) -> dict[str, Array]:
    """Each leaf, by name."""
    return dict(zip(jax.tree.leaves(names(tree)), jax.tree.leaves(tree), strict=True))


def fill(template: PyTree, leaf_names: PyTree, arrays: Mapping[str, Array], source: Path) -> PyTree:
    """`template`, with each leaf replaced by the array that `leaf_names` gives for it."""

    def pick(leaf: Array, name: str) -> np.ndarray:
        # Earlier releases stored only one of two leaves that would share a name.
        name = name if name in arrays else _renamed(template, name)
        if name not in arrays:
            raise UserError(f"{source} has no array {name!r}")
        if arrays[name].shape != leaf.shape:
            raise UserError(
                f"{name!r} has shape {arrays[name].shape} in {source}, but this config needs "
                f"{leaf.shape}"
            )
        return arrays[name].astype(leaf.dtype, copy=False)

    return jax.tree.map(pick, template, leaf_names)


def copied(prefix: str, tree: PyTree) -> dict[str, np.ndarray]:
    """A tree's arrays by name. On a CPU, `device_get` alone would share the device's memory."""
    return {prefix + name: np.array(x) for name, x in flatten(jax.device_get(tree)).items()}
