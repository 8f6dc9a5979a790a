"""A run folder's name, lock and `config.json`."""

import contextlib
import dataclasses
import fnmatch
import importlib.metadata
import platform
import re
import subprocess
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from jaxwm import files, settings
from jaxwm.envs.spec import Spec
from jaxwm.errors import RunError, UserError
from jaxwm.reporting import metrics
from jaxwm.training.config import Config

CONFIG_FILE = "config.json"
# The dataset that a run collected for itself, and the run whose policy collected it.
DATASET, BEHAVIOUR = "dataset", "behaviour"
_LOCK_FILE = ".lock"
_REWRITTEN_FILES = (metrics.FILE_NAME, "report.html")
_PACKAGES = (
    "jaxwm", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "gymnasium",
    "dm_control", "mujoco",
)  # fmt: skip

# These leave what is stored true, so they may change when a run is resumed.
_FREE_KEYS = (
    "name", "steps", "updates", "log_every", "eval_every", "checkpoint_every", "keep_checkpoints",
    "device", "evaluation.*", "report.*", "quick_compile", "env.workers", "env.timeout",
    "env.repeatable", "agent.*.convolution", "*optimiser.learning_rate", "*optimiser.decay*",
    "*optimiser.final_fraction", "*optimiser.clip", "replay.on_device",
)  # fmt: skip


def default_folder(config: Config) -> Path:
    """`runs/<config>-<variant>-<env>-seed<seed>`: the same command finds the same folder."""
    name = f"{config.name or 'run'}-{config.env.name}-seed{config.seed}"
    return Path("runs") / re.sub(r"[^\w.-]+", "-", name)


def versions() -> dict[str, str]:
    """Of Python and of the packages that decide a run's numbers."""
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def write_description(path: Path, config: Config, spec: Spec, **details: object) -> None:
    """Writes all that is needed to build the agent again."""
    origin = {"versions": versions(), "git_commit": _git_commit(), **details}
    files.write_json(path, {**config.to_json(), "spec": dataclasses.asdict(spec), **origin})


def read_description(path: Path) -> tuple[Config, Spec]:
    """The inverse of `write_description`."""
    content = files.read_json(path)
    try:
        return Config.from_json(content), Spec.from_json(content["spec"])
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is incomplete: {error}") from error


def require_resumable(folder: Path, config: Config, spec: Spec | None = None) -> None:
    """Refuses a folder that holds anything but an earlier part of this run. Writes nothing."""
    if not (folder / CONFIG_FILE).exists():
        # Loose files, such as a scheduler's log, are harmless unless the run would replace them.
        at_risk = [p for p in folder.glob("*") if p.is_dir() or p.name in _REWRITTEN_FILES]
        if folder.is_file() or any(path.name != "lost+found" for path in at_risk):
            raise UserError(f"{folder} holds something else; choose another --workdir")
        return
    stored, stored_spec = read_description(folder / CONFIG_FILE)
    has_checkpoint = any(folder.glob("checkpoints/*/manifest.json"))
    if not has_checkpoint:
        if _has_saved(folder, stored):
            raise UserError(
                f"{folder} has results but its checkpoints are gone; delete it to start again, or "
                "choose another --workdir"
            )
        if not any((folder / name).exists() for name in (DATASET, BEHAVIOUR)):
            return
    old, new = settings.flatten(stored), settings.flatten(config)
    if old.keys() != new.keys() or type(stored.agent).__name__ != type(config.agent).__name__:
        raise UserError(f"{folder} holds a run of another agent; choose another --workdir")
    changes = [
        f"{key} was {old[key]!r} and is now {new[key]!r}"
        for key in new
        if old[key] != new[key] and not any(fnmatch.fnmatch(key, free) for free in _FREE_KEYS)
        # Before its first checkpoint, only the data that a run has collected ties it down.
        if has_checkpoint or key.startswith(("env.", "dataset.", "seed"))
    ]
    if changes:
        raise UserError(f"cannot resume {folder}: {'; '.join(changes)}. Choose another --workdir")
    if spec is not None:
        spec.require_same(stored_spec, f"the run in {folder}")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Creates the folder and keeps other writers out. The lock dies with its process."""
    if not files.is_local(folder):
        yield
        return
    lock = filelock.FileLock(folder / _LOCK_FILE, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"another process is training in {folder}") from None
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def take_over(folder: Path) -> Callable[[], None]:
    """A bucket has no locks, so its newest writer wins. Returns a check that this one still is."""
    if files.is_local(folder):
        return lambda: None
    (folder / _LOCK_FILE).write_text(token := uuid.uuid4().hex)

    def require_newest() -> None:
        if (folder / _LOCK_FILE).read_text() != token:
            raise RunError(f"another process has taken over {folder}, so this one stops")

    return require_newest


def require_reachable(folder: Path) -> None:
    """Turns a bucket's many errors, of names and of credentials, into one."""
    try:
        (folder / CONFIG_FILE).exists()
    except Exception as error:
        raise UserError(f"cannot reach {folder}: {error}") from error


def require_shared(folder: Path) -> None:
    """Checks that this host sees what the leader has just written."""
    # Listing the folder makes a network file system look again.
    if CONFIG_FILE not in (path.name for path in folder.glob("*.json")):
        raise UserError(f"{folder} is not shared by all hosts; use a gs:// bucket or a shared disk")


def _has_saved(folder: Path, config: Config) -> bool:
    """Whether the metrics go on beyond the step at which the first save fell due."""
    rows = metrics.read_metrics(folder) if (folder / metrics.FILE_NAME).exists() else []
    first_due = min(config.checkpoint_every, config.eval_every)
    steps = {row["env_steps" if config.steps else "updates"] for row in rows}
    return len({step for step in steps if step >= first_due}) > 1


def _git_commit() -> str | None:
    """Of the current folder, which holds either a clone or the user's own code."""
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except FileNotFoundError:
        return None
