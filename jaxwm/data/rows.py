"""The one data layout: a row holds an observation, and the action and reward that led to it."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxwm.aliases import Array
from jaxwm.envs.environment import Step
from jaxwm.envs.spec import Observation, Spec, as_goal

_OBSERVATION = "observation/"
_EXTRAS = "extras/"
# The extra that holds the number of a row's task, in a dataset of several.
TASK = "task"
# The extra that holds a row's number in its dataset, in a run with no environment.
PLACE = "place"
# The extra that is 1 in rows which have their `env.info_targets`, each under `info/<key>`.
HAS_INFO = "has_info"

# The shape and type of each stored array in one row, by name.
Layout = dict[str, tuple[tuple[int, ...], np.dtype]]


class Rows(NamedTuple):
    """Rows of experience, as NumPy or JAX arrays that share their leading axes, `...` below.

    An episode of T decisions has T + 1 rows, and the first has a zero action and reward.
    """

    observation: dict[str, Any]  # [..., H, W, C] uint8 images and [..., D] float32 vectors.
    action: Array  # [..., A] float32.
    reward: Array  # [...] float32, summed over the action repeat.
    is_first: Array  # [...] bool: the observation of a reset.
    is_last: Array  # [...] bool: the episode ends here, for any reason.
    is_terminal: Array  # [...] bool: it ends by termination, so nothing is earned afterwards.
    is_unseen: Array  # [...] bool: a dataset lacks this terminal observation, and repeats the last.
    valid: Array  # [...] bool: false for padding.
    extras: dict[str, Array]  # [..., *shape]: what the agent stores with its action.

    def named(self) -> dict[str, Array]:
        """The arrays as they are stored: flat, and without the padding mask."""
        return {
            **{_OBSERVATION + key: value for key, value in self.observation.items()},
            **dict(zip(self._fields[1:-2], self[1:-2], strict=True)),
            **{_EXTRAS + key: value for key, value in self.extras.items()},
        }

    @classmethod
    def from_named(cls, arrays: Mapping[str, np.ndarray]) -> "Rows":
        """The inverse of `named`, with every row valid."""
        observation, extras = (
            {name[len(prefix) :]: x for name, x in arrays.items() if name.startswith(prefix)}
            for prefix in (_OBSERVATION, _EXTRAS)
        )
        others = {name: arrays[name] for name in cls._fields[1:-2]}
        valid = np.ones(arrays["reward"].shape, bool)
        return cls(observation, **others, valid=valid, extras=extras)

    def map(self, function: Callable[[Array], Array]) -> "Rows":
        """Applies `function` to every array."""
        return Rows._make(
            {key: function(x) for key, x in field.items()}
            if isinstance(field, dict)
            else function(field)
            for field in self
        )

    def padded(self, length: int, axis: int = 0) -> "Rows":
        """Grows a leading axis to `length` with zero rows, which are not valid."""
        missing = length - self.reward.shape[axis]
        if not missing:
            return self
        widths = [(0, 0)] * axis + [(0, missing)]
        return self.map(lambda x: np.pad(x, widths + [(0, 0)] * (x.ndim - axis - 1)))


def layout(spec: Spec, extras: Mapping[str, Any] | None = None) -> Layout:
    """The stored arrays for an environment, and for an agent's `stored_extras`."""
    number = np.dtype(np.float32)
    own = {
        _EXTRAS + name: (x, number) if isinstance(x, tuple) else (x.shape, np.dtype(x.dtype))
        for name, x in (extras or {}).items()
    }
    return {
        **{_OBSERVATION + entry.key: (entry.shape, entry.dtype) for entry in spec.stored},
        "action": ((spec.action.size,), number),
        "reward": ((), number),
        **dict.fromkeys(("is_first", "is_last", "is_terminal", "is_unseen"), ((), np.dtype(bool))),
        **own,
    }


def observation_name(key: str) -> str:
    """The name under which an entry of the observation is stored."""
    return _OBSERVATION + key


def extra_names(extras: Iterable[str]) -> tuple[str, ...]:
    """The names under which these extras are stored."""
    return tuple(_EXTRAS + name for name in extras)


def info_extras(targets: Mapping[str, Any], has_info: Any) -> dict[str, Any]:
    """The shapes or the values of `env.info_targets`, under their names as extras."""
    named = {f"info/{key}": x for key, x in targets.items()}
    return named | {HAS_INFO: has_info} if named else {}


def row_bytes(arrays: Layout) -> int:
    """The size of one stored row."""
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in arrays.values())


def blank(arrays: Layout, *leading: int) -> Rows:
    """Valid rows of zeros, [*leading, ...]."""
    return Rows.from_named({k: np.zeros(leading + s, dtype) for k, (s, dtype) in arrays.items()})


def blank_observation(arrays: Layout, has_goal: bool, *leading: int) -> Observation:
    """Zeros for what an agent acts on, [*leading, ...]."""
    observation = blank(arrays, *leading).observation
    return observation | (as_goal(observation) if has_goal else {})


def single(step: Step, action: Array | None, extras: Mapping[str, Array] | None = None) -> Rows:
    """One row, with no leading axis: what came of `action`, or of a reset if there is none."""
    flags = action is None, step.is_last, step.is_terminal, False, True
    taken = 0 if action is None else action
    return Rows(step.observation, taken, step.reward, *flags, dict(extras or {}))


def stack(arrays: Layout, singles: Sequence[Rows]) -> Rows:
    """Rows from `single` as arrays, [len(singles), ...]."""
    stacked = blank(arrays, len(singles)).named()
    for index, row in enumerate(singles):
        for name, value in row.named().items():
            stacked[name][index] = value
    return Rows.from_named(stacked)


def split_episodes(rows: Rows, parts: int | None = None) -> list[Rows]:
    """Cuts [N, ...] at the start of every episode, or into about `parts` equal runs of them."""
    starts = np.flatnonzero(rows.is_first[1:]) + 1
    if parts is not None:
        nearest = np.searchsorted(starts, np.arange(1, parts) * len(rows.reward) / parts)
        starts = starts[np.unique(nearest[nearest < len(starts)])]
    edges = itertools.pairwise([0, *starts, len(rows.reward)])
    return [rows.map(operator.itemgetter(slice(*edge))) for edge in edges]


def concatenate(parts: Sequence[Rows]) -> Rows:
    """Joins rows along the first axis."""
    named = [part.named() for part in parts]
    joined = Rows.from_named({name: np.concatenate([n[name] for n in named]) for name in named[0]})
    return joined._replace(valid=np.concatenate([part.valid for part in parts]))


def steps_of(rows: Rows) -> Rows:
    """Every step of whole episodes, [N, ...], as a pair of rows: [steps, 2, ...]."""
    return rows.map(operator.itemgetter(np.flatnonzero(~rows.is_first)[:, None] + [-1, 0]))
