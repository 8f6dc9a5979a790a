"""Keeps a replay on disk as chunks, each written once, so that a save costs what is new."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxwm import folders
from jaxwm.data import recording, stored
from jaxwm.data.replay import Replay
from jaxwm.data.rows import Layout, Rows
from jaxwm.errors import UserError

# Bounds the copy that saving or loading holds beside the replay.
_MAX_CHUNK_BYTES = 64 * 2**20
# With more environments, such as a device's thousands, their chunks share files.
_MAX_SEPARATE_STREAMS = 16
_FILE_NAME = r"[0-9]{3,}-[0-9]{10,}-[0-9]{10,}\.npz(\.partial)?"


class Chunk(NamedTuple):
    """Rows `start` to `stop` of one stream."""

    stream: int
    start: int
    stop: int
    # In a shared file: where these rows begin in it, and the file's first chunk.
    offset: int | None = None
    lead_stream: int = 0
    lead_start: int = 0
    lead_stop: int = 0

    @property
    def file_name(self) -> str:
        """The name of its file in the replay folder. A shared one is named for its first."""
        stream, start, stop = self[:3] if self.offset is None else self[4:]
        return f"{stream:03d}-{start:010d}-{stop:010d}.npz"

    @property
    def span(self) -> slice:
        """Its rows in its file."""
        return slice(self.offset or 0, (self.offset or 0) + self.stop - self.start)

    def to_json(self) -> list[int]:
        """Its entry in a manifest."""
        return list(self[:3] if self.offset is None else self)  # type: ignore[arg-type]


# The chunks of one file, in order.
File = tuple[Chunk, ...]


def divide(replay: Replay, saved: Iterable[Chunk], envs: range) -> tuple[list[Chunk], list[Chunk]]:
    """The chunks for the rows of `envs`: those of `saved` that are still needed, and new ones."""
    oldest = dict(enumerate(replay.oldest.tolist(), replay.first))
    kept = [x for x in saved if x.stream in envs and x.stop > oldest[x.stream]]
    first_new = oldest | {chunk.stream: chunk.stop for chunk in sorted(kept)}
    new = []
    rows_per_chunk = max(1, _MAX_CHUNK_BYTES // replay.row_bytes)
    for stream in envs:
        written = int(replay.written[stream - replay.first])
        for start in range(first_new[stream], written, rows_per_chunk):
            new.append(Chunk(stream, start, min(start + rows_per_chunk, written)))
    return kept, _sharing_files(new, rows_per_chunk) if len(envs) > _MAX_SEPARATE_STREAMS else new


def _sharing_files(chunks: Sequence[Chunk], rows_per_file: int) -> list[Chunk]:
    shared: list[Chunk] = []
    offset = rows_per_file
    for chunk in chunks:
        if offset + chunk.stop - chunk.start > rows_per_file:
            lead, offset = chunk, 0
        shared.append(Chunk(*chunk[:3], offset, *lead[:3]))
        offset += chunk.stop - chunk.start
    return shared


def by_file(chunks: Iterable[Chunk]) -> list[File]:
    """The chunks of each file."""
    files: dict[str, list[Chunk]] = {}
    for chunk in sorted(chunks):
        files.setdefault(chunk.file_name, []).append(chunk)
    return list(map(tuple, files.values()))


def read(replay: Replay, file: File) -> Rows:
    """A copy of the rows of a file's chunks."""
    streams, starts, stops = np.array([chunk[:3] for chunk in file]).T
    counts = stops - starts
    numbers = np.arange(counts.sum()) + np.repeat(stops - np.cumsum(counts), counts)
    picks = replay.ending_at(np.repeat(streams - replay.first, counts), numbers, length=1)
    return replay.gather(picks.map(np.ravel))


def write(folder: Path, file: File, rows: Rows) -> None:
    """Stores the rows of a file's chunks."""
    stored.write_npz(folder / file[0].file_name, rows.named())


def load(folder: Path, chunks: Iterable[Chunk], replay: Replay) -> None:
    """Fills an empty replay from the chunks of its streams."""
    own = [x for x in chunks if 0 <= x.stream - replay.first < len(replay.written)]
    # A manifest lists chunks as they were written: in order, and each file's together.
    for _, file in itertools.groupby(own, lambda chunk: chunk.file_name):
        listed = tuple(file)
        rows = _restore_file(folder, listed, replay.layout, stored.Budget(copies=1))
        for chunk in listed:
            replay.written[chunk.stream - replay.first] = chunk.start
            replay.extend(chunk.stream - replay.first, rows.map(operator.itemgetter(chunk.span)))


def restore(
    folder: Path, chunk: Chunk, layout: Layout, budget: stored.Budget, shared: dict[str, Rows]
) -> Rows:
    """The arrays of `layout` from a chunk's file, [stop - start, ...].

    `shared` keeps the files that other streams will need too, by name.
    """
    if chunk.offset is None:
        return _restore_file(folder, (chunk,), layout, budget)
    if chunk.file_name not in shared or len(shared[chunk.file_name].reward) < chunk.span.stop:
        shared[chunk.file_name] = _restore_file(folder, (chunk,), layout, budget)
    return shared[chunk.file_name].map(operator.itemgetter(chunk.span))


def _restore_file(folder: Path, file: File, layout: Layout, budget: stored.Budget) -> Rows:
    """All of a file's rows, which must include those of its chunks."""
    path = folder / file[0].file_name
    with stored.npz(path) as arrays:
        own, _ = recording.select(path, arrays, layout)
        count = max(chunk.span.stop for chunk in file)
        if file[0].offset is not None:
            count = max([count, *own["reward"].shape[:1]])
        for name, (shape, dtype) in layout.items():
            expected = (count, *shape)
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
