"""Keeps a replay on disk as chunks, each written once, so that a save costs what is new."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from jaxwm import folders
from jaxwm.data import recording, stored
from jaxwm.data.replay import Replay
from jaxwm.data.rows import Layout, Rows
from jaxwm.errors import UserError

# Bounds the copy that saving or loading holds beside the replay.
_MAX_CHUNK_BYTES = 64 * 2**20
_FILE_NAME = r"[0-9]{3,}-[0-9]{10,}-[0-9]{10,}\.npz(\.partial)?"


class Chunk(NamedTuple):
    """Rows `start` to `stop` of one stream."""

    stream: int
    start: int
    stop: int

    @property
    def file_name(self) -> str:
        """The name of the chunk's file in the replay folder."""
        return f"{self.stream:03d}-{self.start:010d}-{self.stop:010d}.npz"


def divide(replay: Replay, saved: Iterable[Chunk], envs: range) -> tuple[list[Chunk], list[Chunk]]:
    """The chunks for the rows of `envs`: those of `saved` that are still needed, and new ones."""
    oldest = dict(enumerate(replay.oldest.tolist(), replay.first))
    kept = [x for x in saved if x.stream in envs and x.stop > oldest[x.stream]]
    new = []
    rows_per_chunk = max(1, _MAX_CHUNK_BYTES // replay.row_bytes)
    for stream in envs:
        first_new = max([oldest[stream], *(c.stop for c in kept if c.stream == stream)])
        written = int(replay.written[stream - replay.first])
        for start in range(first_new, written, rows_per_chunk):
            new.append(Chunk(stream, start, min(start + rows_per_chunk, written)))
    return kept, new


def read(replay: Replay, chunk: Chunk) -> Rows:
    """A copy of a chunk's rows."""
    return replay.read(chunk.stream - replay.first, chunk.start, chunk.stop)


def write(folder: Path, chunk: Chunk, rows: Rows) -> None:
    """Stores a chunk's rows."""
    stored.write_npz(folder / chunk.file_name, rows.named())


def load(folder: Path, chunks: Iterable[Chunk], replay: Replay) -> None:
    """Fills an empty replay from the chunks of its streams."""
    for chunk in sorted(chunks):
        if 0 <= (stream := chunk.stream - replay.first) < len(replay.written):
            replay.written[stream] = chunk.start
            replay.extend(stream, restore(folder, chunk, replay.layout, stored.Budget(copies=1)))


def restore(folder: Path, chunk: Chunk, layout: Layout, budget: stored.Budget) -> Rows:
    """The arrays of `layout` from a chunk's file, [stop - start, ...]."""
    path = folder / chunk.file_name
    with stored.npz(path) as arrays:
        own, _ = recording.select(path, arrays, layout)
        for name, (shape, dtype) in layout.items():
            expected = (chunk.stop - chunk.start, *shape)
            if own[name].shape != expected or own[name].dtype != dtype:
                raise UserError(
                    f"{path}: {name!r} is {own[name].dtype} of shape {own[name].shape}, not "
                    f"{dtype} of shape {expected}"
                )
        return Rows.from_named(stored.read(path, own, budget=budget))


def drop_unneeded(folder: Path, needed: Iterable[Chunk]) -> None:
    """Deletes the chunks that are not `needed`, and what a killed save left behind."""
    names = {chunk.file_name for chunk in needed}
    for path in folders.named(folder, _FILE_NAME):
        if path.name not in names:
            path.unlink()
