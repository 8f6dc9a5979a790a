"""The pickled lists of episodes that youngwoon/robot-learning records."""

import functools
import pickle
from collections.abc import Iterator, Mapping, Sequence, Sized
from pathlib import Path

import numpy as np

from jaxwm.aliases import PyTree
from jaxwm.data import recording, stored
from jaxwm.data.config import DatasetConfig
from jaxwm.data.recording import Contents, Part, Recording
from jaxwm.errors import UserError, summarise


def read(paths: Sequence[Path], config: DatasetConfig) -> Contents:
    """Reads pickles if the config allows it, since loading one runs its code."""
    if not config.allow_pickle:
        raise UserError(
            f"{paths[0]} is a pickle, which can run any code; if you trust it, set "
            "dataset.allow_pickle=true"
        )
    if not config.episode_length:
        raise UserError(
            f"{paths[0]}: 'dones' does not tell a time limit from a termination; set "
            "dataset.episode_length to the limit in decisions"
        )
    parts = recording.parts_of(paths, functools.partial(_parts, limit=config.episode_length))
    return Contents("pickled episodes", parts, takes_episode_length=True)


def _parts(path: Path, limit: int) -> Iterator[Part]:
    stored.Budget().claim_file(path)
    try:
        content = pickle.loads(path.read_bytes())
    except Exception as error:
        raise UserError(f"cannot read {path}: {summarise(error)}") from error
    episodes = content if isinstance(content, list) else [content]
    for number, episode in enumerate(episodes):
        yield functools.partial(_episode, f"{path}, episode {number}", episode, limit)


def _episode(source: str, episode: object, limit: int) -> Recording:
    if not isinstance(episode, Mapping):
        raise UserError(f"{source} is a {type(episode).__name__}, and not a dict")
    episode, others = recording.select(source, episode, ("obs", "actions"), ("rewards", "dones"))
    for key in ("obs", "actions"):
        if not _has_steps(episode[key]):
            raise UserError(f"{source}: {key!r} is not a list of steps")
    actions = _columns(source, "actions", episode["actions"])
    count = len(episode["actions"])
    if len(actions) != 1:
        raise UserError(f"{source}: 'actions' must hold one array, and has {list(actions)}")
    if (rows := len(episode["obs"])) != count + 1:
        raise UserError(f"{source}: 'obs' has {rows} rows, and should have {count + 1}")
    recording.require_within(source, count, limit)
    dones = episode.get("dones", np.arange(count) == count - 1)
    *early, is_done = recording.flags(source, "dones", dones, count)
    if any(early):
        raise UserError(f"{source}: 'dones' marks more than one episode")
    observations = _columns(source, "obs", episode["obs"])
    (action,) = actions.values()
    rewards = episode.get("rewards", np.zeros(count))
    found = recording.episode(source, observations, action, rewards, is_done and count < limit)
    return found._replace(left_out=found.left_out + others, has_rewards="rewards" in episode)


def _has_steps(steps: object) -> bool:
    return steps.ndim > 0 if isinstance(steps, np.ndarray) else isinstance(steps, Sized)


def _columns(source: str, key: str, steps: Sequence[PyTree]) -> dict[str, list[PyTree]]:
    """A list of dicts, or of bare arrays, as a dict of lists."""
    items = [dict(recording.flattened(x if isinstance(x, Mapping) else {key: x})) for x in steps]
    if any(item.keys() != items[0].keys() for item in items):
        raise UserError(f"{source}: the keys in {key!r} change from step to step")
    return {name: [item[name] for item in items] for name in (items[0] if items else ())}
