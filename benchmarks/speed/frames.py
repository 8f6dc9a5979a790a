"""Writes made-up datasets of large frames, in which a stripe moves over a gradient."""

import json
import subprocess
from collections.abc import Callable
from pathlib import Path

import duckdb
import h5py
import imageio_ffmpeg
import numpy as np

from benchmarks.speed import datasets
from jaxwm.data.config import DatasetConfig
from jaxwm.data.dataset import Dataset

LENGTH, FPS = 100, 25  # Frames in an episode, and in a second.
SHRUNK = 32  # The side that `lewm:cpu` reads.


def write(kind: str, folder: Path, frames: int) -> None:
    """Writes this many frames, and an action for each, into an empty folder."""
    WRITERS[kind](folder, np.random.default_rng(0).random((frames, 2), np.float32))


def read(folder: Path) -> None:
    """Loads and shrinks it as a run with no environment does."""
    dataset = Dataset(folder, DatasetConfig(image_size=SHRUNK))
    list(dataset.blocks(dataset.own_spec()))


def read_raw(folder: Path) -> None:
    """The floor: decompresses every frame once."""
    if videos := list(folder.rglob("*.mp4")):
        _ffmpeg("-i", *videos, "-f", "null", "-")
    else:
        datasets.read_raw(folder)


def _episode(side: int) -> np.ndarray:
    """[LENGTH, side, side, 3]."""
    time, row, column, channel = np.ogrid[:LENGTH, :side, :side, :3]
    is_stripe = (column - time) % side < side // 8
    return np.where(is_stripe, 255, (row + 20 * channel) % 256).astype(np.uint8)


def _ffmpeg(*arguments: object, frames: bytes | None = None) -> None:
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", *map(str, arguments)]
    subprocess.run(command, input=frames, check=True)


def _parquet(folder: Path, columns: str, rows: int) -> None:
    """`columns` are SQL, in which `n` is the row's number."""
    duckdb.sql(f"COPY (SELECT {columns} FROM range({rows}) t(n)) TO '{folder}/0.parquet'")


def _stable_worldmodel(folder: Path, actions: np.ndarray) -> None:
    episode, starts = _episode(224), np.arange(0, len(actions), LENGTH)
    shape = len(actions), *episode.shape[1:]
    with h5py.File(folder / "data.hdf5", "w") as file:
        pixels = file.create_dataset("pixels", shape, "u1", chunks=episode.shape, compression="lzf")
        for start in starts:
            pixels[start : start + LENGTH] = episode
        file.update(action=actions, ep_offset=starts, ep_len=np.full_like(starts, LENGTH))


def _ogbench(folder: Path, actions: np.ndarray) -> None:
    frames = np.concatenate([_episode(64)] * (len(actions) // LENGTH))
    is_last = np.arange(len(actions)) % LENGTH == LENGTH - 1
    np.savez_compressed(folder / "data", observations=frames, actions=actions, terminals=is_last)


def _lerobot(folder: Path, actions: np.ndarray) -> None:
    """Version 3: one AV1 file holds all the episodes."""
    count = len(actions)
    for name in ("data", "videos", "meta/episodes"):
        (folder / name).mkdir(parents=True)
    source = f"-f rawvideo -pix_fmt rgb24 -s 224x224 -r {FPS} -i -"
    codec = "-c:v libaom-av1 -usage realtime -cpu-used 8 -crf 30 -g 2 -pix_fmt yuv420p"
    one, video = folder / "episode.mp4", folder / "videos/top.mp4"
    _ffmpeg(*source.split(), *codec.split(), one, frames=_episode(224).tobytes())
    _ffmpeg("-stream_loop", count // LENGTH - 1, "-i", one, "-c", "copy", video)
    one.unlink()
    steps = f'n // {LENGTH} episode_index, n % {LENGTH} frame_index, [random()] "action"'
    _parquet(folder / "data", steps, count)
    places = {"from_timestamp": f"n * {LENGTH / FPS}", "chunk_index": 0, "file_index": 0}
    columns = ", ".join(f'{x} "videos/top/{name}"' for name, x in places.items())
    _parquet(folder / "meta/episodes", f"n episode_index, {columns}", count // LENGTH)
    features = {"top": {"dtype": "video"}, "action": {"dtype": "float32"}}
    info = {"fps": FPS, "video_path": "videos/{video_key}.mp4", "features": features}
    (folder / "meta/info.json").write_text(json.dumps(info))


WRITERS: dict[str, Callable[[Path, np.ndarray], None]] = {
    "stable_worldmodel": _stable_worldmodel,
    "ogbench": _ogbench,
    "lerobot": _lerobot,
}
