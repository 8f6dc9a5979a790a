"""Episodes as a file holds them: already aligned as rows, but still in the file's own units."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeVar

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from numpy.typing import ArrayLike

from jaxwm.aliases import Json, PyTree
from jaxwm.data.rows import Rows
from jaxwm.data.stored import Stored
from jaxwm.envs.spec import Columns, Spec
from jaxwm.errors import UserError

T = TypeVar("T")

_MAX_NAMED = 12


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
    left_out: tuple[str, ...] = ()  # The keys of the file that were not read.
    is_unclipped: bool = False  # Its writer stores actions before it clips them.
    has_rewards: bool = True  # If not, they are zeros.
    # If its time limits are not known to be marked, one episode may really be several.
    may_hide_resets: bool = False
    marks_no_end: bool = False  # Not even on its last row.

    def place(self, row: int) -> str:
        """Where a row is, for a message."""
        if self.first_episode is None:
            return self.source
        number = self.first_episode + self.rows.is_first[1 : row + 1].sum()
        return f"{self.source}, episode {number}"


Part = Callable[[], Recording]


class Contents(NamedTuple):
    """What a reader finds. Each part is read on demand, and may fail alone."""

    format: str
    parts: Iterable[Part]
    has_scaled_actions: bool = False  # In [-1, 1] or one-hot, and not in the environment's units.
    settings: Mapping[str, Json] = {}  # What the file knows of the `env` section.
    spec: Spec | None = None
    tasks: Sequence[Task] = ()
    held_out: int | None = None  # How many of the last tasks were meant to be.
    strays: Sequence[str] = ()  # The files and folders beside the data that are not read.
    takes_episode_length: bool = False
    action_space: gymnasium.Space | None = None  # As the file declares it.
    gym_spec: EnvSpec | None = None  # Of the environment in which Minari recorded it.
    # For a file that marks no time limit: the length of the episodes that seem to have reached one,
    # or 0 if none does.
    assumed_limit: int | None = None
    # Of a log: its names, and the counts of what could not be used.
    columns: Columns | None = None
    counts: Mapping[str, int] = {}


def parts_of(paths: Iterable[Path], parts: Callable[[Path], Iterator[Part]]) -> Iterator[Part]:
    """The parts of each file. A file that cannot be divided is one part, which fails."""
    for path in paths:
        try:
            yield from parts(path)
        except UserError as error:
            yield functools.partial(_fail, error)


def _fail(error: UserError) -> NoReturn:
    raise error


def strays(found: Iterable[Path], used: Iterable[Path]) -> list[str]:
    """The names of the visible entries that are not used."""
    return sorted({x.name for x in set(found) - set(used) if not x.name.startswith(".")})


def some_of(names: Iterable[str]) -> list[str]:
    """The first few names, and a count of the others."""
    listed = list(names)
    rest = len(listed) - _MAX_NAMED
    return [*listed[:_MAX_NAMED], f"and {rest:,} more"] if rest > 1 else listed


def unknown_format(source: object, held: Iterable[str]) -> UserError:
    """The error for something that no reader recognises, with the keys or files that it holds."""
    names = ", ".join(some_of(map(repr, held)))
    holds = f": it holds {names}" if names else ""
    return UserError(f"{source} has an unknown format{holds}. docs/datasets.md lists those known")


def require_within(source: object, steps: int, limit: int | None) -> None:
    """Refuses an episode that outlasts the stated time limit."""
    if limit and steps > limit:
        raise UserError(f"{source} has {steps} steps, more than dataset.episode_length ({limit})")


def select(
    source: object, arrays: Mapping[str, T], keys: Collection[str], optional: Iterable[str] = ()
) -> tuple[dict[str, T], tuple[str, ...]]:
    """The arrays that have these keys in any letter case, and the keys of all the others."""
    spellings = spelt(source, arrays, [*keys, *optional])
    require(source, spellings, *keys)
    others = tuple(str(key) for key in arrays if key not in spellings.values())
    return {key: arrays[own] for key, own in spellings.items()}, others


def spelt(source: object, held: Collection[str], keys: Collection[str]) -> dict[str, str]:
    """How `held` spells each of the `keys` that it has: exactly, or else in another case."""
    spellings = {}
    for key in keys:
        alike = [x for x in held if str(x).lower() == key.lower() and x not in keys]
        if key in held:
            spellings[key] = key
        elif len(alike) > 1:
            raise UserError(f"{source}: both {alike[0]!r} and {alike[1]!r} could be {key!r}")
        elif alike:
            spellings[key] = alike[0]
    return spellings


def require(source: object, arrays: Mapping[str, object], *keys: str) -> None:
    """Refuses a file that lacks a key."""
    if missing := [key for key in keys if key not in arrays]:
        raise UserError(f"{source}: {missing[0]!r} is missing")


def holds_numbers(array: Stored | np.ndarray) -> bool:
    """Whether an array has rows, and at least one number in each."""
    return array.dtype.kind in "biuf" and bool(array.shape) and 0 not in array.shape[1:]


def rows_in(source: object, key: str, array: Stored | np.ndarray, count: int | None = None) -> int:
    """The length of an array of numbers, which must be `count` if that is given."""
    if not holds_numbers(array):
        raise UserError(f"{source}: {key!r} is not an array of numbers")
    if count is not None and array.shape[0] != count:
        raise UserError(f"{source}: {key!r} has {array.shape[0]} rows, and should have {count}")
    return array.shape[0]


def numbers(source: object, key: str, values: ArrayLike, count: int | None = None) -> np.ndarray:
    """`values` as an array of numbers, with `count` rows if that is given."""
    array = _array(source, key, values)
    rows_in(source, key, array, count)
    return array


def _array(source: object, key: str, values: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError:
        raise UserError(f"{source}: the rows of {key!r} differ in size") from None


def scalars(source: object, key: str, values: ArrayLike, count: int | None = None) -> np.ndarray:
    """One number a row, [N] or [N, 1], as [N]."""
    array = numbers(source, key, values, count)
    if array.size != len(array):
        raise UserError(f"{source}: {key!r} has shape {array.shape}, and not one number a row")
    return array.reshape(-1)


def flags(source: object, key: str, values: ArrayLike, count: int | None = None) -> np.ndarray:
    """Booleans, or zeros and ones, as bool [N]."""
    array = scalars(source, key, values, count)
    if not ((array == 0) | (array == 1)).all():
        raise UserError(f"{source}: {key!r} holds values other than 0 and 1")
    return array.astype(bool)


def flattened(nest: PyTree, key: str = "") -> Iterator[tuple[str, ArrayLike]]:
    """The arrays in nested dicts and tuples, under keys joined as a `Spec` joins them."""
    if isinstance(nest, Mapping | tuple):
        for name, child in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
            yield from flattened(child, f"{key}/{name}" if key else str(name))
    else:
        yield key or "observations", nest


def episode(
    source: str, observations: PyTree, actions: ArrayLike, rewards: ArrayLike, terminated: bool
) -> Recording:
    """One episode from T + 1 observations, and the T actions and rewards between them."""
    action = numbers(source, "actions", actions)
    count = len(action) + 1
    arrays = {key: _array(source, key, x) for key, x in flattened(observations)}
    text = tuple(key for key, x in arrays.items() if x.dtype.kind in "US")
    observation = {k: numbers(source, k, x, count) for k, x in arrays.items() if k not in text}
    if not observation:
        raise UserError(f"{source} holds no observation but text")
    reward = scalars(source, "rewards", rewards, count - 1)
    action, reward = (np.insert(x, 0, 0, axis=0) for x in (action, reward))
    is_last = np.arange(count) == count - 1
    rows = stream(observation, action, reward, is_last[::-1], is_last & terminated)
    return Recording(source, rows, left_out=text)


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
    action = action.copy()
    action[is_first] = 0
    reward = reward.copy()
    reward[is_first] = 0
    is_last = np.roll(is_first, -1)
    is_unseen = np.zeros_like(is_first)
    valid = np.ones_like(is_first)
    return Rows(observation, action, reward, is_first, is_last, is_terminal, is_unseen, valid, {})


def only(rows: Rows, is_kept: np.ndarray) -> Rows:
    """The rows, [N, ...], that a mask, [N], keeps."""
    return rows if is_kept.all() else rows.map(lambda x: x[is_kept])


def without_terminals(rows: Rows) -> Rows:
    """The rows with every ending as a time limit. A step with no next observation is dropped."""
    is_lost = np.roll(rows.is_unseen, -1)
    extras = dict(rows.extras)
    lost_reward = np.where(is_lost, np.roll(rows.reward, -1), 0)
    extras["dropped"] = extras.get("dropped", 0) + is_lost
    extras["dropped_reward"] = extras.get("dropped_reward", 0) + lost_reward
    rows = rows._replace(is_last=rows.is_last | is_lost, is_terminal=np.zeros_like(is_lost))
    return only(rows._replace(extras=extras), ~rows.is_unseen)
