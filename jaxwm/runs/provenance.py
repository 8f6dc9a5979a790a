"""Records the libraries and the code that made a run, and says when they have changed."""

import contextlib
import importlib.metadata
import logging
import os
import platform
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from jaxwm import files
from jaxwm.aliases import Json
from jaxwm.imports import Reference, make_importable
from jaxwm.runs import own_code
from jaxwm.runs.config import Config

log = logging.getLogger(__name__)

# The part of `config.json` that this module writes. `earlier` has the others' former values.
KEYS = ("versions", "git_commit", "agent_code", "config_code", "env_code", "earlier")
_CODE_FOLDER = "code"
_PACKAGES = (
    "jaxwm", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "gymnasium",
    "dm_control", "mujoco",
)  # fmt: skip


def versions() -> dict[str, str]:
    """The versions of Python and of the packages that decide a run's numbers."""
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def record(config: Config, stored: Mapping[str, Json], step: int) -> dict[str, Json]:
    """The values of `KEYS` for a run that goes on from `step`, with a warning if they differ."""
    now: dict[str, Json] = {
        "versions": versions(),
        "git_commit": _git_commit(),
        "agent_code": sorted(own_code.of_class(type(config.agent))),
        "config_code": sorted(config.source.code),
        "env_code": _environment_code(config),
    }
    before = {key: stored[key] for key in now if key in stored}
    earlier = list(stored.get("earlier", ()))
    if any(before[key] != now[key] for key in before):
        earlier.append({"until_step": step, **before})
    code = [[*own.get("agent_code", ()), *own.get("config_code", ())] for own in (before, now)]
    edited = [f"{name} was edited" for name in own_code.changed_files(*code)]
    if changes := edited + _changed_versions(stored):
        log.warning(
            "Since step %d, %s. The run may go on otherwise than it would have. Its config.json "
            "records both.",
            *(step, ", and ".join(changes)),
        )
    return now | {"earlier": earlier}


def keep_code(folder: Path, config: Config) -> None:
    """Copies the user's config and agent into a run, under names that no edit will reuse."""
    for name, file in (own_code.of_class(type(config.agent)) | config.source.code).items():
        path = folder / _CODE_FOLDER / name
        # An original may also be shielded by its folder, so every copy is private.
        if not path.exists() and (files.is_local(folder) or not file.is_private):
            files.write_bytes(path, file.text, is_private=True)


def edited_environment(stored: Mapping[str, Json], config: Config) -> list[str]:
    """The files in which the environment's code differs from that of a stored run."""
    before = stored.get("env_code", {})
    return sorted(x for x, now in _environment_code(config).items() if before.get(x, now) != now)


def _environment_code(config: Config) -> dict[str, str]:
    if ":" in config.env.name:
        make_importable(os.getcwd())
    return own_code.of_environment(config.env.name)


def warn_of_edited_agent(folder: Path, stored: Mapping[str, Json], config: Config) -> None:
    """Warns if the agent's code has changed since training. The weights' shapes rarely show it."""
    now = own_code.of_class(type(config.agent))
    if edited := own_code.changed_files(stored.get("agent_code", ()), now):
        log.warning(
            "The agent's code differs from that which trained %s, so it may act differently: %s. "
            "The run folder has the original in %s/.",
            *(folder, ", ".join(edited), _CODE_FOLDER),
        )


def warn_of_other_versions(folder: Path, stored: Mapping[str, Json]) -> None:
    """Warns if a package has changed since training, as that may give other numbers."""
    if changes := _changed_versions(stored):
        log.warning("Since %s was trained, %s. Scores may differ.", folder, ", and ".join(changes))


def warn_if_unloadable(config: Config) -> None:
    """Warns if another process could not import the agent's class or the environment by name."""
    if isinstance(config.env.name, Reference):
        log.warning(
            "No module offers the environment's function by name, so evaluating this run will need "
            "env.name again. Define it at the top level of a module to spare that."
        )
    kind = type(config.agent)
    is_named = getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is not None
    if kind.__module__ == "__main__" or not is_named:
        log.warning(
            "%s is defined in a script, a notebook or a function, so `jaxwm evaluate`, `jaxwm "
            "export` and other programs will not be able to load this run. Define it at the top "
            "level of a module or a config file.",
            kind.__name__,
        )


def _changed_versions(stored: Mapping[str, Json]) -> list[str]:
    before = stored.get("versions", {})
    return [
        f"{name} went from {before[name]} to {version}"
        for name, version in versions().items()
        if before.get(name, version) != version
    ]


def _git_commit() -> str | None:
    """The commit of the current folder, which holds either a clone or the user's own code."""
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except FileNotFoundError:
        return None
