"""Converts a recording, or a user's context, to the arrays that an agent sees."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import numpy as np

from jaxwm.aliases import PyTree
from jaxwm.data import recording, rows
from jaxwm.data.recording import Recording, some_of, spelt
from jaxwm.data.rows import Rows
from jaxwm.envs.environment import Step, checked_reward
from jaxwm.envs.spec import ACTION_MASK, ActionSpec, Entry, Spec
from jaxwm.errors import UserError

# Bounds and actions are often rounded differently.
_ACTION_TOLERANCE = 1e-3


def observed(recording: Recording, spec: Spec) -> Recording:
    """The recording without the observations that the environment does not show."""
    arrays = recording.rows.observation
    used = set(_sources(recording, _expected(recording, spec)))
    rows = recording.rows._replace(observation={k: x for k, x in arrays.items() if k in used})
    unused = (key for key in arrays if key not in used)
    return recording._replace(rows=rows, left_out=(*recording.left_out, *unused))


def fit(
    recording: Recording, spec: Spec, has_scaled_actions: bool, clip_actions: bool
) -> tuple[Rows, int]:
    """Rows in the layout of `spec`, and how many actions were clipped. A misfit is named by key."""
    rows = recording.rows
    spec = _expected(recording, spec)
    keys = _sources(recording, spec)
    arrays = [rows.observation[key] for key in keys]
    if len(keys) < len(spec.entries):
        keys = keys * len(spec.entries)
        arrays = _split(arrays[0], spec)
    try:
        found = zip(spec.entries, keys, arrays, strict=True)
        observation = {entry.key: _converted(entry, key, x) for entry, key, x in found}
    except UserError as error:
        raise _misfit(recording, error) from error
    try:
        taken = rows.action[~rows.is_first].reshape(-1, rows.action[0].size)
        may_exceed = clip_actions or bool(spec.columns)
        scaled = scaled_actions(taken, spec.action, has_scaled_actions, may_exceed)
    except UserError as error:
        raise UserError(f"{recording.source}: {recording.action_key!r} {error}") from error
    action = np.zeros((len(rows.action), spec.action.size), np.float32)
    action[~rows.is_first] = scaled if spec.columns else np.clip(scaled, -1, 1)
    clipped = int((np.abs(scaled - action[~rows.is_first]) > _ACTION_TOLERANCE).any(1).sum())
    reward = rows.reward.astype(np.float32)
    return rows._replace(observation=observation, action=action, reward=reward, extras={}), clipped


def with_entries_of(spec: Spec, rows: Rows) -> Rows:
    """`rows`, [N, ...], with just the entries of `spec`. A missing mask allows every action."""
    allowing = {ACTION_MASK: np.ones(rows.action.shape, np.float32)} if spec.mask else {}
    arrays = allowing | rows.observation
    kept = {key: x for key, x in arrays.items() if any(key == own.key for own in spec.stored)}
    return rows._replace(observation=kept)


def _expected(recording: Recording, spec: Spec) -> Spec:
    """A spec whose entries are all those that the recording must hold."""
    has_mask = ACTION_MASK in recording.rows.observation
    entries = spec.stored if has_mask else spec.entries + spec.privileged
    return dataclasses.replace(spec, entries=entries, mask=None, privileged=())


def _sources(recording: Recording, spec: Spec) -> list[str]:
    """The file's key for each entry by name, or else the one key whose size fits them all."""
    arrays = recording.rows.observation
    keys = [entry.key for entry in spec.entries]
    spellings = spelt(recording.source, arrays, keys)
    if len(spellings) == len(keys):
        return list(spellings.values())
    if len(keys) == 1 and len(arrays) == 1:
        return list(arrays)
    size = sum(math.prod(entry.source_shape) for entry in spec.entries)
    fitting = [key for key, x in arrays.items() if math.prod(x.shape[1:]) == size]
    is_flat = all(entry.kind == "vector" for entry in spec.entries)
    if len(fitting) == 1 and (len(keys) == 1 or is_flat):
        return fitting
    held = ", ".join(f"{key!r} {x.shape[1:]}" for key, x in arrays.items())
    needed = ", ".join(f"{entry.key!r} {entry.source_shape}" for entry in spec.entries)
    if recording.left_out:
        held += f" (and, left out, {', '.join(some_of(recording.left_out))})"
    raise _misfit(recording, f"it holds {held}, and the environment observes {needed}")


def _split(flat: np.ndarray, spec: Spec) -> list[np.ndarray]:
    """Splits [N, D] into each entry's part, by the environment's own order, which is not sorted."""
    sizes = {entry.key: math.prod(entry.source_shape) for entry in spec.entries}
    edges = np.cumsum([sizes[key] for key in spec.own_order])[:-1]
    parts = np.split(flat.reshape(len(flat), -1), edges, 1)
    return [parts[spec.own_order.index(entry.key)] for entry in spec.entries]


def _misfit(recording: Recording, cause: object) -> UserError:
    return UserError(f"{recording.source} does not fit the environment: {cause}")


def _converted(entry: Entry, key: str, values: np.ndarray) -> np.ndarray:
    shape = values.shape[1:]
    if entry.kind == "image" and shape != entry.source_shape and values.dtype == np.uint8:
        height, width, channels = entry.shape
        if len(shape) == 3 and shape[1:] == (height, width) and shape[0] % channels == 0:
            return np.moveaxis(values[:, -channels:], 1, -1)  # The newest of a stack of frames.
    is_flat = entry.kind != "image" and math.prod(shape) == math.prod(entry.source_shape)
    if shape != entry.source_shape and not is_flat:
        raise UserError(f"{key!r} has shape {shape}, and {entry.key!r} needs {entry.source_shape}")
    return entry.convert(values.reshape(len(values), *entry.source_shape))


def scaled_actions(
    values: np.ndarray, spec: ActionSpec, is_scaled: bool, may_exceed: bool
) -> np.ndarray:
    """Actions, [N, any], as an agent's, [N, size], unclipped. An error's text lacks its subject."""
    size = values.shape[1]
    if choices := spec.choices:
        if size == len(choices.counts) and not (is_scaled and size == spec.size):
            indices = values - (0 if is_scaled else np.array(choices.starts))
            if not choices.contains(indices + choices.starts):
                raise UserError(f"holds values outside {choices}")
            return choices.one_hot(indices)
        blocks = np.split(values, np.cumsum(choices.counts)[:-1], 1)
        is_one_hot = np.isin(values, (0, 1)).all() and all((x.sum(1) == 1).all() for x in blocks)
        if size != spec.size or not is_one_hot:
            raise UserError(f"holds neither indices nor one-hot vectors of {choices}")
        return values
    if size != spec.size:
        raise UserError(f"has {size} entries, and the environment's action has {spec.size}")
    scaled = values if is_scaled else spec.scale(values)
    if not may_exceed and (largest := np.abs(scaled).max(initial=0)) > 1 + _ACTION_TOLERANCE:
        raise UserError(
            f"reaches {largest:.3g} times the bounds; check dataset.actions, or set "
            "dataset.clip_actions=true if the environment clipped them"
        )
    return scaled


# Reads the steps that a user hands to a meta-RL policy.

_FORM = "(observation, action, reward, next observation, terminated)"


def read_context(steps: Iterable[Sequence[PyTree]], spec: Spec) -> rows.Rows:
    """Steps in the environment's own units as pairs of rows, [N, 2, ...]."""
    singles = []
    for number, step in enumerate(steps):
        try:
            singles += _pair(step, spec)
        except UserError as error:
            raise UserError(f"step {number} of the context: {error}") from error
    if not singles:
        raise UserError(f"the context is empty; it needs steps of {_FORM}")
    return rows.steps_of(rows.stack(rows.layout(spec), singles))


def _pair(step: Sequence[PyTree], spec: Spec) -> list[rows.Rows]:
    if not isinstance(step, tuple | list) or len(step) != 5:
        raise UserError(f"expected {_FORM}")
    obs, action, reward, next_obs, terminated = step
    taken = recording.numbers("this step", "action", [action]).reshape(1, -1)
    (is_terminal,) = recording.flags("this step", "terminated", [terminated], 1)
    try:
        if not np.isfinite(taken).all():
            raise UserError("is not finite")
        (scaled,) = scaled_actions(taken, spec.action, is_scaled=False, may_exceed=True)
    except UserError as error:
        raise UserError(f"the action {error}") from error
    outcome = Step(spec.encode(next_obs), checked_reward(reward), 1, is_terminal, is_terminal)
    return [rows.single(Step(spec.encode(obs)), None), rows.single(outcome, scaled.clip(-1, 1))]
