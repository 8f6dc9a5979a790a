"""The cameras of a LeRobot dataset, of version 2 or 3, which ffmpeg decodes and shrinks."""

import functools
import json
import math
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import imageio_ffmpeg
import numpy as np

from jaxwm.aliases import Json
from jaxwm.data import recording, stored
from jaxwm.data.formats import tables
from jaxwm.data.recording import Contents, Recording
from jaxwm.data.stored import Stored
from jaxwm.errors import UserError

INFO = "meta/info.json"
_COLUMNS = ("episode_index", "frame_index", "action")


class Clip(NamedTuple):
    """Where one camera has an episode."""

    path: Path
    start: float  # In seconds.


def read(folder: Path, side: int) -> Contents:
    """Each episode's frames, as [side, side, 3] for each camera, and its actions."""
    with stored.reading(folder / INFO):
        info = json.loads((folder / INFO).read_bytes())
        cameras = [key for key, x in info["features"].items() if x["dtype"] == "video"]
        others = tuple(key for key in info["features"] if key not in (*cameras, *_COLUMNS))
        early = 0.5 / info["fps"]  # Seeking to a frame's own time could round past it.
    if not cameras:
        raise UserError(f"{folder} has no videos; without dataset.image_size, its table is read")
    columns = _read_columns(folder / "data", _COLUMNS)
    episodes, frames = (columns[name][:, 0].astype(int) for name in _COLUMNS[:2])
    order = np.lexsort((frames, episodes))
    clips = _clips(folder, info, cameras, np.unique(episodes).tolist())

    def episode(rows: np.ndarray) -> Recording:
        number = int(episodes[rows[0]])
        source = f"{folder}, episode {number}"
        if (frames[rows] != np.arange(len(rows))).any():
            raise UserError(f"{source}: 'frame_index' does not count up from 0")
        seen = {key: _decoded(clips[key][number], early, len(rows), side) for key in cameras}
        actions = columns["action"][rows[:-1]]
        found = recording.episode(source, seen, actions, np.zeros(len(actions)), terminated=False)
        return found._replace(action_key="action", left_out=others, has_rewards=False)

    by_episode = np.split(order, np.flatnonzero(np.diff(episodes[order])) + 1)
    return Contents("LeRobot videos", [functools.partial(episode, rows) for rows in by_episode])


def _read_columns(folder: Path, names: Sequence[str]) -> dict[str, np.ndarray]:
    """These columns, each [N, K], of all Parquet files in a folder."""
    parts: dict[str, list[np.ndarray]] = {name: [] for name in names}
    if not (paths := sorted(folder.rglob("*.parquet"))):
        raise UserError(f"{folder} holds no Parquet file")
    for path in paths:
        with tables.opened(path, names) as (table,):
            for name in names:
                if (place := table.find(name)) is None:
                    raise UserError(f"{path} has no column {name!r}")
                parts[name].append(table.numbers(place))
    with stored.reading(folder):
        return {name: np.concatenate(own) for name, own in parts.items()}


def _clips(
    folder: Path, info: Json, cameras: list[str], episodes: list[int]
) -> dict[str, dict[int, Clip]]:
    """By camera and episode. Version 2 has a file for each, and version 3 several in one."""

    def clip(camera: str, start: float, **numbers: float) -> Clip:
        whole = {name: int(x) for name, x in numbers.items()}
        path = (folder / info["video_path"].format(video_key=camera, **whole)).absolute()
        if ".." in path.relative_to(folder.absolute()).parts:
            raise ValueError("'video_path' leads out of the folder")
        return Clip(path, start)

    with stored.reading(folder / INFO):
        if "{episode_index" in info["video_path"]:
            size = info["chunks_size"]
            return {
                camera: {
                    n: clip(camera, 0, episode_index=n, episode_chunk=n // size) for n in episodes
                }
                for camera in cameras
            }
        clips = {}
        for camera in cameras:
            names = (
                f"videos/{camera}/{x}" for x in ("from_timestamp", "chunk_index", "file_index")
            )
            listed = _read_columns(folder / "meta/episodes", ("episode_index", *names))
            by_number = {int(n): others for n, *others in np.hstack(list(listed.values()))}
            clips[camera] = {
                n: clip(camera, start, chunk_index=chunk, file_index=file)
                for n, (start, chunk, file) in ((n, by_number[n]) for n in episodes)
            }
        return clips


def _decoded(clip: Clip, early: float, count: int, side: int) -> np.ndarray:
    """[count, side, side, 3]."""
    shape = count, side, side, 3
    stored.MemoryBudget().claim(
        clip.path, {"frames": Stored(shape, np.dtype(np.uint8), lambda: np.empty(0))}
    )
    if not clip.path.is_file():
        raise UserError(f"{clip.path} is missing; download the dataset with its videos")
    # Naming the container keeps a playlist from leading ffmpeg to other files or hosts.
    command = [
        imageio_ffmpeg.get_ffmpeg_exe(),
        *f"-v error -xerror -nostdin -ss {max(clip.start - early, 0):.6f} -f mp4 -i".split(),
        f"file:{clip.path}",
        *f"-frames:v {count} -fps_mode passthrough -vf scale={side}:{side}:flags=area".split(),
        *("-f", "rawvideo", "-pix_fmt", "rgb24", "-"),
    ]
    result = subprocess.run(command, capture_output=True, start_new_session=True)
    if result.returncode or len(result.stdout) != math.prod(shape):
        said = " ".join(result.stderr.decode(errors="replace").split())[:300]
        cause = said or f"it has fewer than {count} frames from {clip.start:.2f} s on"
        raise UserError(f"cannot read {clip.path}: {cause}")
    return np.frombuffer(bytearray(result.stdout), np.uint8).reshape(shape)
