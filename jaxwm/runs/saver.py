"""Writes checkpoints on a thread, while training goes on."""

import contextvars
import itertools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

import numpy as np

from jaxwm.aliases import Json
from jaxwm.data import chunks
from jaxwm.data.chunks import Entry, File
from jaxwm.data.replay import Replay
from jaxwm.data.rows import Rows
from jaxwm.parallel.hosts import Hosts
from jaxwm.reporting.console import optional
from jaxwm.runs.checkpoints import Checkpoints

# New rows are copied for the thread. A larger backlog, such as a dataset, is written at once.
_MAX_COPIED_BYTES = 256 * 2**20


class Snapshot(NamedTuple):
    """One host's copy of a moment of the run, which later training leaves alone."""

    step: int
    chunks: list[Entry]  # All that hold the rows of this host's environments.
    unwritten: list[tuple[File, Rows]]
    by_env: dict[str, np.ndarray]  # [its environments, ...]. The hosts' parts are joined.
    # Only the leader's are used.
    arrays: dict[str, np.ndarray]
    manifest: dict[str, Json]


class Saver:
    """Writes one checkpoint at a time, on a thread. Its error is raised by a later call."""

    def __init__(self, checkpoints: Checkpoints, hosts: Hosts, keep: int) -> None:
        self._checkpoints = checkpoints
        self._hosts = hosts.on_channel("saves")
        self._keep = keep
        self._thread = ThreadPoolExecutor(1, "saver")
        self._saving: Future[None] | None = None
        self._has_checkpoint = bool(checkpoints.all())

    def copy_rows(self, replay: Replay, new: list[File]) -> list[tuple[File, Rows]]:
        """The rows of the `new` files, but for those that it has to write now."""
        copies = []
        room = _MAX_COPIED_BYTES
        for file in new:
            rows = chunks.read(replay, file)
            room -= len(rows.reward) * replay.row_bytes
            if room >= 0:
                copies.append((file, rows))
            else:
                self._checkpoints.save_rows(file, rows)
        return copies

    def start(self, snapshot: Snapshot) -> None:
        """Adds a checkpoint, and drops those no longer kept. Call `wait` before the snapshot."""
        self._saving = self._thread.submit(contextvars.copy_context().run, self._write, snapshot)
        if not self._has_checkpoint:
            # After a kill, later metrics and no checkpoint would look like deleted checkpoints.
            self.wait()
            self._has_checkpoint = True

    def wait(self) -> None:
        """Returns once the last save is whole on disk."""
        saving = self._saving
        self._saving = None
        if saving:
            saving.result()

    def raise_if_failed(self) -> None:
        """Raises an ended save's error. Several hosts must stop together, and do so in `wait`."""
        if self._saving and self._saving.done() and self._hosts.count == 1:
            self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    def _write(self, snapshot: Snapshot) -> None:
        """Writes this host's rows. Once all hosts have, the leader writes the rest."""
        with self._hosts.failing_together():
            for file, rows in snapshot.unwritten:
                self._checkpoints.save_rows(file, rows)
            saved, parts = zip(*self._hosts.gather((snapshot.chunks, snapshot.by_env)), strict=True)
            if self._hosts.is_leader:
                joined = {
                    name: np.concatenate([part[name] for part in parts if name in part])
                    for name in snapshot.by_env
                }
                listed = [entry.to_json() for entry in dict.fromkeys(itertools.chain(*saved))]
                manifest = snapshot.manifest | {"chunks": listed}
                self._checkpoints.save(snapshot.step, snapshot.arrays | joined, manifest)
                with optional("Removing old checkpoints"):
                    self._checkpoints.prune(self._keep)
