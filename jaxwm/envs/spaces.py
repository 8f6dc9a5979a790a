"""Reads a `Spec` off Gymnasium spaces, and Gymnasium spaces off dm_env specs."""

import fnmatch
import math
from collections.abc import Iterator, Mapping

import numpy as np
from gymnasium import spaces

from jaxwm.aliases import PyTree
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.spec import ACTION_MASK, PRIVILEGED_STATE, ActionSpec, Choices, Entry, Spec
from jaxwm.errors import UserError, unknown

# Anything smaller is a vector: strided convolutions would have nothing to slide over.
_MIN_IMAGE_SIDE = 8
# A smaller table of floats is taken for readings.
_MIN_GREY_SIDE = 32
# The most values in one array of an observation, and in an action. A choice counts as one.
_MAX_OBSERVED = 2**26
_MAX_ACTION_SIZE = 2**20

# Where an array lies in a nested observation.
Path = tuple[str | int, ...]
_Images = tuple[str, ...] | None  # `env.images`.
_Discrete = spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


def read_spec(
    observation: spaces.Space,
    action: spaces.Space,
    action_limit: float | None,
    config: EnvConfig | None = None,
) -> Spec:
    """The `Spec` of Gymnasium spaces. Those that no agent can use are refused by name.

    A `config` may choose among the entries, and set a mask and a privileged state apart.
    """
    leaves = dict(_leaves(observation, ()))
    action_spec = read_action(action, action_limit)
    _require_within("the action", action_spec.size, _MAX_ACTION_SIZE)
    mask = None
    if config and config.action_mask and action_spec.choices and (ACTION_MASK,) in leaves:
        mask = mask_entry(_shape(leaves.pop((ACTION_MASK,))), action_spec, (ACTION_MASK,))
    images = config.images if config and not config.renders_observations else None
    for name in set(images or ()) - {_key(path) or "image" for path in leaves}:
        raise unknown("entry in env.images", name, [_key(path) or "image" for path in leaves])
    if config and config.observation_keys:
        leaves = _chosen(leaves, config.observation_keys, images)
    text = [path for path, space in leaves.items() if _is_text(space)]
    kept = {path: space for path, space in leaves.items() if path not in text}
    entries = [entry for path, space in kept.items() if (entry := _entry(space, path, images))]
    keys = [entry.key for entry in entries]
    if not keys:
        raise UserError(f"the observation space is {'only Text' if text else 'empty'}")
    if clashes := {key for key in keys if keys.count(key) > 1}:
        raise UserError(f"two observations flatten to the key {min(clashes)!r}; rename one")
    entries.sort(key=lambda entry: entry.key)
    for entry in entries:
        _require_within(f"observation {entry.key!r}", math.prod(entry.shape), _MAX_OBSERVED)
    privileged = _privileged(entries) if config and config.privileged_state else ()
    inputs = tuple(entry for entry in entries if entry not in privileged)
    return Spec(inputs, action_spec, tuple(keys), tuple(map(_key, text)), mask, privileged)


def mask_entry(shape: tuple[int, ...], action: ActionSpec, path: Path = ()) -> Entry:
    """The entry of a mask, which must have a flag for each choice."""
    if math.prod(shape) != action.size:
        raise UserError(
            f"the {ACTION_MASK} has shape {shape}, and the action has {action.size} choices; give "
            "a flag for each, or set env.action_mask=false"
        )
    return Entry(ACTION_MASK, path, "vector", shape)


def _chosen(
    leaves: dict[Path, spaces.Space], names: tuple[str, ...], images: _Images
) -> dict[Path, spaces.Space]:
    """The leaves that `env.observation_keys` names, alone or by a dict that holds them."""
    entry = _entry(leaves[()], (), images) if () in leaves else None
    keys = {path: entry.key if entry else _key(path) for path in leaves}

    def is_named(key: str, name: str) -> bool:
        return key == name or key.startswith(f"{name}/") or fnmatch.fnmatchcase(key, name)

    for name in names:
        if name != ACTION_MASK and not any(is_named(key, name) for key in keys.values()):
            raise unknown("entry in env.observation_keys", name, keys.values())
    return {path: x for path, x in leaves.items() if any(is_named(keys[path], n) for n in names)}


def _privileged(entries: list[Entry]) -> tuple[Entry, ...]:
    """The entries for critics alone. If there are no others, a policy needs them too."""
    found = tuple(entry for entry in entries if entry.path[:1] == (PRIVILEGED_STATE,))
    if len(found) == len(entries):
        return ()
    if images := [entry.key for entry in found if entry.kind == "image"]:
        raise UserError(
            f"{images[0]!r} is an image, and critics take only vectors beside the policy's inputs; "
            "leave it out with env.observation_keys, or set env.privileged_state=false"
        )
    return found


def from_dm_env(spec: PyTree) -> spaces.Space:
    """The Gymnasium space for a nest of dm_env specs."""
    if isinstance(spec, Mapping):
        return spaces.Dict([(key, from_dm_env(value)) for key, value in spec.items()])
    if isinstance(spec, tuple | list):
        return spaces.Tuple([from_dm_env(value) for value in spec])
    if hasattr(spec, "num_values"):
        return spaces.Discrete(spec.num_values)
    if spec.dtype.kind not in "biuf":
        return spaces.Text(1)
    if hasattr(spec, "minimum"):
        low, high = (np.broadcast_to(bound, spec.shape) for bound in (spec.minimum, spec.maximum))
        return spaces.Box(low, high, spec.shape, spec.dtype)
    if spec.dtype == np.uint8:
        return spaces.Box(0, 255, spec.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, spec.shape, np.float64)


def _leaves(space: spaces.Space, path: Path) -> Iterator[tuple[Path, spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for name, child in children:
            yield from _leaves(child, (*path, name))
    else:
        yield path, space


def _is_text(space: spaces.Space) -> bool:
    """Whether a space holds text. MiniGrid's mission has a class of its own."""
    dtype = getattr(space, "dtype", None)
    return isinstance(space, spaces.Text) or (dtype is not None and np.dtype(dtype).kind in "US")


def _key(path: Path) -> str:
    return "/".join(map(str, path))


def _entry(space: spaces.Space, path: Path, images: _Images) -> Entry | None:
    """The entry for one array of an observation, unless that is empty."""
    key = _key(path)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return Entry(key or "state", path, "discrete", _shape(space), choices=_choices(space))
    is_image = _looks_like_image(space) if images is None else (key or "image") in images
    if is_image:
        if not (isinstance(space, spaces.Box) and (axes := _image_axes(space))):
            raise UserError(
                f"env.images names {key or 'image'!r}, which is no Box from 0 to a finite bound "
                f"with 2 to 4 axes and sides of at least {_MIN_IMAGE_SIDE}"
            )
        scale = 255 / float(space.high.max())
        return Entry(key or "image", path, "image", _shape(space), axes, scale)
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return None if 0 in _shape(space) else Entry(key or "state", path, "vector", _shape(space))
    raise UserError(
        f"observation {key or 'space'!r} is {_kind(space)}; jaxwm reads Gymnasium's Box, Discrete, "
        "MultiDiscrete and MultiBinary, nested in Dict or Tuple"
    )


def _kind(space: object) -> str:
    name, package = type(space).__name__, type(space).__module__.partition(".")[0]
    if package in ("gymnasium", "builtins"):
        return name
    return f"{name} of the {'old ' * (package == 'gym')}{package} package"


def _require_within(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise UserError(f"{name} has {size:,} values or choices, and the limit is {limit:,}")


def _looks_like_image(space: spaces.Space) -> bool:
    if not (isinstance(space, spaces.Box) and _image_axes(space)):
        return False
    is_table = space.high.dtype.kind == "f" and len(space.shape) == 2
    return space.high.max() in (1, 255) and not (is_table and min(space.shape) < _MIN_GREY_SIDE)


def _image_axes(box: spaces.Box) -> tuple[int, ...]:
    """The height and width axes, or nothing if the box cannot be an image."""
    in_pixel_range = box.low.size > 0 and box.low.min() == 0 and 0 < box.high.max() < np.inf
    rank = len(box.shape)
    if not in_pixel_range or not 2 <= rank <= 4:
        return ()
    is_channels_first = rank == 2 or box.shape[-3] < box.shape[-1]
    axes = (rank - 2, rank - 1) if is_channels_first else (rank - 3, rank - 2)
    return axes if min(box.shape[axis] for axis in axes) >= _MIN_IMAGE_SIDE else ()


def read_action(space: spaces.Space, limit: float | None) -> ActionSpec:
    """The spec of an action space. `limit` stands in for infinite bounds."""
    if not isinstance(space, spaces.Box | _Discrete):
        raise UserError(
            f"the action space is {_kind(space)}; jaxwm acts in one Box, Discrete, "
            "MultiDiscrete or MultiBinary"
        )
    shape = _shape(space)
    dtype = str(space.dtype)
    if 0 in shape:
        raise UserError("the action space is empty")
    if not isinstance(space, spaces.Box) or np.dtype(dtype).kind != "f":
        return ActionSpec(shape, dtype, choices=_choices(space))
    bounds = np.stack([space.low.ravel(), space.high.ravel()]).astype(np.float64)
    # dm_control writes "no limit" as 1e10.
    unbounded = np.abs(bounds) >= 1e10
    if unbounded.any():
        if limit is None:
            raise UserError(
                f"action {unbounded.any(axis=0).argmax()} has an infinite bound; give the space a "
                "range, or set env.action_limit"
            )
        bounds = np.where(unbounded, np.sign(bounds) * limit, bounds)
        if (bounds[0] > bounds[1]).any():
            raise UserError(f"env.action_limit {limit} lies outside the action's finite bounds")
    return ActionSpec(shape, dtype, tuple(bounds[0].tolist()), tuple(bounds[1].tolist()))


def _choices(space: _Discrete | spaces.Box) -> Choices:
    if isinstance(space, spaces.MultiBinary):
        size = math.prod(_shape(space))
        return Choices((2,) * size, (0,) * size)
    if isinstance(space, spaces.Box):
        # Python's integers, since the full range of int64 has more values than int64 holds.
        starts = space.low.astype(int)
        counts = space.high.astype(object) - starts.astype(object) + 1
    else:
        starts = np.asarray(space.start)
        counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    return Choices(tuple(np.ravel(counts).tolist()), tuple(np.ravel(starts).tolist()))


def _shape(space: spaces.Space) -> tuple[int, ...]:
    return tuple(int(side) for side in space.shape or ())
