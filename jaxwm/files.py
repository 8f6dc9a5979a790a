"""Writes files so that a crash leaves the old version or the new, and reads versioned JSON.

A path may be in a bucket, where an object appears whole but cannot be appended to or renamed.
"""

import contextlib
import io
import json
import os
import re
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, cast

from jaxwm.aliases import Json
from jaxwm.errors import NewerFormatError, RunError, UserError

# One number covers run folders, exports and datasets. docs/formats.md says when it must rise.
FORMAT_VERSION = 2


def as_path(text: str | os.PathLike[str]) -> Path:
    """A local path, or one in a bucket, which has most of the same methods."""
    scheme = re.match(r"(gs):/+|(\w+)://", text := os.fspath(text))  # `Path` drops one slash.
    if "\0" in text:
        raise UserError(f"{text!r} is not a path")
    if not scheme:
        return Path(os.path.expanduser(text))
    if not scheme[1] or scheme.end() == len(text):
        raise UserError(f"{text} is neither a local path nor of the form gs://BUCKET/PATH")
    import fsspec.config
    from etils import epath

    # Other hosts write there too.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return cast(Path, epath.Path(f"gs://{text[scheme.end() :]}"))


def place_of(text: str | os.PathLike[str]) -> str:
    """The one spelling of all the paths that name a place."""
    path = as_path(text)
    return os.path.realpath(path) if is_local(path) else str(path)


def is_local(path: Path) -> bool:
    """Whether it is on a file system, and not in a bucket."""
    return isinstance(path, Path)


@contextlib.contextmanager
def replacing(path: Path, is_private: bool = False) -> Iterator[IO[bytes]]:
    """Opens a file that takes the place of `path` once it is whole on disk.

    Only its owner can read a private one, unless it is in a bucket.
    """
    if not is_local(path):
        yield (buffer := io.BytesIO())
        with reaching(path):
            path.write_bytes(buffer.getvalue())
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        partial.touch(0o600 if is_private else 0o666)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes, is_private: bool = False) -> None:
    """Writes a whole file, or leaves it as it was."""
    with replacing(path, is_private) as file:
        file.write(content)


def write_json(path: Path, content: Mapping[str, Json], is_private: bool = False) -> None:
    """Writes `content`, stamped with the format version."""
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2)
    write_bytes(path, text.encode(), is_private)


def read_json(path: Path) -> dict[str, Json]:
    """Reads what `write_json` wrote, and refuses a newer format."""
    try:
        with reaching(path):
            text = path.read_bytes()
        content = json.loads(text)
        is_newer = content["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {type(error).__name__}: {error}") from error
    if is_newer:
        raise NewerFormatError(
            f"{path} has format version {content['format_version']}, and this jaxwm reads up to "
            f"{FORMAT_VERSION}; upgrade jaxwm"
        )
    return content


@contextlib.contextmanager
def reaching(path: Path) -> Iterator[None]:
    """Turns the many errors of a bucket's driver into `RunError`: none means a damaged file."""
    try:
        yield
    except Exception as error:
        if is_local(path) or isinstance(error, FileNotFoundError):
            raise
        raise RunError(f"cannot reach {path}: {error}") from error


def is_bucket_failure(error: Exception) -> bool:
    """Whether a bucket's driver raised it, as it may at any look at a path, in many kinds."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__package__") == "fsspec" for frame, _ in frames)


def by_number(path: Path) -> list[int | str]:
    """A sort key under which `episode_2` comes before `episode_10`."""
    return [int(x) if i % 2 else x for i, x in enumerate(re.split(r"([0-9]+)", path.name))]
