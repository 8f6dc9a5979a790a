"""Keeps a replay on disk as chunks, each written once, so that a save costs what is new."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from jaxwm import files
from jaxwm.data.replay import Replay
from jaxwm.data.rows import Rows

# Bounds the copy that saving or loading holds beside the replay.
_MAX_CHUNK_BYTES = 64 * 2**20


class Chunk(NamedTuple):
    """Rows `start` to `stop` of one stream."""

    stream: int
    start: int
    stop: int

    @property
    def file_name(self) -> str:
        """Its name in the replay folder."""
        return f"{self.stream:03d}-{self.start:010d}-{self.stop:010d}.npz"


def save_new(folder: Path, replay: Replay, saved: Iterable[Chunk], envs: range) -> list[Chunk]:
    """Writes the rows of `envs` that `saved` lacks, and returns all the chunks that they need."""
    oldest = dict(enumerate(replay.oldest.tolist(), replay.first))
    chunks = [x for x in saved if x.stream in envs and x.stop > oldest[x.stream]]
    rows_per_chunk = max(1, _MAX_CHUNK_BYTES // replay.row_bytes)
    for stream in envs:
        first_new = max([oldest[stream], *(c.stop for c in chunks if c.stream == stream)])
        written = int(replay.written[stream - replay.first])
        for start in range(first_new, written, rows_per_chunk):
            chunk = Chunk(stream, start, min(start + rows_per_chunk, written))
            rows = replay.read(stream - replay.first, chunk.start, chunk.stop)
            files.write_arrays(folder / chunk.file_name, rows.named())
            chunks.append(chunk)
    return chunks


def load(folder: Path, chunks: Iterable[Chunk], replay: Replay) -> None:
    """Fills an empty replay from the chunks of its streams."""
    for chunk in sorted(chunks):
        if 0 <= (stream := chunk.stream - replay.first) < len(replay.written):
            replay.written[stream] = chunk.start
            replay.extend(stream, Rows.from_named(files.read_arrays(folder / chunk.file_name)))


def drop_unneeded(folder: Path, needed: Iterable[Chunk]) -> None:
    """Deletes every other chunk, and what a killed save left behind."""
    names = {chunk.file_name for chunk in needed}
    for path in folder.glob("*.npz*"):
        if path.name not in names:
            path.unlink()
