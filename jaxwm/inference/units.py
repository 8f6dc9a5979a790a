"""Converts batches between an environment's own form and units and those of an agent."""

import dataclasses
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


def read_goal(spec: Spec, goal: Any, count: int | None) -> Observation:
    """`read_observations`, for the observation that is to be reached."""
    try:
        return read_observations(spec, goal, count)
    except UserError as error:
        raise UserError(f"the goal must be a whole observation, but in its {error}") from error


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


def read_actions(
    spec: ActionSpec, actions: Any, *layouts: tuple[int | str, ...], is_bounded: bool = True
) -> np.ndarray:
    """Checks actions whose leading axes are one of `layouts`, and returns them as [..., size].

    In a layout, a name stands for an axis of any length. Unless it `is_bounded`, as the range of a
    log is not, an action may lie outside the bounds.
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
    is_outside = np.abs(scaled) > 1 + _TOLERANCE
    if not is_bounded:  # Of an entry that never changed, no other value can be predicted.
        is_outside = np.equal(spec.low, spec.high) & ~np.isclose(flat, spec.low)
    if is_outside.any():
        row, entry = np.argwhere(is_outside)[0]
        bounds = f"{spec.low[entry]:g} to {spec.high[entry]:g}"
        raise UserError(f"entry {entry} of an action is {flat[row, entry]:g}, outside {bounds}")
    return (scaled.clip(-1, 1) if is_bounded else scaled).astype(np.float32).reshape(*leading, -1)


def read_controls(spec: Spec, actions: Any, *layouts: tuple[int | str, ...]) -> np.ndarray:
    """`read_actions` for the entries that are chosen: [..., U]."""
    return read_actions(controls_within(spec), actions, *layouts, is_bounded=not spec.columns)


def read_whole_actions(
    spec: Spec, actions: Any, disturbances: Any, *layouts: tuple[int | str, ...]
) -> np.ndarray:
    """`read_actions` with any disturbances, which come apart or as the actions' last entries."""
    is_lone_column = spec.columns and len(spec.columns.inputs) == 1 and layouts != ((),)
    if is_lone_column and np.ndim(actions) == 1:
        actions = np.asarray(actions)[:, None]
    if disturbances is None:
        if spec.disturbances and np.shape(actions)[-1:] != spec.action.source_shape:
            raise _lacks_disturbances(spec)
        return read_actions(spec.action, actions, *layouts, is_bounded=not spec.columns)
    chosen = read_controls(spec, actions, *layouts)
    leading = chosen.shape[:-1]
    shapes = dict.fromkeys(leading[start:] for start in range(len(leading) + 1))
    measured = _read_disturbances(spec, disturbances, *shapes)
    return np.concatenate([chosen, np.broadcast_to(measured, (*leading, spec.disturbances))], -1)


def read_forecast(spec: Spec, disturbances: Any, horizon: int) -> np.ndarray | None:
    """Disturbances, [W] or [T, W], as an agent's, [horizon, W]. The last value is held."""
    if disturbances is None:
        if spec.disturbances:
            raise _lacks_disturbances(spec)
        return None
    forecast = _read_disturbances(spec, disturbances, (), ("T",)).reshape(-1, spec.disturbances)
    return forecast[np.minimum(np.arange(horizon), len(forecast) - 1)]


def scaled_disturbances(spec: Spec, values: Array) -> Array:
    """[..., W] as an agent's, with no checks. JAX can trace it."""
    return _part(spec.action, slice(-spec.disturbances, None)).scale(values)


def controls_within(spec: Spec, limits: Any = None) -> ActionSpec:
    """The spec of the entries of an action that are chosen, with a user's (low, high) as bounds."""
    action = spec.action
    if spec.disturbances == action.size:
        raise UserError("this model has only disturbances, so there is nothing to choose")
    own = _part(action, slice(-spec.disturbances)) if spec.disturbances else action
    if limits is None:
        return own
    if action.choices:
        raise UserError("limits are for continuous actions")
    try:
        low, high = (np.broadcast_to(np.asarray(x, float), own.source_shape) for x in limits)
    except (TypeError, ValueError):
        shape = list(own.source_shape)
        raise UserError(f"limits must be (low, high), each a number or of shape {shape}") from None
    read_actions(own, [low, high], (2,), is_bounded=not spec.columns)
    if (low > high).any():
        raise UserError("limits must be (low, high), and a low one is above its high one")
    return dataclasses.replace(
        own, low=tuple(low.ravel().tolist()), high=tuple(high.ravel().tolist())
    )


def finite_array(name: str, values: Any) -> np.ndarray:
    """A user's numbers."""
    try:
        return np.asarray_chkfinite(values, np.float64)
    except (TypeError, ValueError):
        raise UserError(f"{name} must be one array of finite numbers") from None


def _part(action: ActionSpec, entries: slice) -> ActionSpec:
    low, high = action.low[entries], action.high[entries]
    return dataclasses.replace(action, source_shape=(len(low),), low=low, high=high)


def _read_disturbances(spec: Spec, values: Any, *layouts: tuple[int | str, ...]) -> np.ndarray:
    if not spec.disturbances:
        raise UserError("this model has no disturbances")
    values = finite_array("the disturbances", values)
    if spec.disturbances == 1 and values.shape[-1:] != (1,):
        values = values[..., None]
    try:
        own = _part(spec.action, slice(-spec.disturbances, None))
        return read_actions(own, values, *layouts, is_bounded=False)
    except UserError as error:
        raise UserError(f"in the disturbances: {error}") from error


def _lacks_disturbances(spec: Spec) -> UserError:
    assert spec.columns
    names = ", ".join(map(repr, spec.columns.disturbances))
    return UserError(f"this model needs disturbances=, with the values of {names}")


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
