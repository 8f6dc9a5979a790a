"""jaxwm's own dataset format: `dataset.json` beside an npz file per episode or per task."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxwm import files, folders, redaction
from jaxwm.aliases import Json
from jaxwm.data import recording, rows, stored
from jaxwm.data.recording import Contents, Recording, Task
from jaxwm.data.rows import Layout, Rows
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError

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
    held = paths or [x for x in folders.children(folder) if x.name not in (HEADER, POLICIES)]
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
