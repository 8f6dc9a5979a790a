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


def save_new(folder: Path, replay: Replay, saved: Iterable[Chunk]) -> list[Chunk]:
    """Writes the rows that `saved` lacks, and returns all the chunks that the replay now needs."""
    oldest = replay.oldest.tolist()
    chunks = [chunk for chunk in saved if chunk.stop > oldest[chunk.stream]]
    rows_per_chunk = max(1, _MAX_CHUNK_BYTES // replay.row_bytes)
    for stream, written in enumerate(replay.written.tolist()):
        first_new = max([oldest[stream], *(c.stop for c in chunks if c.stream == stream)])
        for start in range(first_new, written, rows_per_chunk):
            chunk = Chunk(stream, start, min(start + rows_per_chunk, written))
            files.write_arrays(folder / chunk.file_name, replay.read(*chunk).named())
            chunks.append(chunk)
    return chunks


def load(folder: Path, chunks: Iterable[Chunk], replay: Replay) -> None:
    """Fills an empty replay from chunks."""
    for chunk in sorted(chunks):
        replay.written[chunk.stream] = chunk.start
        replay.extend(chunk.stream, Rows.from_named(files.read_arrays(folder / chunk.file_name)))


def drop_unneeded(folder: Path, needed: Iterable[Chunk]) -> None:
    """Deletes every other chunk, and what a killed save left behind."""
    names = {chunk.file_name for chunk in needed}
    for path in folder.glob("*.npz*"):
        if path.name not in names:
            path.unlink()
