"""jaxwm's own: `dataset.json` beside an npz file per episode or per task, or a run's replay."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxwm import files
from jaxwm.data import recording, rows
from jaxwm.data.chunks import Chunk
from jaxwm.data.recording import Contents, Recording, Task
from jaxwm.data.rows import Layout, Rows
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError

HEADER, POLICIES = "dataset.json", "policies"
# Settings that change what an environment shows or does, but not its spec.
_SCENE_KEYS = ("action_repeat", "camera", "rendering", "options", "task_vector")


def write_header(folder: Path, spec: Spec, env: EnvConfig, **details: Any) -> None:
    """Starts a dataset."""
    header = {"env": env.name, "spec": dataclasses.asdict(spec), **details}
    header["distraction"] = {"difficulty": env.distraction.difficulty, "split": env.split}
    scene = {key: getattr(env, key) for key in _SCENE_KEYS}
    files.write_json(folder / HEADER, header | scene | {"camera": env.camera_id})


def write_episode(folder: Path, number: int, episode: Rows) -> None:
    """Adds one episode, [T + 1, ...], to a dataset."""
    _write(folder / f"episode-{number:06d}.npz", episode)


def write_task(folder: Path, number: int, episodes: Rows) -> None:
    """Adds all of one task's episodes, [N, ...], to a dataset whose header lists `tasks`."""
    _write(folder / f"{task_name(number)}.npz", episodes)


def task_name(number: int) -> str:
    """Of a task's file, and of its behaviour policy's folder."""
    return f"task-{number:03d}"


def _write(path: Path, episodes: Rows) -> None:
    files.write_arrays(path, {k: x for k, x in episodes.named().items() if k != "is_unseen"})


def read_dataset(folder: Path, paths: Iterable[Path] | None = None) -> Contents:
    """A folder that `write_header` started, or some of its files."""
    header = files.read_json(folder / HEADER)
    recording.require(folder / HEADER, header, "env", "action_repeat")
    spec = _spec(folder / HEADER, header)
    contents = Contents("jaxwm", (), True, _settings({**header, "name": header["env"]}), spec)
    read = functools.partial(_episodes, rows.layout(spec))
    if "tasks" not in header:
        paths = sorted(paths or folder.glob("episode-*.npz"), key=files.by_number)
        return contents._replace(parts=[functools.partial(read, path) for path in paths])
    vectors = recording.numbers(folder / HEADER, "tasks", header["tasks"])
    tasks = [Task(task_name(i), tuple(np.ravel(x).tolist())) for i, x in enumerate(vectors)]
    if paths:
        names = {path.stem for path in paths}
        tasks = [task for task in tasks if task.name in names]
    parts = [functools.partial(read, folder / f"{x.name}.npz", i) for i, x in enumerate(tasks)]
    held_out = None if paths else header.get("held_out")
    return contents._replace(format="jaxwm tasks", parts=parts, tasks=tasks, held_out=held_out)


def read_run(folder: Path) -> Contents:
    """The replay of a run folder, as its newest checkpoint has it."""
    description = files.read_json(folder / "config.json")
    recording.require(folder / "config.json", description, "env")
    manifests = folder.glob("checkpoints/[0-9]*-*/manifest.json")
    newest = max(manifests, key=lambda path: files.by_number(path.parent)[::-1], default=None)
    if newest is None:
        raise UserError(f"{folder} has no checkpoint yet")
    recording.require(newest, manifest := files.read_json(newest), "chunks")
    streams = replay_streams(folder / "replay", map(Chunk._make, manifest["chunks"]))
    spec = _spec(folder / "config.json", description)
    return Contents("jaxwm run", list(streams), True, _settings(description["env"]), spec)


def replay_streams(folder: Path, chunks: Iterable[Chunk]) -> Iterator[functools.partial[Recording]]:
    """A reader for each environment's saved rows."""
    for _, own in itertools.groupby(sorted(chunks), lambda chunk: chunk.stream):
        yield functools.partial(_stream, [folder / chunk.file_name for chunk in own])


def _stream(paths: list[Path]) -> Recording:
    held = rows.concatenate([Rows.from_named(files.read_arrays(path)) for path in paths])
    whole = recording.stream(
        held.observation, held.action, held.reward, held.is_first, held.is_terminal
    )
    return Recording(
        str(paths[0].parent), whole._replace(is_unseen=held.is_unseen), "action", "reward", 0
    )


def _spec(path: Path, content: dict[str, Any]) -> Spec:
    try:
        return Spec.from_json(content["spec"])
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is incomplete: {error}") from error


def _settings(env: dict[str, Any]) -> dict[str, Any]:
    known = {key: env[key] for key in ("name", "distraction", *_SCENE_KEYS) if key in env}
    return {key: tuple(x) if isinstance(x, list) else x for key, x in known.items()}


def _episodes(layout: Layout, path: Path, task: int | None = None) -> Recording:
    """One episode, or all those of a `task`."""
    arrays = files.read_arrays(path)
    recording.require(path, arrays, *(name for name in layout if name != "is_unseen"))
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
    is_first, is_last = episode.is_first, episode.is_last
    if not length or not is_first[0] or (task is None and is_first[1:].any()):
        raise UserError(f"{path}: 'is_first' must be set on the first row and no other")
    if (is_last != np.roll(is_first, -1)).any() or episode.is_terminal[~is_last].any():
        raise UserError(f"{path}: 'is_last' and 'is_terminal' must mark the last row and no other")
    if episode.action[is_first].any() or episode.reward[is_first].any():
        raise UserError(f"{path}: 'action' and 'reward' lead to their row, so row 0 must be zero")
    if np.abs(episode.action).max() > 1:
        raise UserError(f"{path}: 'action' must be scaled to [-1, 1]")
    return Recording(str(path), episode, "action", "reward", None if task is None else 0, task or 0)
