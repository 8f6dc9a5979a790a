"""jaxwm's own formats: a dataset's folder, and the replay of a run that may still be training."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from jaxwm import files, redaction
from jaxwm.aliases import Json
from jaxwm.data import chunks, recording, rows, stored
from jaxwm.data.chunks import Chunk
from jaxwm.data.recording import Contents, Part, Recording, Task
from jaxwm.data.rows import Layout, Rows
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.spec import Spec
from jaxwm.errors import RunError, UserError

HEADER = "dataset.json"
POLICIES = "policies"
# Settings that change what an environment shows or does, but not its spec.
_SCENE_KEYS = ("action_repeat", "camera", "rendering", "options", "task_vector")


def write_header(folder: Path, spec: Spec, env: EnvConfig, **details: Json) -> None:
    """Writes a dataset's header."""
    header = {"env": env.name, "spec": dataclasses.asdict(spec), **details}
    header["distraction"] = {"difficulty": env.distraction.difficulty, "split": env.split}
    scene = {key: getattr(env, key) for key in _SCENE_KEYS}
    files.write_json(
        folder / HEADER, header | redaction.redacted(scene) | {"camera": env.camera_id}
    )


def write_episode(folder: Path, number: int, episode: Rows) -> None:
    """Adds one episode, [T + 1, ...], to a dataset."""
    _write(folder / f"episode-{number:06d}.npz", episode)


def write_task(folder: Path, number: int, episodes: Rows) -> None:
    """Adds all of one task's episodes, [N, ...], to a dataset whose header lists `tasks`."""
    _write(folder / f"{task_name(number)}.npz", episodes)


def task_name(number: int) -> str:
    """The name of a task's file, and of its behaviour policy's folder."""
    return f"task-{number:03d}"


def _write(path: Path, episodes: Rows) -> None:
    stored.write_npz(path, {k: x for k, x in episodes.named().items() if k != "is_unseen"})


def read_dataset(folder: Path, paths: Sequence[Path] = ()) -> Contents:
    """Reads a folder with the header of `write_header`, or some of its files."""
    header = files.read_json(folder / HEADER)
    recording.require(folder / HEADER, header, "env", "action_repeat")
    contents, layout = described(folder / HEADER, header, {**header, "name": header["env"]})
    read = functools.partial(_episodes, layout)
    held = paths or [x for x in files.children(folder) if x.name not in (HEADER, POLICIES)]
    if "tasks" not in header:
        episodes = (x for x in held if re.fullmatch(r"episode-.*\.npz", x.name, re.IGNORECASE))
        used = sorted(paths or episodes, key=files.by_number)
        parts = [functools.partial(read, path) for path in used]
        return contents._replace(parts=parts, strays=recording.strays(held, used))
    vectors = recording.numbers(folder / HEADER, "tasks", header["tasks"])
    tasks = [Task(task_name(i), tuple(np.ravel(x).tolist())) for i, x in enumerate(vectors)]
    held_out = None if paths else header.get("held_out")
    if held_out is not None and not (isinstance(held_out, int) and held_out >= 0):
        raise UserError(f"{folder / HEADER}: 'held_out' is not a number of tasks")
    by_name = {path.name.lower(): path for path in held}
    if paths:
        tasks = [task for task in tasks if f"{task.name}.npz" in by_name]
    used = [by_name.get(f"{task.name}.npz", folder / f"{task.name}.npz") for task in tasks]
    return contents._replace(
        format="jaxwm tasks",
        parts=[functools.partial(read, path, number) for number, path in enumerate(used)],
        tasks=tasks,
        held_out=held_out,
        strays=recording.strays(held, used),
    )


def described(path: Path, content: Json, env: Json) -> tuple[Contents, Layout]:
    """Contents with no parts yet, and their layout, from a header or a run's config and `env`."""
    try:
        spec = Spec.from_json(content["spec"])
        # These use every field, so one of the wrong type fails here.
        spec.describe()
        layout = rows.layout(spec)
        rows.row_bytes(layout)
        known = {key: env[key] for key in ("name", "distraction", *_SCENE_KEYS) if key in env}
        known["distraction"] = dict(known.get("distraction", {}))
        known |= {"options": dict(known["options"])} if "options" in known else {}
        known |= {"task_vector": tuple(known["task_vector"])} if "task_vector" in known else {}
        known["name"] = str(known["name"])
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UserError(f"{path} is incomplete: {error}") from error
    return Contents("jaxwm", (), has_scaled_actions=True, settings=known, spec=spec), layout


def _episodes(layout: Layout, path: Path, task: int | None = None) -> Recording:
    """One episode, or all those of a `task`."""
    with stored.npz(path) as held:
        own, left_out = recording.select(path, held, [x for x in layout if x != "is_unseen"])
        arrays = stored.read(path, own)
    length = arrays["reward"].size
    arrays["is_unseen"] = np.zeros(length, bool)
    for name, (shape, dtype) in layout.items():
        array = recording.numbers(path, name, arrays[name])
        if array.shape != (length, *shape):
            raise UserError(f"{path}: {name!r} has shape {array.shape}, not {(length, *shape)}")
        with np.errstate(over="ignore", invalid="ignore"):
            arrays[name] = array.astype(dtype, copy=False)
        if not (np.isfinite(arrays[name]) if dtype.kind == "f" else arrays[name] == array).all():
            raise UserError(f"{path}: {name!r} holds values that are not finite {dtype}")
    episode = Rows.from_named({name: arrays[name] for name in layout})
    is_first = episode.is_first
    is_last = episode.is_last
    if not length or not is_first[0] or (task is None and is_first[1:].any()):
        raise UserError(f"{path}: 'is_first' must be set on the first row and no other")
    if (is_last != np.roll(is_first, -1)).any() or episode.is_terminal[~is_last].any():
        raise UserError(f"{path}: 'is_last' and 'is_terminal' must mark the last row and no other")
    if episode.action[is_first].any() or episode.reward[is_first].any():
        raise UserError(f"{path}: 'action' and 'reward' lead to their row, so row 0 must be zero")
    if np.abs(episode.action).max() > 1:
        raise UserError(f"{path}: 'action' must be scaled to [-1, 1]")
    first = None if task is None else 0
    return Recording(str(path), episode, "action", "reward", first, task or 0, left_out)


# The replay of a jaxwm run, which may still be training.

T = TypeVar("T")

_DESCRIPTION = "config.json"
_MAX_ATTEMPTS = 10


def find_run(path: Path) -> Path | None:
    """The run folder that `path` is, or whose replay folder it is."""
    for run in (path, path.parent) if path.name == "replay" else (path,):
        is_described = (run / _DESCRIPTION).is_file()
        if is_described and any((run / x).exists() for x in ("metrics.jsonl", "checkpoints")):
            return run
    return None


def read_run(run: Path) -> Contents:
    """Each environment's rows, as the checkpoint that is newest at its turn has them."""
    contents, layout = _described_run(run)
    streams_in = functools.lru_cache(1)(_streams_in)
    shared: dict[str, Rows] = {}

    def read_stream(number: int, manifest: Path) -> Recording:
        if not (own := streams_in(manifest).get(number)):
            raise UserError(f"{manifest} names no rows of environment {number}")
        return _stream(run, own, layout, shared)

    numbers = _by_newest(run, _streams_in)
    parts = [functools.partial(_by_newest, run, functools.partial(read_stream, x)) for x in numbers]
    return contents._replace(format="jaxwm run", parts=parts)


def replay_streams(run: Path, saved: Iterable[chunks.Entry]) -> Iterator[Part]:
    """A reader for each environment's rows among the chunks of one checkpoint."""
    _, layout = _described_run(run)
    shared: dict[str, Rows] = {}
    for own in by_stream(run, saved).values():
        yield functools.partial(_stream, run, own, layout, shared)


def by_stream(run: Path, saved: Iterable[chunks.Entry]) -> dict[int, list[Chunk]]:
    """Each stream's newest chunks, back to any gap. A shared file may also hold far older ones."""
    found: dict[int, list[Chunk]] = {}
    for chunk in sorted(
        x for file in chunks.files_of(run / "replay", saved) for x in file.chunks()
    ):
        own = found.setdefault(chunk.stream, [])
        if own and own[-1].stop != chunk.start:
            own.clear()
        own.append(chunk)
    return found


def _described_run(run: Path) -> tuple[Contents, Layout]:
    description = files.read_json(run / _DESCRIPTION)
    recording.require(run / _DESCRIPTION, description, "env")
    return described(run / _DESCRIPTION, description, description["env"])


def _by_newest(run: Path, read_by: Callable[[Path], T]) -> T:
    """Reads by the newest manifest. A live run deletes older ones, and then their chunks."""
    for _ in range(_MAX_ATTEMPTS):
        manifest = _newest_manifest(run)
        try:
            return read_by(manifest)
        except UserError:
            if manifest.exists():
                raise
    raise RunError(f"{run} deletes its checkpoints sooner than they can be read; stop it first")


def _newest_manifest(run: Path) -> Path:
    # A live run may finish one checkpoint and delete another while they are looked at.
    for _ in range(2):
        listed = files.children_named(run / "checkpoints", r"[0-9]{10,}-[0-9]+")
        for checkpoint in sorted(listed, key=lambda x: -int(x.name.partition("-")[2])):
            if (manifest := checkpoint / "manifest.json").exists():
                return manifest
    raise UserError(f"{run} has no checkpoint yet")


def _streams_in(manifest: Path) -> dict[int, list[Chunk]]:
    content = files.read_json(manifest)
    recording.require(manifest, content, "chunks")
    with stored.reading(manifest):
        return by_stream(manifest.parents[2], map(chunks.entry_of, content["chunks"]))


def _stream(run: Path, own: list[Chunk], layout: Layout, shared: dict[str, Rows]) -> Recording:
    folder = run / "replay"
    budget = stored.MemoryBudget()
    held = rows.concatenate([chunks.restore(folder, x, layout, budget, shared) for x in own])
    whole = recording.stream(
        held.observation, held.action, held.reward, held.is_first, held.is_terminal
    )
    return Recording(str(folder), whole._replace(is_unseen=held.is_unseen), "action", "reward", 0)
