"""The limits on what a file may declare. Readers check them before they allocate."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from jaxwm import machine
from jaxwm.errors import UserError

# Deflate reaches 1,032 on blank frames. An HDF5 array that was never written has no bound.
MAX_EXPANSION = 10_000
# Checking and converting an array holds this many copies of it at once.
CONVERTING = 3
# The flags and indices that go with each row while it is converted.
_BYTES_PER_ROW = 64


class Declared(Protocol):
    """An array as its file's header describes it."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...


def size_of(array: Declared) -> int:
    """An array's size in bytes, as a Python integer, which cannot overflow."""
    return math.prod(array.shape) * array.dtype.itemsize


def require_plausible(source: object, key: str, array: Declared, file_bytes: int) -> None:
    """Refuses an array that a file of this size cannot hold."""
    if size_of(array) > MAX_EXPANSION * file_bytes:
        raise UserError(
            f"{source}: {key!r} declares the shape {array.shape}, or "
            f"{machine.describe_bytes(size_of(array))}, in a file of {file_bytes:,} bytes; the "
            f"limit is {MAX_EXPANSION:,} times the file's size"
        )


class Budget:
    """The memory for arrays that are held together, `copies` times each."""

    def __init__(self, copies: int = CONVERTING) -> None:
        self._copies = copies
        self._claimed = 0
        # A small container has no room for JAX, but can still inspect a dataset.
        self._room = machine.room() or machine.memory_limit() // 2

    def claim(self, source: object, arrays: Mapping[str, Declared]) -> None:
        """Refuses arrays that would not fit beside those of earlier claims."""
        if not arrays:
            return
        size = sum(map(size_of, arrays.values()))
        if self._copies > 1:
            rows = max(math.prod(array.shape[:1]) for array in arrays.values())
            size = self._copies * size + _BYTES_PER_ROW * rows
        largest = max(arrays, key=lambda key: size_of(arrays[key]))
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
