"""The replay of a jaxwm run, which may still be training."""

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from jaxwm import files, folders
from jaxwm.data import chunks, recording, rows, stored
from jaxwm.data.chunks import Chunk
from jaxwm.data.formats import native
from jaxwm.data.recording import Contents, Part, Recording
from jaxwm.data.rows import Layout, Rows
from jaxwm.errors import RunError, UserError

T = TypeVar("T")

_DESCRIPTION = "config.json"
_MAX_ATTEMPTS = 10


def find(path: Path) -> Path | None:
    """The run folder that `path` is, or whose replay folder it is."""
    for run in (path, path.parent) if path.name == "replay" else (path,):
        is_described = (run / _DESCRIPTION).is_file()
        if is_described and any((run / x).exists() for x in ("metrics.jsonl", "checkpoints")):
            return run
    return None


def read(run: Path) -> Contents:
    """Each environment's rows, as the checkpoint that is newest at its turn has them."""
    contents, layout = _described(run)
    streams_in = functools.lru_cache(1)(_streams_in)
    shared: dict[str, Rows] = {}

    def read_stream(number: int, manifest: Path) -> Recording:
        if not (own := streams_in(manifest).get(number)):
            raise UserError(f"{manifest} names no rows of environment {number}")
        return _stream(run, own, layout, shared)

    numbers = _by_newest(run, _streams_in)
    parts = [functools.partial(_by_newest, run, functools.partial(read_stream, x)) for x in numbers]
    return contents._replace(format="jaxwm run", parts=parts)


def streams(run: Path, saved: Iterable[chunks.Entry]) -> Iterator[Part]:
    """A reader for each environment's rows among the chunks of one checkpoint."""
    _, layout = _described(run)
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


def _described(run: Path) -> tuple[Contents, Layout]:
    description = files.read_json(run / _DESCRIPTION)
    recording.require(run / _DESCRIPTION, description, "env")
    return native.described(run / _DESCRIPTION, description, description["env"])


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
        listed = folders.named(run / "checkpoints", r"[0-9]{10,}-[0-9]+")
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
    budget = stored.Budget()
    held = rows.concatenate([chunks.restore(folder, x, layout, budget, shared) for x in own])
    whole = recording.stream(
        held.observation, held.action, held.reward, held.is_first, held.is_terminal
    )
    return Recording(str(folder), whole._replace(is_unseen=held.is_unseen), "action", "reward", 0)
