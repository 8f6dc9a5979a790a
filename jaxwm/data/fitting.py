"""Converts a recording to the arrays that an agent sees in a given environment."""

import math

import numpy as np

from jaxwm.data.recording import Recording
from jaxwm.data.rows import Rows
from jaxwm.envs.spec import ActionSpec, Entry, Spec
from jaxwm.errors import UserError

# Bounds and actions are often rounded differently.
_ACTION_TOLERANCE = 1e-3


def fit(recording: Recording, spec: Spec, has_scaled_actions: bool, clip_actions: bool) -> Rows:
    """Rows in the layout of `spec`. Whatever does not match it is refused by key."""
    rows = recording.rows
    try:
        observation = {
            entry.key: _converted(entry, *found)
            for entry, found in zip(spec.entries, _matched(rows.observation, spec), strict=True)
        }
    except UserError as error:
        raise UserError(f"{recording.source} does not fit the environment: {error}") from error
    action = np.zeros((len(rows.action), spec.action.size), np.float32)
    try:
        taken = rows.action[~rows.is_first].reshape(-1, rows.action[0].size)
        action[~rows.is_first] = actions(taken, spec.action, has_scaled_actions, clip_actions)
    except UserError as error:
        raise UserError(f"{recording.source}: {recording.action_key!r} {error}") from error
    return Rows(observation, action, rows.reward.astype(np.float32), *rows[3:-1], {})


def _matched(arrays: dict[str, np.ndarray], spec: Spec) -> list[tuple[str, np.ndarray]]:
    """For each entry, the file's key and array: by name, or else by the one size that fits."""
    if all(entry.key in arrays for entry in spec.entries):
        return [(entry.key, arrays[entry.key]) for entry in spec.entries]
    sizes = {entry.key: math.prod(entry.source_shape) for entry in spec.entries}
    if len(spec.entries) == 1 and len(arrays) == 1:
        return list(arrays.items())
    fitting = [(key, x) for key, x in arrays.items() if x[0].size == sum(sizes.values())]
    if len(fitting) == 1 and len(spec.entries) == 1:
        return fitting
    if len(fitting) == 1 and all(entry.kind == "vector" for entry in spec.entries):
        # A flat vector follows the environment's own order of keys, which need not be sorted.
        (key, flat), order = fitting[0], spec.own_order
        parts = np.split(flat.reshape(len(flat), -1), np.cumsum([sizes[k] for k in order])[:-1], 1)
        return [(key, parts[order.index(entry.key)]) for entry in spec.entries]
    held = ", ".join(f"{key!r} {x.shape[1:]}" for key, x in arrays.items())
    needed = ", ".join(f"{entry.key!r} {entry.source_shape}" for entry in spec.entries)
    raise UserError(f"it holds {held}, and the environment observes {needed}")


def _converted(entry: Entry, key: str, values: np.ndarray) -> np.ndarray:
    shape, count = values.shape[1:], len(values)
    if entry.kind == "image" and shape != entry.source_shape and values.dtype == np.uint8:
        height, width, channels = entry.shape
        if len(shape) == 3 and shape[1:] == (height, width) and shape[0] % channels == 0:
            return np.moveaxis(values[:, -channels:], 1, -1)  # The newest of a stack of frames.
    is_flat = entry.kind != "image" and math.prod(shape) == math.prod(entry.source_shape)
    if shape != entry.source_shape and not is_flat:
        raise UserError(f"{key!r} has shape {shape}, and {entry.key!r} needs {entry.source_shape}")
    return entry.convert(values.reshape(count, *entry.source_shape))


def actions(values: np.ndarray, spec: ActionSpec, is_scaled: bool, clip: bool) -> np.ndarray:
    """[N, any] to [N, size]. An error's message lacks its subject."""
    size = values.shape[1]
    if choices := spec.choices:
        if size == len(choices.counts) and not (is_scaled and size == spec.size):
            indices = values - (0 if is_scaled else np.array(choices.starts))
            if not ((indices % 1 == 0) & (indices >= 0) & (indices < choices.counts)).all():
                raise UserError(f"holds values outside {choices}")
            return choices.one_hot(indices.astype(int))
        blocks = np.split(values, np.cumsum(choices.counts)[:-1], 1)
        is_one_hot = np.isin(values, (0, 1)).all() and all((x.sum(1) == 1).all() for x in blocks)
        if size != spec.size or not is_one_hot:
            raise UserError(f"holds neither indices nor one-hot vectors of {choices}")
        return values
    if size != spec.size:
        raise UserError(f"has {size} entries, and the environment's action has {spec.size}")
    scaled = values if is_scaled else spec.scale(values)
    if not clip and (largest := np.abs(scaled).max(initial=0)) > 1 + _ACTION_TOLERANCE:
        raise UserError(
            f"reaches {largest:.3g} times the bounds; check dataset.actions, or set "
            "dataset.clip_actions=true if the environment clipped them"
        )
    return np.clip(scaled, -1, 1)
