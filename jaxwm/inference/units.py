"""Converts batches between an environment's own form and units and those of an agent."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxwm.aliases import Array, PyTree
from jaxwm.data import fitting
from jaxwm.envs.spec import ACTION_MASK, CLEAN_IMAGE, ActionSpec, Observation, Spec
from jaxwm.errors import UserError

# An action that has been rounded may lie this far outside its bounds, as a share of their reach.
_TOLERANCE = 1e-3


def with_clean_image(observation: Any) -> Mapping[str, Any]:
    """For an agent that trained on paired frames. The clean one serves only training."""
    frame = observation["image"] if isinstance(observation, Mapping) else observation
    return dict.fromkeys(("image", CLEAN_IMAGE), frame)


def read_observations(spec: Spec, observations: Any, count: int | None) -> Observation:
    """Checks `count` observations, or a lone one, and returns them as an agent's, [N, ...]."""
    if count is None:
        return {key: x[None] for key, x in spec.encode(observations).items()}
    return {entry.key: entry.encode(observations, count) for entry in spec.entries}


def read_mask(spec: Spec, observations: Any, beside: Any, count: int | None) -> Observation:
    """Any mask that a policy needs, [N, A], by its key: that `beside`, or the observations'."""
    if not spec.mask:
        if beside is not None:
            raise UserError("this policy was trained without a mask, and takes no action_mask")
        return {}
    if beside is None and not spec.mask.path:
        raise UserError("this policy needs action_mask=, from the environment's info or method")
    given = observations if beside is None else {ACTION_MASK: beside}
    mask = spec.mask.encode(given, *([] if count is None else [count]))
    return {ACTION_MASK: mask.reshape(count or 1, -1)}


def read_actions(spec: ActionSpec, actions: Any, *layouts: tuple[int | str, ...]) -> np.ndarray:
    """Checks actions whose leading axes are one of `layouts`, and returns them as [..., size].

    In a layout, a name stands for an axis of any length.
    """
    try:
        values = np.asarray(actions, np.float64)
    except (TypeError, ValueError):
        raise UserError("the actions must be one array of numbers") from None
    if layouts == ((),) and values.size == math.prod(spec.source_shape) == 1:
        values = values.reshape(spec.source_shape)  # A bare number stands for an array of one.
    shapes = [(*layout, *spec.source_shape) for layout in layouts]
    if not values.size or not any(_fits(values.shape, shape) for shape in shapes):
        expected = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
        raise UserError(f"expected actions of shape {expected}, got {list(values.shape)}")
    if not np.isfinite(values).all():
        raise UserError("an action is not finite")
    leading = values.shape[: values.ndim - len(spec.source_shape)]
    flat = values.reshape(math.prod(leading), -1)
    try:
        scaled = fitting.scaled_actions(flat, spec, is_scaled=False, may_exceed=True)
    except UserError as error:
        raise UserError(f"an action {error}") from error
    if (is_outside := np.abs(scaled) > 1 + _TOLERANCE).any():
        row, entry = np.argwhere(is_outside)[0]
        bounds = f"{spec.low[entry]:g} to {spec.high[entry]:g}"
        raise UserError(f"entry {entry} of an action is {flat[row, entry]:g}, outside {bounds}")
    return scaled.clip(-1, 1).astype(np.float32).reshape(*leading, -1)


def own_observations(spec: Spec, observations: Mapping[str, Array]) -> PyTree:
    """An agent's observations, [..., *shape], in the environment's form. JAX can trace it."""
    return nested({x.path: x.for_environment(observations[x.key]) for x in spec.entries})


def nested(leaves: Mapping[tuple[str | int, ...], Any], kinds: tuple = (dict, tuple)) -> Any:
    """The leaves at their paths, in containers of the two `kinds`."""
    if () in leaves:
        return leaves[()]
    children = {
        name: nested({path[1:]: x for path, x in leaves.items() if path[0] == name}, kinds)
        for name in dict.fromkeys(path[0] for path in leaves)
    }
    mapping, sequence = kinds
    places = range(len(children))
    is_sequence = set(children) == set(places)
    return sequence([children[i] for i in places]) if is_sequence else mapping(children)


def _fits(shape: tuple[int, ...], pattern: tuple[int | str, ...]) -> bool:
    pairs = zip(shape, pattern, strict=False)
    return len(shape) == len(pattern) and all(isinstance(x, str) or n == x for n, x in pairs)
