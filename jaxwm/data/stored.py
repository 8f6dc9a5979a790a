"""Arrays in npz, npy and HDF5 files, whose declared sizes are checked before any is allocated."""

import contextlib
import dataclasses
import functools
import io
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Self

import h5py
import numpy as np

from jaxwm import files, machine
from jaxwm.aliases import Array
from jaxwm.data.frames import shrunk
from jaxwm.errors import RunError, UserError

# Deflate reaches 1,032 on blank frames. An HDF5 array that was never written has no bound.
_MAX_EXPANSION = 10_000
# Checking and converting an array holds this many copies of it at once.
_COPIES_TO_CONVERT = 3
# The flags and indices that go with each row while it is converted.
_BYTES_PER_ROW = 64
_BYTES_PER_PIECE = 2**24


@dataclasses.dataclass(frozen=True)
class Stored:
    """An array whose values have not been read yet."""

    shape: tuple[int, ...]
    dtype: np.dtype
    values: Callable[[], np.ndarray | h5py.Dataset]
    file_bytes: int | None = None  # The size of the file, if the values have to be in it.
    pieces: Callable[[], Iterator[np.ndarray]] | None = None  # Its rows, a few at a time.

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        """An array that is in memory already, or mapped into it."""
        return cls(array.shape, array.dtype, lambda: array)

    @property
    def nbytes(self) -> int:
        """The array's size in bytes, as a Python integer, which cannot overflow."""
        return math.prod(self.shape) * self.dtype.itemsize


class MemoryBudget:
    """The memory for arrays that are held together, `copies` times each."""

    def __init__(self, copies: int = _COPIES_TO_CONVERT) -> None:
        self._copies = copies
        self._claimed = 0
        # A small container has no room for JAX, but can still inspect a dataset.
        self._room = machine.room() or machine.memory_limit() // 2

    def claim(self, source: object, arrays: Mapping[str, Stored]) -> None:
        """Refuses arrays that would not fit beside those of earlier claims."""
        if not arrays:
            return
        size = sum(array.nbytes for array in arrays.values())
        if self._copies > 1:
            rows = max(math.prod(array.shape[:1]) for array in arrays.values())
            size = self._copies * size + _BYTES_PER_ROW * rows
        largest = max(arrays, key=lambda key: arrays[key].nbytes)
        self._take(size, f"{source}: {largest!r} has the shape {arrays[largest].shape}")

    def claim_file(self, path: Path) -> None:
        """Refuses a file that is parsed whole, and would not fit."""
        size = path.stat().st_size
        self._take(self._copies * size, f"{path} has {machine.describe_bytes(size)}")

    def _take(self, size: int, cause: str) -> None:
        self._claimed += size
        if self._claimed > self._room:
            raise UserError(
                f"{cause}, so reading needs {machine.describe_bytes(self._claimed)} of memory; the "
                f"limit here is {machine.describe_bytes(self._room)}"
            )


def read(
    source: object,
    arrays: Mapping[str, Stored],
    span: slice | None = None,
    budget: MemoryBudget | None = None,
) -> dict[str, np.ndarray]:
    """The values of `arrays`, or the rows in `span`. Nothing is read unless all of it fits."""
    require_within_limits(source, arrays, span, budget)
    values = {}
    for key, array in arrays.items():
        with reading(f"{key!r} of {source}"):
            values[key] = np.asarray(array.values()[span or ()])
    return values


def read_shrunk(source: object, key: str, frames: Stored, side: int) -> np.ndarray:
    """The `frames` of an npz file as [N, side, side, C]. Only a few are ever held at full size."""
    small = dataclasses.replace(frames, shape=(frames.shape[0], side, side, frames.shape[3]))
    require_within_limits(source, {key: frames}, slice(0, 1))
    MemoryBudget(copies=2).claim(source, {key: small})
    assert frames.pieces
    with reading(f"{key!r} of {source}"):
        return np.concatenate([shrunk(piece, side) for piece in frames.pieces()])


def require_within_limits(
    source: object,
    arrays: Mapping[str, Stored],
    span: slice | None = None,
    budget: MemoryBudget | None = None,
) -> None:
    """Refuses arrays that their file or the memory could not hold, from their shapes alone."""
    for key, array in arrays.items():
        if array.file_bytes is not None and array.nbytes > _MAX_EXPANSION * array.file_bytes:
            raise UserError(
                f"{source}: {key!r} declares the shape {array.shape}, or "
                f"{machine.describe_bytes(array.nbytes)}, in a file of {array.file_bytes:,} bytes; "
                f"the limit is {_MAX_EXPANSION:,} times the file's size"
            )
    if span:
        rows = span.stop - span.start
        arrays = {k: dataclasses.replace(x, shape=(rows, *x.shape[1:])) for k, x in arrays.items()}
    (budget or MemoryBudget()).claim(source, arrays)


@contextlib.contextmanager
def reading(source: object) -> Iterator[None]:
    """Names the source of an error. On damaged bytes, parsers raise nearly every kind."""
    try:
        yield
    except (UserError, RunError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise UserError(f"cannot read {source}: {cause}") from error


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes an archive whole or not at all. Its checksums let readers notice damage."""
    with files.replacing(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """A whole archive, whose arrays are used as they are."""
    with npz(path) as arrays:
        return read(path, arrays, budget=MemoryBudget(copies=1))


@contextlib.contextmanager
def npz(path: Path) -> Iterator[dict[str, Stored]]:
    """The arrays of an archive. Those that hold pickles are listed, but cannot be read."""
    with contextlib.ExitStack() as stack:
        with reading(path):
            with files.reaching(path):
                file = path.open("rb") if files.is_local(path) else io.BytesIO(path.read_bytes())
            size = stack.enter_context(file).seek(0, io.SEEK_END)
            archive = zipfile.ZipFile(file)
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            arrays = {name.removesuffix(".npy"): _member(archive, name, size) for name in names}
        yield arrays


def npy(path: Path) -> Stored:
    """The array of an npy file. Mapping it fails if the file is shorter than its header says."""
    with reading(path):
        return Stored.of(np.lib.format.open_memmap(path, "c"))  # Writes stay in memory.


def open_hdf5(path: Path) -> h5py.File:
    """Opens an HDF5 file to read, without a lock, which network file systems often lack."""
    with reading(path):
        # Each open array has a cache of this size, and rows are read once, in order.
        return h5py.File(path, "r", locking=False, rdcc_nbytes=2**20)


def hdf5(source: object, group: h5py.Group, name: str = ".") -> dict[str, Stored]:
    """The arrays at any depth under `name` in a group, by their paths from there."""
    with reading(source):
        return dict(_datasets(group[name], ""))


def _member(archive: zipfile.ZipFile, name: str, file_bytes: int) -> Stored:
    with archive.open(name) as member:
        if np.lib.format.read_magic(member) == (1, 0):
            shape, is_transposed, dtype = np.lib.format.read_array_header_1_0(member)
        else:
            shape, is_transposed, dtype = np.lib.format.read_array_header_2_0(member)
        start = member.tell()
    if min(shape, default=0) < 0:
        raise ValueError(f"{name} declares the shape {shape}")

    def pieces() -> Iterator[np.ndarray]:
        row = math.prod(shape[1:]) * dtype.itemsize
        with archive.open(name) as member:
            member.read(start)
            while content := member.read(row * max(_BYTES_PER_PIECE // row, 1)):
                yield np.frombuffer(content, dtype).reshape(-1, *shape[1:])

    values = functools.partial(_member_values, archive, name)
    return Stored(shape, dtype, values, file_bytes, None if is_transposed else pieces)


def _member_values(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # The checksum is compared only at the end.
            raise ValueError("it holds more than its header declares")
    return array


def _datasets(group: h5py.Group, prefix: str) -> Iterator[tuple[str, Stored]]:
    for name, child in group.items():
        if isinstance(child, h5py.Group):
            yield from _datasets(child, f"{prefix}{name}/")
        elif isinstance(child, h5py.Dataset):
            yield f"{prefix}{name}", _dataset(child)


def _dataset(dataset: h5py.Dataset) -> Stored:
    is_elsewhere = dataset.is_virtual or dataset.external
    file_bytes = None if is_elsewhere else h5py.h5i.get_file_id(dataset.id).get_filesize()
    return Stored(dataset.shape or (), dataset.dtype, lambda: dataset, file_bytes)
