"""Writes files so that a crash leaves the old version or the new, and reads versioned JSON."""

import contextlib
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxwm.errors import NewerFormatError, UserError

# One number covers run folders, exports and datasets. docs/formats.md says when it must rise.
FORMAT_VERSION = 1


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file that takes the place of `path` once it is whole on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Writes `content`, stamped with the format version."""
    with replacing(path) as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2).encode())


def read_json(path: Path) -> dict[str, Any]:
    """Reads what `write_json` wrote, and refuses a newer format."""
    try:
        content = json.loads(path.read_bytes())
        is_newer = content["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"cannot read {path}: {type(error).__name__}: {error}") from error
    if is_newer:
        raise NewerFormatError(
            f"{path} has format version {content['format_version']}, and this jaxwm reads up to "
            f"{FORMAT_VERSION}; upgrade jaxwm"
        )
    return content


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Writes an npz archive. Its checksums let `read_arrays` notice damage."""
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Reads a whole npz archive, with pickles refused."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"cannot read {path}: {error}") from error


def by_number(path: Path) -> list[Any]:
    """A sort key under which `episode_2` comes before `episode_10`."""
    return [int(x) if i % 2 else x for i, x in enumerate(re.split(r"([0-9]+)", path.name))]


def require_empty(folder: Path) -> None:
    """Refuses to write a new folder over anything that exists."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is not an empty folder; choose another")
