"""Whole episodes from Minari, stable-baselines, imitation, robomimic and robot-learning."""

import contextlib
import functools
import importlib
import itertools
import json
import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from jaxwm.aliases import Json, PyTree
from jaxwm.data import recording, stored
from jaxwm.data.config import DatasetConfig
from jaxwm.data.formats import flat
from jaxwm.data.recording import Contents, Part, Recording
from jaxwm.data.stored import Stored
from jaxwm.errors import UserError, summarise

# Both hold many episodes end to end, and neither tells a time limit from a termination.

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


# robomimic's HDF5: a group `data/demo_<n>` for each episode, with a row for each step.


def read_robomimic(paths: Sequence[Path], config: DatasetConfig) -> Contents:
    """Reads every demonstration, whatever the filters in `mask` say."""
    parts = recording.parts_of(
        paths, functools.partial(_robomimic_parts, limit=config.episode_length)
    )
    return Contents("robomimic HDF5", parts, takes_episode_length=True)


def _robomimic_parts(path: Path, limit: int | None) -> Iterator[Part]:
    def read_demo(name: str) -> Recording:
        source = f"{path}, {name}"
        arrays = stored.hdf5(source, groups["data"], name)
        demo = _demo(source, arrays, limit)
        return demo._replace(left_out=(*demo.left_out, *others))

    with stored.open_hdf5(path) as file:
        with stored.reading(path):
            groups, others = recording.select(path, dict(file.items()), ["data"])
            names = list(groups["data"])
            numbers = {x: int(x[5:]) for x in names if re.fullmatch(r"demo_\d+", x, re.IGNORECASE)}
        others += tuple(name for name in names if name not in numbers)
        for name in sorted(numbers, key=numbers.__getitem__):
            yield functools.partial(read_demo, name)


def _demo(source: str, arrays: Mapping[str, Stored], limit: int | None) -> Recording:
    own, others = recording.select(source, arrays, ["actions"], optional=["rewards", "dones"])
    count = recording.rows_in(source, "actions", own["actions"])
    if not count:
        raise UserError(f"{source} has no step")
    recording.require_within(source, count, limit)
    obs = _group(source, arrays, "obs", count)
    next_obs = _group(source, arrays, "next_obs", count)
    if not obs:
        raise UserError(f"{source} has no 'obs'; robomimic's dataset_states_to_obs.py adds them")
    shapes = [{key: array.shape for key, array in group.items()} for group in (obs, next_obs)]
    if next_obs and shapes[0] != shapes[1]:
        raise UserError(f"{source}: 'obs' and 'next_obs' differ in their keys or shapes")

    steps = stored.read(source, own)
    # Of `next_obs` only the last row is news. Without it, the last observation stands in.
    final = stored.read(source, next_obs or obs, slice(count - 1, count))
    observations = {k: np.concatenate([x, final[k]]) for k, x in stored.read(source, obs).items()}
    # `dones` is also set wherever the task is solved, and the demonstration goes on from there.
    is_done = recording.flags(source, "dones", steps.get("dones", np.zeros(count)), count)[-1]
    terminated = bool(is_done) and count != limit
    rewards = steps.get("rewards", np.zeros(count))
    episode = recording.episode(source, observations, steps["actions"], rewards, terminated)
    rows = episode.rows
    if not next_obs:
        rows = rows._replace(is_unseen=rows.is_last)
        rows = rows if terminated else recording.without_terminals(rows)
    used = {f"{group}/{key}".lower() for group in ("obs", "next_obs") for key in obs}
    left_out = tuple(x for x in others if x.lower() not in used)
    return episode._replace(rows=rows, left_out=left_out, has_rewards="rewards" in steps)


def _group(source: str, arrays: Mapping[str, Stored], name: str, count: int) -> dict[str, Stored]:
    """The numeric arrays in `obs` or `next_obs`, each [count, ...], by their keys there."""
    found = {}
    for key, array in arrays.items():
        group, _, inner = key.partition("/")
        if group.lower() == name and inner and recording.holds_numbers(array):
            recording.rows_in(source, key, array, count)
            found[inner] = array
    return found


# The pickled lists of episodes that youngwoon/robot-learning records.


def read_pickles(paths: Sequence[Path], config: DatasetConfig) -> Contents:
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
    parts = recording.parts_of(
        paths, functools.partial(_pickled_parts, limit=config.episode_length)
    )
    return Contents("pickled episodes", parts, takes_episode_length=True)


def _pickled_parts(path: Path, limit: int) -> Iterator[Part]:
    stored.MemoryBudget().claim_file(path)
    try:
        content = pickle.loads(path.read_bytes())
    except Exception as error:
        raise UserError(f"cannot read {path}: {summarise(error)}") from error
    episodes = content if isinstance(content, list) else [content]
    for number, episode in enumerate(episodes):
        yield functools.partial(_pickled_episode, f"{path}, episode {number}", episode, limit)


def _pickled_episode(source: str, episode: object, limit: int) -> Recording:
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


# Minari datasets, through Minari's own library.

MINARI_METADATA = "metadata.json"
MINARI_TABLE = "main_data.hdf5"


def read_minari(folder: Path) -> Contents:
    """Reads the `data` folder of a dataset."""
    try:
        minari = importlib.import_module("minari")
    except ImportError:
        raise UserError(f'{folder} needs the minari extra: pip install ".[minari]"') from None
    try:
        metadata = json.loads((folder / MINARI_METADATA).read_bytes())
        # Without these, Minari would import and build whatever environment the file names.
        recording.require(folder / MINARI_METADATA, metadata, "observation_space", "action_space")
        _require_totals(folder, metadata)
        dataset = minari.MinariDataset(folder)
    except UserError:
        raise
    except Exception as error:  # Minari and its storage back ends raise many kinds.
        raise UserError(f"cannot read {folder}: {summarise(error)}") from error
    parts = [
        functools.partial(_minari_episode, folder, dataset, n)
        for n in range(dataset.total_episodes)
    ]
    settings = {"name": f"gym/{dataset.env_spec.id}"} if dataset.env_spec else {}
    contents = Contents("Minari", parts, settings=settings, gym_spec=dataset.env_spec)
    return contents._replace(action_space=dataset.action_space)


def holds_minari(folder: Path) -> bool:
    """Whether a folder has Minari's metadata, beside its HDF5 file or a first episode's folder."""
    return (folder / MINARI_METADATA).is_file() and any(
        (folder / x).exists() for x in (MINARI_TABLE, "0")
    )


def refuse_lone_table(paths: Sequence[Path], config: DatasetConfig) -> NoReturn:
    """Refuses a table without its metadata, since it does not say what its spaces are."""
    raise UserError(f"{paths[0]} is Minari's, and needs the {MINARI_METADATA} beside it")


def _require_totals(folder: Path, metadata: dict[str, Json]) -> None:
    """Refuses totals that the files do not hold, since Minari would allocate for them."""
    holder = folder / MINARI_TABLE
    if holder.exists():
        lengths = _minari_lengths(holder)
        totals = {"total_episodes": len(lengths), "total_steps": sum(lengths)}
    else:
        holder = folder
        totals = {"total_episodes": sum(x.name.isdecimal() for x in folder.iterdir())}
    for key, held in totals.items():
        if metadata[key] != held:
            raise UserError(
                f"{holder} holds {held}, but {key!r} in {MINARI_METADATA} is {metadata[key]}"
            )


def _minari_lengths(table: Path) -> list[int]:
    """The steps of each episode. Minari reads one whole, so each must be within the limits."""
    lengths = []
    with stored.open_hdf5(table) as file, stored.reading(table):
        for name in file:
            source = f"{table}, {name}"
            arrays = stored.hdf5(source, file, name)
            stored.require_within_limits(source, arrays)
            recording.require(source, arrays, "rewards")
            lengths.append(recording.rows_in(source, "rewards", arrays["rewards"]))
    return lengths


def _minari_episode(folder: Path, dataset: Any, number: int) -> Recording:
    source = f"{folder}, episode {number}"
    try:
        episode = dataset[number]
    except Exception as error:
        raise UserError(f"cannot read {source}: {summarise(error)}") from error
    count = len(recording.scalars(source, "rewards", episode.rewards))
    terminations = recording.flags(source, "terminations", episode.terminations, count)
    if terminations[:-1].any():
        raise UserError(f"{source}: 'terminations' is set before the last step")
    steps = episode.observations, episode.actions, episode.rewards
    found = recording.episode(source, *steps, terminated=bool(terminations.any()))
    return found._replace(left_out=(*found.left_out, "infos")) if episode.infos else found
