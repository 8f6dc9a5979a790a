"""The npz demonstrations of stable-baselines and of the imitation library.

Both hold many episodes end to end, and neither tells a time limit from a termination.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxwm.data import recording, stored
from jaxwm.data.config import DatasetConfig
from jaxwm.data.formats import flat
from jaxwm.data.recording import Contents, Part, Recording
from jaxwm.data.stored import Stored
from jaxwm.errors import UserError

_BASELINES_KEYS = ("obs", "actions", "rewards", "episode_starts")
_IMITATION_KEYS = ("obs", "acts", "indices", "terminal")


def read_stable_baselines(paths: Sequence[Path], config: DatasetConfig) -> Contents:
    """Reads `generate_expert_traj`'s files: a row a step, without an episode's last observation."""
    limit = _time_limit(paths, config, _baselines_lengths)
    parts = recording.parts_of(paths, functools.partial(_baselines_parts, limit=limit))
    return _contents("stable-baselines npz", parts, limit, config)


def read_imitation(paths: Sequence[Path], config: DatasetConfig) -> Contents:
    """Reads trajectories of T + 1 observations and T actions, but never their pickled `infos`."""
    limit = _time_limit(paths, config, _imitation_lengths)
    parts = recording.parts_of(paths, functools.partial(_imitation_parts, limit=limit))
    return _contents("imitation npz", parts, limit, config)


def _contents(
    name: str, parts: Iterator[Part], limit: int | None, config: DatasetConfig
) -> Contents:
    is_told = config.episode_length or config.terminals_are_timeouts
    assumed = None if is_told else limit or 0
    return Contents(name, parts, takes_episode_length=True, assumed_limit=assumed)


def _time_limit(
    paths: Sequence[Path], config: DatasetConfig, measure: Callable[[Path], np.ndarray]
) -> int | None:
    """The stated time limit, or else the longest length, unless that stands alone above others."""
    if config.episode_length or config.terminals_are_timeouts:
        return config.episode_length
    lengths: list[int] = []
    for path in paths:
        with contextlib.suppress(UserError):  # Its turn to be read will report it.
            lengths += measure(path).tolist()
    if not lengths:
        return None
    longest = max(lengths)
    return longest if lengths.count(longest) > 1 or len(lengths) == 1 else None


def _baselines_lengths(path: Path) -> np.ndarray:
    """The steps in each episode, [E]."""
    with stored.npz(path) as arrays:
        own, _ = recording.select(path, arrays, ["episode_starts"])
        values = stored.read(path, own)["episode_starts"]
    is_start = recording.flags(path, "episode_starts", values)
    if not is_start[:1].any():
        raise UserError(f"{path}: 'episode_starts' must be set on the first row")
    return np.diff(np.flatnonzero(is_start), append=len(is_start))


def _baselines_parts(path: Path, limit: int | None) -> Iterator[Part]:
    lengths = _baselines_lengths(path)
    with stored.npz(path) as arrays:
        own, left_out = recording.select(path, arrays, _BASELINES_KEYS)
        if own["obs"].dtype.kind in "US":
            raise UserError(f"{path}: 'obs' names image files; store the frames themselves in it")
        values = stored.read(path, own)
    count = int(lengths.sum())
    columns = {key: recording.numbers(path, key, x, count) for key, x in values.items()}
    recording.require_within(path, int(lengths.max()), limit)
    is_end = np.roll(columns["episode_starts"].ravel() == 1, -1)
    is_timeout = is_end & np.repeat(lengths == limit, lengths)
    table = {
        "observations": columns["obs"],
        "actions": columns["actions"],
        "rewards": columns["rewards"],
        "terminals": is_end & ~is_timeout,
        "timeouts": is_timeout,
    }
    yield from flat.pieces(path, {k: Stored.of(x) for k, x in table.items()}, None, left_out)


def _imitation_lengths(path: Path) -> np.ndarray:
    """The steps in each trajectory, [E]. `indices` has the first step of all but the first."""
    with stored.npz(path) as arrays:
        own, _ = recording.select(path, arrays, ["acts", "indices"])
        count = recording.rows_in(path, "acts", own["acts"])
        stored.require_within_limits(path, own)
        values = stored.read(path, {"indices": own["indices"]})["indices"]
    starts = recording.scalars(path, "indices", values)
    edges = np.concatenate([[0.0], starts, [count]])
    if not ((edges == edges.round()).all() and (edges[1:] > edges[:-1]).all()):
        raise UserError(
            f"{path}: 'indices' must be rising row numbers of 'acts', which has {count}"
        )
    return np.diff(edges).astype(int)


def _imitation_parts(path: Path, limit: int | None) -> Iterator[Part]:
    lengths = _imitation_lengths(path)
    with stored.npz(path) as arrays:
        own, left_out = recording.select(path, arrays, _IMITATION_KEYS, optional=["rews"])
        values = stored.read(path, own)
    count = int(lengths.sum())
    has_rewards = "rews" in values
    values.setdefault("rews", np.zeros(count))
    observations = recording.numbers(path, "obs", values["obs"], count + len(lengths))
    actions = recording.numbers(path, "acts", values["acts"])
    rewards = recording.scalars(path, "rews", values["rews"], count)
    is_done = recording.flags(path, "terminal", values["terminal"], len(lengths))

    def read(number: int, start: int, stop: int) -> Recording:
        source = f"{path}, episode {number}"
        recording.require_within(source, stop - start, limit)
        obs = observations[start + number : stop + number + 1]
        terminal = bool(is_done[number]) and stop - start != limit
        episode = recording.episode(source, obs, actions[start:stop], rewards[start:stop], terminal)
        episode = episode._replace(action_key="acts", reward_key="rews")
        return episode._replace(left_out=left_out, has_rewards=has_rewards)

    for number, edges in enumerate(itertools.pairwise([0, *np.cumsum(lengths).tolist()])):
        yield functools.partial(read, number, *edges)
