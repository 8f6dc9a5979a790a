"""Lists, makes, moves and removes folders, on a disk or in a bucket.

jaxwm deletes or replaces only what it wrote. So a new folder must be empty, and in an old one it
removes entries by their exact names, and never a folder as a whole.
"""

import contextlib
import itertools
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from jaxwm import files
from jaxwm.errors import UserError

# Starts the name of a scratch folder. One that a kill has left behind is in nobody's way.
_SCRATCH = ".jaxwm-partial-"


def children(folder: Path) -> list[Path]:
    """What a folder holds, by name. Nothing, if there is no such folder."""
    try:
        with files.reaching(folder):
            found = sorted(set(folder.iterdir())) if folder.is_dir() else []
            # A bucket that has a `folder/` placeholder lists the folder as its own child.
            return [path for path in found if path.name != folder.name or path.exists()]
    except FileNotFoundError:
        return []


def named(folder: Path, pattern: str) -> list[Path]:
    """The children whose whole names match a regular expression."""
    return [path for path in children(folder) if re.fullmatch(pattern, path.name)]


def unused_name(path: Path) -> Path:
    """`path`, or if that exists the first of `<stem>-2`, `<stem>-3` and so on that does not."""
    numbered = (path.with_name(f"{path.stem}-{n}{path.suffix}") for n in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not name.exists())


def remove_own(folder: Path, pattern: str) -> None:
    """Removes the children that match `pattern`, and then the folder if nothing else is in it."""
    for path in named(folder, pattern):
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
    if files.is_local(out):
        # An empty folder may be a mount or the current one, and so has to stay where it is.
        place = out if out.exists() else out.parent
        place.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=place) as scratch:
        partial = Path(scratch) / "whole"
        partial.mkdir()
        yield partial
        require_empty(out)
        move(partial, out)


@contextlib.contextmanager
def staged_together(*outs: Path | None) -> Iterator[list[Path | None]]:
    """`staged` for each folder that is given. One may lie inside another."""
    places = {out: Path(files.place_of(out)) for out in outs if out}
    partials: dict[Path, Path] = {}
    with contextlib.ExitStack() as stack:
        for out, place in sorted(places.items(), key=lambda item: len(item[1].parts)):
            outer = next((x for x in partials if place.is_relative_to(x)), None)
            inside = outer and partials[outer] / place.relative_to(outer)
            partials[place] = inside or stack.enter_context(staged(out))
        yield [out and partials[places[out]] for out in outs]


def move(source: Path, target: Path) -> None:
    """Moves a folder. Where that takes several steps, its JSON files arrive last."""
    if not (files.is_local(source) and files.is_local(target)):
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
    if files.is_local(folder):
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
        with files.reaching(path):
            content = None if path.is_dir() else path.read_bytes()
        if content is None:
            _copy(path, target / path.name)
        else:
            files.write_bytes(target / path.name, content)


def _remove(path: Path) -> None:
    if not path.is_dir() or (files.is_local(path) and path.is_symlink()):
        path.unlink(missing_ok=True)
    elif files.is_local(path):
        shutil.rmtree(path)
    else:
        cast(Any, path).rmtree()
