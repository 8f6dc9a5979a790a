"""The one data layout: a row holds an observation, and the action and reward that led to it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxwm.envs.environment import Step
from jaxwm.envs.spec import Spec

_OBSERVATION = "observation/"


class Rows(NamedTuple):
    """NumPy or JAX arrays that share their leading axes, written `...` here.

    An episode of T decisions has T + 1 rows, and the first has a zero action and reward.
    """

    observation: dict[str, Any]  # [..., H, W, C] uint8 images and [..., D] float32 vectors.
    action: Any  # [..., A] float32.
    reward: Any  # [...] float32, summed over the action repeat.
    is_first: Any  # [...] bool: the observation of a reset.
    is_last: Any  # [...] bool: the episode ends here, for any reason.
    is_terminal: Any  # [...] bool: it ends by termination, so nothing is earned afterwards.
    valid: Any  # [...] bool: false for padding.

    def named(self) -> dict[str, Any]:
        """The arrays as they are stored: flat, and without the padding mask."""
        arrays = self._asdict()
        del arrays["observation"], arrays["valid"]
        return {_OBSERVATION + key: value for key, value in self.observation.items()} | arrays

    @classmethod
    def from_named(cls, arrays: Mapping[str, np.ndarray]) -> "Rows":
        """The inverse of `named`, with every row valid."""
        observation = {
            name.removeprefix(_OBSERVATION): array
            for name, array in arrays.items()
            if name.startswith(_OBSERVATION)
        }
        others = {name: arrays[name] for name in cls._fields[1:-1]}
        return cls(observation, **others, valid=np.ones(arrays["reward"].shape, bool))

    def map(self, function: Callable[[Any], Any]) -> "Rows":
        """Applies `function` to every array."""
        observation = {key: function(value) for key, value in self.observation.items()}
        return Rows(observation, *map(function, self[1:]))

    def padded(self, length: int, axis: int = 0) -> "Rows":
        """Grows a leading axis to `length` with zero rows, which are not valid."""
        missing = length - self.reward.shape[axis]
        if not missing:
            return self
        return self.map(lambda x: np.pad(x, [(0, missing * (i == axis)) for i in range(x.ndim)]))


def layout(spec: Spec) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    """The shape and type of each stored array in one row."""
    number, flag = ((), np.dtype(np.float32)), ((), np.dtype(bool))
    observation = {entry.key: (entry.shape, entry.dtype) for entry in spec.entries}
    action = ((spec.action.size,), np.dtype(np.float32))
    return Rows(observation, action, number, flag, flag, flag, valid=None).named()


def row_bytes(spec: Spec) -> int:
    """The size of one stored row."""
    return sum(int(np.prod(shape)) * dtype.itemsize for shape, dtype in layout(spec).values())


def from_step(spec: Spec, step: Step, action: np.ndarray | None = None) -> Rows:
    """One row, [1, ...], for what came of `action`, or of a reset if there is no action."""
    return Rows(
        {key: value[None] for key, value in step.observation.items()},
        np.zeros((1, spec.action.size), np.float32) if action is None else action[None],
        np.array([step.reward], np.float32),
        *(np.array([flag]) for flag in (action is None, step.is_last, step.is_terminal, True)),
    )


def concatenate(parts: Sequence[Rows]) -> Rows:
    """Joins valid rows along the first axis."""
    named = [part.named() for part in parts]
    return Rows.from_named({name: np.concatenate([n[name] for n in named]) for name in named[0]})
