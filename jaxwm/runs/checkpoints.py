"""Checkpoints on disk, and the thread that writes them. This is the only module that uses orbax.

A checkpoint exists once its manifest does, and the manifest is written last. A folder without one
is what a killed save left behind.
"""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import logging
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxwm import files
from jaxwm.aliases import Json
from jaxwm.data import chunks
from jaxwm.data.chunks import Entry, File
from jaxwm.data.replay import Replay
from jaxwm.data.rows import Rows
from jaxwm.errors import RunError, UserError
from jaxwm.parallel.hosts import Hosts
from jaxwm.reporting.console import optional

log = logging.getLogger(__name__)

_MANIFEST = "manifest.json"
_FOLDER_NAME = r"[0-9]{10,}-[0-9]+"
_OWN_ENTRIES = r"arrays(\.orbax-checkpoint-tmp.*)?|manifest\.json\.partial"
# Seeds save on threads of their own, and orbax numbers its operations in a global.
_ORBAX_LOCK = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One saved moment of a run. Its folder is named `<step>-<number of the save>`."""

    path: Path

    @property
    def step(self) -> int:
        """The simulator steps collected by then, or the updates of a run that collects none."""
        return int(self.path.name.partition("-")[0])

    @property
    def number(self) -> int:
        """The number of the save, which counts up with each."""
        return int(self.path.name.partition("-")[2])

    def exists(self) -> bool:
        """Whether it has its manifest, which a live run deletes first when it prunes."""
        return (self.path / _MANIFEST).exists()

    def manifest(self) -> dict[str, Json]:
        """The checkpoint's counters, replay chunks, evaluation return and checksums."""
        content = files.read_json(self.path / _MANIFEST)
        if missing := {"chunks", "checksums", "eval_return"} - content.keys():
            raise UserError(f"{self.path / _MANIFEST} is incomplete: it has no {min(missing)!r}")
        return content

    def chunks(self) -> list[chunks.Entry]:
        """The replay as it was then."""
        return list(map(chunks.entry_of, self.manifest()["chunks"]))

    def arrays(self) -> dict[str, np.ndarray]:
        """The checkpoint's arrays by name, on the host, whatever devices they were saved from."""
        checksums = self.manifest()["checksums"]
        folder = self.path / "arrays"
        try:
            with files.on_disk(folder, writes=False) as path, _checkpointer() as orbax:
                stored = orbax.restore(path)
            arrays = {name: np.asarray(stored[str(i)]) for i, name in enumerate(checksums)}
        except RunError:
            raise
        except Exception as error:  # Orbax and tensorstore raise many kinds.
            raise UserError(f"cannot read {self.path}: {_cause(error)}") from error
        if wrong := [name for name, array in arrays.items() if _checksum(array) != checksums[name]]:
            raise UserError(f"{self.path} is damaged: {wrong[0]!r} fails its checksum")
        return arrays


class Checkpoints:
    """A run's `checkpoints` and `replay` folders."""

    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"
        self.replay_folder = run / "replay"

    def all(self) -> list[Checkpoint]:
        """Every whole checkpoint, newest first."""
        while True:
            listed = self._folders()
            found = list(filter(Checkpoint.exists, listed))
            # A live run may have finished one and deleted another while they were looked at.
            if listed == self._folders() and found == list(filter(Checkpoint.exists, listed)):
                return sorted(found, key=lambda checkpoint: -checkpoint.number)

    def best(self) -> Checkpoint | None:
        """The earliest checkpoint with the highest evaluation return."""
        returns = {checkpoint: manifest["eval_return"] for checkpoint, manifest in self._readable()}
        scored = [checkpoint for checkpoint in reversed(returns) if returns[checkpoint] is not None]
        return max(scored, key=returns.__getitem__, default=None)

    def choose(self, step: int | str | None) -> list[Checkpoint]:
        """The checkpoints that `--step` may mean, newest first."""
        everything = self.all()
        if not everything:
            raise UserError(f"{self.folder.parent} has no checkpoint yet")
        if step is None:
            return everything
        if step == "best":
            if best := self.best():
                return [best]
            raise UserError(f"{self.folder.parent} has no evaluated checkpoint yet")
        if matching := [c for c in everything if str(c.step) == str(step)]:
            return matching
        steps = ", ".join(map(str, sorted({checkpoint.step for checkpoint in everything})))
        raise UserError(f"no checkpoint at step {step}; choose from {steps} or best")

    def save_rows(self, file: chunks.File, rows: Rows) -> None:
        """Writes a part of the replay, for a later manifest to name."""
        with self._saving(self.replay_folder):
            chunks.write(self.replay_folder, file, rows)

    def save(
        self, step: int, arrays: Mapping[str, np.ndarray], manifest: Mapping[str, Json]
    ) -> None:
        """Adds a checkpoint after the newest. If that fails, the others are as they were."""
        newest = next(iter(self.all()), None)
        path = self.folder / f"{step:010d}-{newest.number + 1 if newest else 0}"
        with self._saving(path):
            # Orbax gives dots and slashes in keys a meaning, and users' keys may hold them.
            numbered = {str(index): array for index, array in enumerate(arrays.values())}
            with files.on_disk(path / "arrays", writes=True) as local:
                write = _write_in_child if jax.process_index() else _write
                write(local, numbered)
            checksums = {name: _checksum(array) for name, array in arrays.items()}
            files.write_json(path / _MANIFEST, {**manifest, "checksums": checksums})

    def prune(self, keep: int) -> None:
        """Keeps the newest `keep` and the best, and only the chunks that they need."""
        best = self.best()
        for checkpoint in self.all()[keep:]:
            if checkpoint != best:
                (checkpoint.path / _MANIFEST).unlink()
        self.remove_debris()

    def set_aside(self, checkpoint: Checkpoint) -> None:
        """Keeps a damaged checkpoint for inspection, where no later save or load will meet it."""
        target = files.unused_name(self.folder / f"damaged-{checkpoint.path.name}")
        files.move_folder(checkpoint.path, target)

    def remove_debris(self) -> None:
        """Deletes unfinished checkpoints, and chunks that no checkpoint needs."""
        for checkpoint in self._folders():
            if not checkpoint.exists():
                files.remove_own(checkpoint.path, _OWN_ENTRIES)
        needed = [chunks.entry_of(x) for _, own in self._readable() for x in own["chunks"]]
        chunks.drop_unneeded(self.replay_folder, needed)

    @contextlib.contextmanager
    def _saving(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, RunError, ValueError) as error:  # To tensorstore, a full disk is the last.
            with contextlib.suppress(OSError, RunError):
                self.remove_debris()
            raise RunError(
                f"cannot save {path}: {_cause(error)}. Earlier checkpoints are intact"
            ) from error

    def _folders(self) -> list[Checkpoint]:
        return list(map(Checkpoint, files.children_named(self.folder, _FOLDER_NAME)))

    def _readable(self) -> Iterator[tuple[Checkpoint, dict[str, Json]]]:
        for checkpoint in self.all():
            try:
                yield checkpoint, checkpoint.manifest()
            except UserError as error:
                if checkpoint.exists():
                    log.warning("Passing over a damaged checkpoint: %s", error)


def _write(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with _checkpointer() as orbax:
        orbax.save(path, arrays)


def _write_in_child(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """`_write` in a process apart: orbax silently drops the arrays of any host but the first."""
    code = f"import pickle, sys, {__name__} as m; m._write(*pickle.load(sys.stdin.buffer))"
    # A scheduler signals every process of a job, and this one has to finish the save. It inherits
    # the mask, which unlike a handler also covers its start.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    try:
        child = subprocess.run(
            [sys.executable, "-c", code],
            input=pickle.dumps((path, arrays)),
            stderr=subprocess.PIPE,
            env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if child.returncode:
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(last_line or f"its writer ended with status {child.returncode}")


@contextlib.contextmanager
def _checkpointer() -> Iterator[Any]:
    import orbax.checkpoint as ocp  # It takes seconds to import, and exports do not need it.

    _hide_repeated_errors()
    # By default it would wait for every host.
    alone = ocp.options.MultiprocessingOptions(
        primary_host=jax.process_index(), active_processes={jax.process_index()}
    )
    with _ORBAX_LOCK:
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            yield checkpointer


@functools.cache
def _hide_repeated_errors() -> None:
    """Hides the traceback that a failed save prints for each thread and array, beside its error."""
    absl = logging.getLogger("absl")
    absl.addFilter(lambda record: "_SignalingThread" not in record.getMessage())
    report = sys.unraisablehook

    def report_others(unraisable: "sys.UnraisableHookArgs") -> None:
        # The other arrays' writes end after orbax has stopped waiting for them.
        if str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    sys.unraisablehook = report_others


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.tobytes())


def _cause(error: Exception) -> str:
    """An error's cause, without the paths and source files in which tensorstore wraps it."""
    if code := re.search(r"os_error_code='([0-9]+)'", str(error)):
        return os.strerror(int(code[1]))
    return str(error).partition("\n")[0].partition(" [source locations")[0][:300]


# Writes checkpoints on a thread, while training goes on.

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
