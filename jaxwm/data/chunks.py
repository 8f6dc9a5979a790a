"""Keeps a replay on disk as chunks, each written once, so that a save costs what is new."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxwm import files
from jaxwm.data import recording, stored
from jaxwm.data.replay import Replay
from jaxwm.data.rows import Layout, Rows
from jaxwm.errors import UserError

# Bounds the copy that saving or loading holds beside the replay.
_MAX_CHUNK_BYTES = 64 * 2**20
# With more environments, such as a device's thousands, their chunks share files.
_MAX_SEPARATE_STREAMS = 16
# The array in which a shared file lists its chunks.
_TABLE = "chunks"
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
        """The chunk's rows in its file."""
        return slice(self.offset or 0, (self.offset or 0) + self.stop - self.start)

    def to_json(self) -> list[int]:
        """The chunk's entry in a manifest."""
        return list(self[:3] if self.offset is None else self)  # type: ignore[arg-type]


class SharedFile(NamedTuple):
    """A file that lists its own `size` chunks, so that no manifest grows with the streams."""

    stream: int  # Of its first chunk.
    start: int
    stop: int
    size: int

    @property
    def file_name(self) -> str:
        """The file's name in the replay folder."""
        return Chunk(*self[:3]).file_name

    def to_json(self) -> list[int]:
        """The file's entry in a manifest."""
        return list(self)


Entry = Chunk | SharedFile


class File(NamedTuple):
    """One file of rows, and the `entries` by which a manifest names it."""

    entries: tuple[Entry, ...]
    table: np.ndarray  # [chunks, 4]: the stream, start and stop, and the first row in the file.

    @property
    def name(self) -> str:
        """The file's name in the replay folder."""
        return self.entries[0].file_name

    def within(self, streams: range) -> np.ndarray:
        """The part of the table that is of these streams."""
        return self.table[(streams.start <= self.table[:, 0]) & (self.table[:, 0] < streams.stop)]

    def chunks(self) -> Iterator[Chunk]:
        """Each of its chunks."""
        lead = self.entries[0]
        for own in self.table.tolist() if isinstance(lead, SharedFile) else ():
            yield Chunk._make((*own, *lead[:3]))
        yield from (entry for entry in self.entries if isinstance(entry, Chunk))


def entry_of(listed: Sequence[int]) -> Entry:
    """The inverse of `to_json`."""
    kind = SharedFile if len(listed) == len(SharedFile._fields) else Chunk
    return kind(*map(operator.index, listed))


def files_of(folder: Path, entries: Iterable[Entry]) -> list[File]:
    """The files that a manifest's entries name."""
    by_name: dict[str, list[Entry]] = {}
    for entry in entries:
        by_name.setdefault(entry.file_name, []).append(entry)
    return [File(tuple(own), _table(folder / name, own)) for name, own in by_name.items()]


def _table(path: Path, entries: Sequence[Entry]) -> np.ndarray:
    if not isinstance(entries[0], SharedFile):
        return np.array([(*x[:3], x[3] or 0) for x in entries])
    with stored.npz(path) as arrays:
        table = stored.read(path, recording.select(path, arrays, [_TABLE])[0])[_TABLE]
    if table.shape != (entries[0].size, 4) or table.dtype != np.int64:
        raise UserError(f"{path} does not list the {entries[0].size} chunks that it should")
    return table


def divide(replay: Replay, saved: Iterable[File], envs: range) -> tuple[list[File], list[File]]:
    """The files for the rows of `envs`: those of `saved` that are still needed, and new ones."""
    oldest, first_new, kept = replay.oldest, replay.oldest, []
    for file in saved:
        streams, _, stops, _ = file.within(envs).T
        streams = streams - replay.first
        if (stops > oldest[streams]).any():
            kept.append(file)
            first_new[streams] = np.maximum(first_new[streams], stops)
    rows_per_file = max(1, _MAX_CHUNK_BYTES // replay.row_bytes)
    shares = len(envs) > _MAX_SEPARATE_STREAMS
    tables: list[list[tuple[int, ...]]] = []
    offset = rows_per_file
    for stream in envs:
        written = int(replay.written[stream - replay.first])
        for start in range(first_new[stream - replay.first], written, rows_per_file):
            stop = min(start + rows_per_file, written)
            if not shares or offset + stop - start > rows_per_file:
                tables.append([])
                offset = 0
            tables[-1].append((stream, start, stop, offset))
            offset += stop - start

    def entry(table: list[tuple[int, ...]]) -> Entry:
        stream, start, stop, _ = table[0]
        return SharedFile(stream, start, stop, len(table)) if shares else Chunk(stream, start, stop)

    return kept, [File((entry(table),), np.array(table, np.int64)) for table in tables]


def _places(table: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The stream, the number and the place in the file of each row of some chunks."""
    streams, starts, stops, offsets = table.T
    counts = stops - starts
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    streams, starts, offsets = (np.repeat(x, counts) for x in (streams, starts, offsets))
    return streams, starts + within, offsets + within


def read(replay: Replay, file: File) -> Rows:
    """A copy of the rows of a new file."""
    streams, numbers, _ = _places(file.table)
    return replay.gather(replay.ending_at(streams - replay.first, numbers, 1).map(np.ravel))


def write(folder: Path, file: File, rows: Rows) -> None:
    """Stores the rows of a new file."""
    table = {_TABLE: file.table} if isinstance(file.entries[0], SharedFile) else {}
    stored.write_npz(folder / file.name, rows.named() | table)


def load(folder: Path, entries: Iterable[Entry], replay: Replay) -> list[File]:
    """Fills an empty replay from the chunks of its streams, and returns their files."""
    held = range(replay.first, replay.first + len(replay.written))
    files = [file for file in files_of(folder, entries) if len(file.within(held))]
    for streams, _, stops, _ in (file.within(held).T for file in files):
        np.maximum.at(replay.written, streams - replay.first, stops)
    for file in files:
        count = int((file.table[:, 3] + file.table[:, 2] - file.table[:, 1]).max())
        # Format 1 lists a shared file's chunks in the manifest, and only those that are needed.
        is_whole = not isinstance(file.entries[0], Chunk) or file.entries[0].offset is None
        budget = stored.MemoryBudget(copies=1)
        rows = _restore_file(folder / file.name, count, is_whole, replay.layout, budget)
        streams, numbers, places = _places(file.within(held))
        is_all = np.array_equal(places, np.arange(len(rows.reward)))
        own = rows if is_all else rows.map(operator.itemgetter(places))
        replay.put(streams - replay.first, numbers, own)
    for streams, starts, _, _ in (file.within(held).T for file in files):
        replay.end_episodes_before(streams - replay.first, starts)
    return files


def restore(
    folder: Path, chunk: Chunk, layout: Layout, budget: stored.MemoryBudget, shared: dict[str, Rows]
) -> Rows:
    """The arrays of `layout` from a chunk's file, [stop - start, ...].

    `shared` keeps the files that other streams will need too, by name.
    """
    path = folder / chunk.file_name
    if chunk.offset is None:
        return _restore_file(path, chunk.span.stop, True, layout, budget)
    if chunk.file_name not in shared or len(shared[chunk.file_name].reward) < chunk.span.stop:
        shared[chunk.file_name] = _restore_file(path, chunk.span.stop, False, layout, budget)
    return shared[chunk.file_name].map(operator.itemgetter(chunk.span))


def _restore_file(
    path: Path, count: int, is_whole: bool, layout: Layout, budget: stored.MemoryBudget
) -> Rows:
    """All of a file's rows. They must be `count` if that `is_whole`, and otherwise no fewer."""
    with stored.npz(path) as arrays:
        own, _ = recording.select(path, arrays, layout)
        if not is_whole:
            count = max([count, *own["reward"].shape[:1]])
        for name, (shape, dtype) in layout.items():
            expected = (count, *shape)
            if own[name].shape != expected or own[name].dtype != dtype:
                raise UserError(
                    f"{path}: {name!r} is {own[name].dtype} of shape {own[name].shape}, not "
                    f"{dtype} of shape {expected}"
                )
        return Rows.from_named(stored.read(path, own, budget=budget))


def drop_unneeded(folder: Path, needed: Iterable[Entry]) -> None:
    """Deletes the chunks that are not `needed`, and what a killed save left behind."""
    names = {chunk.file_name for chunk in needed}
    for path in files.children_named(folder, _FILE_NAME):
        if path.name not in names:
            path.unlink()
