"""Writes files and folders whole or not at all, on a disk or in a bucket.

In a bucket, an object appears whole but cannot be appended to or renamed. jaxwm deletes or replaces
only what it wrote: a new folder must be empty, and in an old one entries go by their exact names.
"""

import contextlib
import io
import itertools
import json
import os
import re
import shutil
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, cast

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


# Lists, makes, moves and removes folders, on a disk or in a bucket.

# Starts the name of a scratch folder. One that a kill has left behind is in nobody's way.
_SCRATCH = ".jaxwm-partial-"


def children(folder: Path) -> list[Path]:
    """What a folder holds, by name. Nothing, if there is no such folder."""
    try:
        with reaching(folder):
            found = sorted(set(folder.iterdir())) if folder.is_dir() else []
            # A bucket that has a `folder/` placeholder lists the folder as its own child.
            return [path for path in found if path.name != folder.name or path.exists()]
    except FileNotFoundError:
        return []


def children_named(folder: Path, pattern: str) -> list[Path]:
    """The children whose whole names match a regular expression."""
    return [path for path in children(folder) if re.fullmatch(pattern, path.name)]


def unused_name(path: Path) -> Path:
    """`path`, or if that exists the first of `<stem>-2`, `<stem>-3` and so on that does not."""
    numbered = (path.with_name(f"{path.stem}-{n}{path.suffix}") for n in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not name.exists())


def remove_own(folder: Path, pattern: str) -> None:
    """Removes the children that match `pattern`, and then the folder if nothing else is in it."""
    for path in children_named(folder, pattern):
        _remove(path)
    if folder.is_dir() and not children(folder):
        _remove(folder)


def require_empty(folder: Path) -> None:
    """Refuses to write a new folder over anything that exists."""
    is_file = folder.exists() and not folder.is_dir()
    if is_file or any(not path.name.startswith(_SCRATCH) for path in children(folder)):
        raise UserError(f"{folder} already exists and is not an empty folder; choose another")


@contextlib.contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A local folder that becomes `out` if the block ends well, and otherwise leaves no trace."""
    require_empty(out)
    place = None
    if is_local(out):
        # An empty folder may be a mount or the current one, and so has to stay where it is.
        place = out if out.exists() else out.parent
        place.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=place) as scratch:
        partial = Path(scratch) / "whole"
        partial.mkdir()
        yield partial
        require_empty(out)
        move_folder(partial, out)


@contextlib.contextmanager
def staged_together(*outs: Path | None) -> Iterator[list[Path | None]]:
    """`staged` for each folder that is given. One may lie inside another."""
    places = {out: Path(place_of(out)) for out in outs if out}
    partials: dict[Path, Path] = {}
    with contextlib.ExitStack() as stack:
        for out, place in sorted(places.items(), key=lambda item: len(item[1].parts)):
            outer = next((x for x in partials if place.is_relative_to(x)), None)
            inside = outer and partials[outer] / place.relative_to(outer)
            partials[place] = inside or stack.enter_context(staged(out))
        yield [out and partials[places[out]] for out in outs]


def move_folder(source: Path, target: Path) -> None:
    """Moves a folder. Where that takes several steps, its JSON files arrive last."""
    if not (is_local(source) and is_local(target)):
        _copy(source, target)
        _remove(source)
    elif target.exists():
        for path in _json_last(source):
            path.replace(target / path.name)
        source.rmdir()
    else:
        source.replace(target)


@contextlib.contextmanager
def on_disk(folder: Path, writes: bool) -> Iterator[Path]:
    """A local stand-in for a folder that is either written or read."""
    if is_local(folder):
        yield folder.resolve()
        return
    with tempfile.TemporaryDirectory() as scratch:
        local = Path(scratch) / folder.name
        if not writes:
            _copy(folder, local)
        yield local
        if writes:
            _copy(local, folder)


def _json_last(folder: Path) -> list[Path]:
    """The children, JSON files last: readers take those as the sign that the others are whole."""
    return sorted(children(folder), key=lambda path: path.suffix == ".json")


def _copy(source: Path, target: Path) -> None:
    for path in _json_last(source):
        with reaching(path):
            content = None if path.is_dir() else path.read_bytes()
        if content is None:
            _copy(path, target / path.name)
        else:
            write_bytes(target / path.name, content)


def _remove(path: Path) -> None:
    if not path.is_dir() or (is_local(path) and path.is_symlink()):
        path.unlink(missing_ok=True)
    elif is_local(path):
        shutil.rmtree(path)
    else:
        cast(Any, path).rmtree()
