"""Episodes as a file holds them: already aligned as rows, but still in the file's own units."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxwm.data.rows import Rows
from jaxwm.errors import UserError


class Task(NamedTuple):
    """One task of a dataset."""

    name: str  # Of its file or folder.
    vector: tuple[float, ...]


class Recording(NamedTuple):
    """Whole episodes, end to end. A step that could not be kept is booked in `rows.extras`."""

    source: str  # Names the file in messages.
    rows: Rows
    action_key: str = "actions"
    reward_key: str = "rewards"
    first_episode: int | None = None  # The number in `source` of the first, if it holds several.
    task: int = 0

    def arrays(self) -> dict[str, np.ndarray]:
        """The observations, actions and rewards, under the file's names."""
        rows = self.rows
        return {**rows.observation, self.action_key: rows.action, self.reward_key: rows.reward}

    def place(self, row: int) -> str:
        """Where a row is, for a message."""
        if self.first_episode is None:
            return self.source
        return (
            f"{self.source}, episode {self.first_episode + self.rows.is_first[1 : row + 1].sum()}"
        )


class Contents(NamedTuple):
    """What a reader finds. Each part is read on demand, and may fail alone."""

    format: str
    parts: Iterable[Callable[[], Recording]]
    has_scaled_actions: bool = False  # In [-1, 1] or one-hot, and not in the environment's units.
    settings: Mapping[str, Any] = {}  # What the file knows of the `env` section.
    spec: Any = None
    tasks: Sequence[Task] = ()
    held_out: int | None = None  # How many of the last tasks were meant to be.


def require(source: object, arrays: Mapping[str, Any], *keys: str) -> None:
    """Refuses a file that lacks a key."""
    if missing := [key for key in keys if key not in arrays]:
        raise UserError(f"{source}: {missing[0]!r} is missing")


def numbers(source: object, key: str, values: Any, count: int | None = None) -> np.ndarray:
    """`values` as an array of numbers, with `count` rows if that is given."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise UserError(f"{source}: the rows of {key!r} differ in size") from None
    except OSError as error:
        raise UserError(f"cannot read {key!r} of {source}: {error}") from error
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise UserError(f"{source}: {key!r} is not an array of numbers")
    if count is not None and len(array) != count:
        raise UserError(f"{source}: {key!r} has {len(array)} rows, and should have {count}")
    return array


def part(source: object, key: str, values: Any, span: slice) -> np.ndarray:
    """Some rows of an array, which may still be in an HDF5 file."""
    try:
        return numbers(source, key, values[span])
    except OSError as error:
        raise UserError(f"cannot read {key!r} of {source}: {error}") from error


def scalars(source: object, key: str, values: Any, count: int | None = None) -> np.ndarray:
    """[N] or [N, 1] as [N]."""
    array = numbers(source, key, values, count)
    if array.size != len(array):
        raise UserError(f"{source}: {key!r} has shape {array.shape}, and not one number a row")
    return array.reshape(-1)


def flags(source: object, key: str, values: Any, count: int) -> np.ndarray:
    """Booleans, or zeros and ones, as bool [N]."""
    array = scalars(source, key, values, count)
    if not ((array == 0) | (array == 1)).all():
        raise UserError(f"{source}: {key!r} holds values other than 0 and 1")
    return array.astype(bool)


def flattened(nest: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """The arrays in nested dicts and tuples, under keys joined as a `Spec` joins them."""
    if isinstance(nest, Mapping | tuple):
        for name, child in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
            yield from flattened(child, f"{key}/{name}" if key else str(name))
    else:
        yield key or "observations", nest


def episode(
    source: str, observations: Any, actions: Any, rewards: Any, terminated: bool
) -> Recording:
    """One episode from T + 1 observations, and the T actions and rewards between them."""
    action = numbers(source, "actions", actions)
    count = len(action) + 1
    observation = {key: numbers(source, key, x, count) for key, x in flattened(observations)}
    reward = scalars(source, "rewards", rewards, count - 1)
    action, reward = (np.insert(x, 0, 0, axis=0) for x in (action, reward))
    is_last = np.arange(count) == count - 1
    return Recording(
        source, stream(observation, action, reward, is_last[::-1], is_last & terminated)
    )


def stream(
    observation: dict[str, np.ndarray],
    action: np.ndarray,
    reward: np.ndarray,
    is_first: np.ndarray,
    is_terminal: np.ndarray,
) -> Rows:
    """Rows of whole episodes. One that is cut off at either end starts or is truncated there."""
    is_first = is_first.copy()
    is_first[:1] = True
    is_first[1:] |= is_terminal[:-1]
    action, reward = action.copy(), reward.copy()
    action[is_first], reward[is_first] = 0, 0
    ends = is_first, np.roll(is_first, -1), is_terminal
    return Rows(
        observation, action, reward, *ends, np.zeros_like(is_first), np.ones_like(is_first), {}
    )
