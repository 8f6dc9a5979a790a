"""Translates between an environment's own values and the arrays that agents see.

A `Spec` is plain data, so a saved policy can apply it without a simulator. What takes an `Array`
works on NumPy's and on JAX's alike, also inside a compiled call.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import numpy as np

from jaxwm.aliases import Array, Json, PyTree
from jaxwm.errors import UserError

Observation = dict[str, np.ndarray]

# The key of a frame without its distractions.
CLEAN_IMAGE = "clean_image"
# The keys of the discrete actions that are allowed, and of what only critics see.
ACTION_MASK = "action_mask"
PRIVILEGED_STATE = "privileged_state"
# The keys of a goal environment's observation, as Gymnasium-Robotics names them.
ACHIEVED_GOAL = "achieved_goal"
DESIRED_GOAL = "desired_goal"
# An agent that is given its goals finds each entry of one beside its observation, after this.
GOAL_PREFIX = " goal/"

# Of a byte's level. It allows for float32's rounding.
_LEVEL_TOLERANCE = 1e-3
_LARGEST_FLOAT32 = np.finfo(np.float32).max


def as_goal(observation: Mapping[str, Array]) -> dict[str, Array]:
    """An observation under the keys at which an agent finds its goal."""
    return {GOAL_PREFIX + key: x for key, x in observation.items()}


@dataclasses.dataclass(frozen=True)
class Choices:
    """Discrete values: element i is one of `counts[i]` integers from `starts[i]`."""

    counts: tuple[int, ...]
    starts: tuple[int, ...]

    def one_hot(self, indices: Array) -> Array:
        """One-hot blocks, [..., sum(counts)], for indices from zero, [..., len(counts)]."""
        owners, places = self._places
        return (indices[..., owners] == places).astype(np.float32)

    def values(self, scores: Array) -> Array:
        """The best value of each element, [..., len(counts)], for `scores`, [..., sum(counts)]."""
        best = [scores[..., block].argmax(-1) for block in self._blocks]
        return scores.__array_namespace__().stack(best, -1) + np.array(self.starts)

    def contains(self, values: Array) -> Array:
        """Whether all of `values`, [..., len(counts)], are among these."""
        indices = values - np.array(self.starts)
        return ((indices % 1 == 0) & (indices >= 0) & (indices < np.array(self.counts))).all()

    def allows(self, mask: np.ndarray, vector: np.ndarray) -> bool:
        """Whether `mask` allows the best values of `vector`. A block of zeros forbids nothing."""
        return all(mask[x][vector[x].argmax()] > 0 or not mask[x].any() for x in self._blocks)

    @functools.cached_property
    def _blocks(self) -> list[slice]:
        edges = itertools.accumulate(self.counts, initial=0)
        return [slice(*pair) for pair in itertools.pairwise(edges)]

    @functools.cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        """For each entry of the blocks, its element and its index there."""
        owners = np.repeat(np.arange(len(self.counts)), self.counts)
        return owners, np.concatenate([np.arange(count) for count in self.counts])


@dataclasses.dataclass(frozen=True)
class Entry:
    """One array of an observation. Agents see uint8 [H, W, C] images and float32 vectors."""

    key: str
    path: tuple[str | int, ...]  # Where it lies in the environment's nested observation.
    kind: Literal["image", "vector", "discrete"]
    source_shape: tuple[int, ...]
    image_axes: tuple[int, ...] = ()  # The source's height and width axes. Others are channels.
    image_scale: float = 1.0  # Takes the source's values to 0..255.
    choices: Choices | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that agents see."""
        size = math.prod(self.source_shape)
        if self.kind == "image":
            height, width = (self.source_shape[axis] for axis in self.image_axes)
            return height, width, size // (height * width)
        return (sum(self.choices.counts) if self.choices else size,)

    @property
    def dtype(self) -> np.dtype:
        """The type that agents see."""
        return np.dtype(np.uint8 if self.kind == "image" else np.float32)

    def encode(self, observation: PyTree, *batch: int) -> np.ndarray:
        """Picks this entry out of an observation or a batch, checks it, and converts a copy."""
        value = self._find(observation)
        shape = (*batch, *self.source_shape)
        # A bare number may stand for an array of one, and the reverse.
        is_bare = math.prod(self.source_shape) == 1 and value.size == math.prod(batch)
        if value.shape != shape and not is_bare:
            raise self._mismatch(f"shape {shape}", f"shape {value.shape}")
        return self.convert(value.reshape(shape))

    def convert(self, value: np.ndarray) -> np.ndarray:
        """Checks [..., *source_shape], and returns a copy as [..., *shape]."""
        if value.dtype.kind not in "biuf":
            raise self._mismatch("numbers", f"values of type {value.dtype}")
        if self.kind == "vector" and not (fits := np.abs(value) <= _LARGEST_FLOAT32).all():
            index = fits.argmin()
            raise self._mismatch("finite float32 values", f"{value.flat[index]} at index {index}")
        if not self.fits(value):
            span = f"{value.dtype} from {value.min()} to {value.max()}"
            came = " ".join(str(value).split()) if self.choices else span
            raise self._mismatch(self.expected, came)
        return np.ascontiguousarray(self.for_agent(value))

    def fits(self, value: Array) -> Array:
        """Whether finite values, [..., *source_shape], are among the choices, or are pixels."""
        if self.choices:
            return self.choices.contains(value.reshape(-1, len(self.choices.counts)))
        if self.kind == "vector" or self._holds_bytes(value):
            return True
        scaled = (value * self.image_scale).round()
        # Floats in 0..1 where bytes were declared would round to a black frame.
        is_unscaled = (value % 1 != 0).any() & (value.max() <= 1) & (self.image_scale == 1)
        return (scaled.min() >= 0) & (scaled.max() <= 255) & ~is_unscaled

    @property
    def expected(self) -> str:
        """In words, what `fits` asks for."""
        pixels = f"pixels from 0 to {255 / self.image_scale:g}"
        return f"values within {self.choices}" if self.choices else pixels

    def for_agent(self, value: Array) -> Array:
        """[..., *source_shape] as agents see it, [..., *shape], with no checks."""
        leading = value.shape[: value.ndim - len(self.source_shape)]
        if self.choices:
            return self.choices.one_hot(value.reshape(*leading, -1) - np.array(self.choices.starts))
        if self.kind == "image":
            if not self._holds_bytes(value):
                value = (value * self.image_scale).round().clip(0, 255)
            axes = len(leading) + np.array([self.image_axes, (0, 1)])
            value = value.__array_namespace__().moveaxis(value, *axes)
        return value.reshape(*leading, *self.shape).astype(self.dtype)

    def for_environment(self, value: Array) -> Array:
        """The inverse of `for_agent`."""
        leading = value.shape[: value.ndim - len(self.shape)]
        if self.kind != "image":
            value = self.choices.values(value) if self.choices else value
            return value.reshape(*leading, *self.source_shape)
        others = [n for axis, n in enumerate(self.source_shape) if axis not in self.image_axes]
        axes = len(leading) + np.array([(0, 1), self.image_axes])
        value = value.reshape(*value.shape[:-1], *others)
        value = value.__array_namespace__().moveaxis(value, *axes)
        return value if self.image_scale == 1 else value / self.image_scale

    def require_bytes(self, observation: PyTree) -> None:
        """Refuses an image whose values would change if they were stored as bytes."""
        value = self._find(observation)
        if value.dtype.kind == "f" and not self.are_bytes(value):
            raise self.not_bytes()

    def are_bytes(self, value: Array) -> Array:
        """Whether an image, in NumPy or JAX, has only the 256 levels of a byte."""
        scaled = value * self.image_scale
        return (abs(scaled - scaled.round()) <= _LEVEL_TOLERANCE).all()

    def not_bytes(self) -> UserError:
        """The error for an entry that looks like an image, and has finer values."""
        return UserError(
            f"observation {self.key!r} has an image's shape and range, but values between the 256 "
            f"levels of a byte. To round them, set env.images={self.key}. To keep them as numbers, "
            "set env.images to the other images, or to nothing"
        )

    def _find(self, observation: PyTree) -> np.ndarray:
        # A lone array may come bare or under its key.
        path = (self.key,) if not self.path and isinstance(observation, Mapping) else self.path
        try:
            for part in path:
                observation = observation[part]
            return np.asarray(observation)
        except (LookupError, TypeError, ValueError):
            is_mapping = isinstance(observation, Mapping)
            came = f"only keys {list(observation)}" if is_mapping else type(observation).__name__
            raise self._mismatch(f"shape {self.source_shape}", came) from None

    def _holds_bytes(self, value: Array) -> bool:
        return value.dtype == np.uint8 and self.image_scale == 1

    def _mismatch(self, expected: str, came: str) -> UserError:
        return UserError(f"observation {self.key!r}: expected {expected}, got {came}")


@dataclasses.dataclass(frozen=True)
class ActionSpec:
    """An action space. Agents act with one float32 vector: in [-1, 1], or of one-hot blocks."""

    source_shape: tuple[int, ...]
    source_dtype: str
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    choices: Choices | None = None

    @property
    def size(self) -> int:
        """The length of an agent's action."""
        return sum(self.choices.counts) if self.choices else len(self.low)

    def for_environment(self, actions: Array) -> Array:
        """An agent's actions, [..., size], in the environment's units, [..., *source_shape]."""
        if self.choices:
            values = self.choices.values(actions)
        else:
            low, high, middle, reach = self._bounds
            values = (actions * reach + middle).clip(low, high)
        return values.reshape((*actions.shape[:-1], *self.source_shape))

    def decode(self, actions: np.ndarray) -> Any:
        """`for_environment` in the space's own type. A lone choice is a Python integer."""
        values = self.for_environment(actions).astype(self.source_dtype)
        return int(values) if self.choices and not values.shape else values

    def scale(self, values: np.ndarray) -> np.ndarray:
        """Continuous actions in the environment's units, [..., size], as an agent's."""
        _, _, middle, reach = self._bounds
        return (values - middle) / np.where(reach > 0, reach, 1)

    @functools.cached_property
    def _bounds(self) -> tuple[np.ndarray, ...]:
        low = np.array(self.low)
        high = np.array(self.high)
        return low, high, (high + low) / 2, (high - low) / 2

    def sample(self, rng: np.random.Generator, mask: np.ndarray | None = None) -> np.ndarray:
        """A uniformly random action, [size], among those that a `mask`, [size], allows."""
        if self.choices and mask is not None:
            chosen = self.choices.values(rng.random(self.size) + (mask > 0))
            return self.choices.one_hot(np.subtract(chosen, self.choices.starts))
        if self.choices:
            return self.choices.one_hot(rng.integers(self.choices.counts))
        return rng.uniform(-1, 1, self.size).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Columns:
    """The names of a log's columns. An action holds its inputs, and then its disturbances."""

    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    disturbances: tuple[str, ...] = ()
    period: float | None = None  # The time between two rows, if it has a clock.


@dataclasses.dataclass(frozen=True)
class Spec:
    """What an agent observes, sorted by key, and how it acts."""

    entries: tuple[Entry, ...]
    action: ActionSpec
    # The keys as the environment lists them, and so as others flatten them.
    own_order: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    # The keys that hold text, which no agent sees.
    left_out: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    # Says which discrete actions are allowed. With no path, it comes beside the observation.
    mask: Entry | None = None
    # The vectors that critics may read, and no policy.
    privileged: tuple[Entry, ...] = ()
    # For a spec that is a log's. The action's bounds are then only the range that was logged.
    columns: Columns | None = dataclasses.field(default=None, compare=False)
    # False if it is that of a dataset with no rewards.
    has_rewards: bool = dataclasses.field(default=True, compare=False)
    # Whether the environment can say what a step would have earned for another goal.
    judges_goals: bool = dataclasses.field(default=False, compare=False)

    @property
    def disturbances(self) -> int:
        """How many of an action's last entries are measured, and cannot be chosen."""
        return len(self.columns.disturbances) if self.columns else 0

    @property
    def for_acting(self) -> tuple[Entry, ...]:
        """The entries that a policy needs: its inputs, and any mask."""
        return (*self.entries, self.mask) if self.mask else self.entries

    @property
    def stored(self) -> tuple[Entry, ...]:
        """The entries of a row."""
        return self.for_acting + self.privileged

    @property
    def images(self) -> tuple[Entry, ...]:
        """The entries that are frames."""
        return tuple(entry for entry in self.entries if entry.kind == "image")

    @property
    def vectors(self) -> tuple[Entry, ...]:
        """The entries that are not frames."""
        return tuple(entry for entry in self.entries if entry.kind != "image")

    def inputs_in(self, observation: Mapping[str, Array]) -> dict[str, Array]:
        """An encoded observation without its mask and its privileged state."""
        return {entry.key: observation[entry.key] for entry in self.entries}

    def mask_in(self, observation: Mapping[str, Array]) -> Array:
        """The flags, [..., A], of the actions that an encoded observation allows, or None."""
        return observation[ACTION_MASK] if self.mask else None

    def allows(self, observation: Observation, action: np.ndarray) -> bool:
        """Whether an encoded observation's mask, if there is one, allows an agent's action."""
        choices = self.action.choices
        return not (choices and self.mask) or choices.allows(observation[ACTION_MASK], action)

    def encode(self, observation: PyTree) -> Observation:
        """An environment's observation as a flat dict of checked inputs."""
        return {entry.key: entry.encode(observation) for entry in self.entries}

    def describe(self, image: Callable[[tuple[int, ...]], str] = str) -> dict[str, str]:
        """Where each key goes, and what the action is. `image` describes a frame's shape."""
        lines = {
            f"observation {entry.key!r}": f"{entry.source_shape} -> "
            f"{'one-hot vector' if entry.choices else entry.kind} "
            f"{image(entry.shape) if entry.kind == 'image' else entry.shape}"
            for entry in self.entries
        }
        for entry in self.privileged:
            lines[f"observation {entry.key!r}"] = f"{entry.source_shape} -> for critics alone"
        if self.mask:
            lines[f"observation {ACTION_MASK!r}"] = "says which actions are allowed"
        action = self.action
        if choices := action.choices:
            text = f"discrete, {list(choices.counts)} choices from {list(choices.starts)}"
            return {**lines, "action": text}
        low, high = (
            " ".join(f"{bound:g}" for bound in (bounds if len(set(bounds)) > 1 else bounds[:1]))
            for bounds in (action.low, action.high)
        )
        return {**lines, "action": f"{action.size} continuous, from [{low}] to [{high}]"}

    def arranged_as(self, other: Self) -> Self:
        """A dataset's spec, with its entries in the roles that an environment gives those keys.

        Entries that `other` does not use are left out. Data without a mask allows every action.
        """
        own = {entry.key: entry for entry in self.stored}
        if not all(entry.key in own for entry in other.entries):
            return self
        inputs, privileged = (
            tuple(own[x.key] for x in entries if x.key in own)
            for entries in (other.entries, other.privileged)
        )
        return dataclasses.replace(self, entries=inputs, mask=other.mask, privileged=privileged)

    def require_same(self, other: Self, source: str) -> None:
        """Refuses `other`, read from `source`, unless it describes the same environment."""
        if self == other:
            return
        ours = self.describe()
        theirs = other.describe()
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise UserError(
                    f"{source} does not fit the environment: its {name} is "
                    f"{theirs.get(name, 'absent')}, and the environment's is "
                    f"{ours.get(name, 'absent')}"
                )
        raise UserError(f"{source} does not fit the environment: {other} against {self}")

    @classmethod
    def from_json(cls, content: Mapping[str, Json]) -> Self:
        """The inverse of `dataclasses.asdict` followed by a round trip through JSON."""

        def build(kind: type, fields: Mapping[str, Json]) -> Any:
            values = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
            if values.get("choices"):
                values["choices"] = build(Choices, fields["choices"])
            return kind(**values)

        entries = tuple(build(Entry, entry) for entry in content["entries"])
        mask = build(Entry, content["mask"]) if content.get("mask") else None
        privileged = tuple(build(Entry, entry) for entry in content.get("privileged", ()))
        order, left_out = (tuple(content.get(name, ())) for name in ("own_order", "left_out"))
        columns = build(Columns, content["columns"]) if content.get("columns") else None
        of_data = columns, content.get("has_rewards", True), content.get("judges_goals", False)
        action = build(ActionSpec, content["action"])
        return cls(entries, action, order, left_out, mask, privileged, *of_data)
