"""The errors that are told to users without a traceback."""

import difflib
import traceback
from collections.abc import Iterable
from pathlib import Path


class UserError(Exception):
    """A mistake in the config, data or environment. The command line exits with status 2."""


class NewerFormatError(UserError):
    """A file is whole, but a later jaxwm wrote it."""


class RunError(Exception):
    """A run cannot go on, through no mistake in its input. The command line exits with status 1."""


class LostHostError(RunError):
    """Another process of the run has died, or cannot be reached."""


class Interrupted(Exception):  # noqa: N818
    """A signal stopped the run after it had saved. The command line exits with 128 + signal."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal

    def __str__(self) -> str:
        return f"stopped by signal {self.signal}"


def unknown(kind: str, name: str, valid: Iterable[str]) -> UserError:
    """The error for a misspelt name: it gives the nearest valid one, or lists them."""
    valid = sorted(valid)
    if nearest := difflib.get_close_matches(name, valid, n=1, cutoff=0.6 if len(valid) < 12 else 0):
        return UserError(f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?")
    return UserError(f"unknown {kind} {name!r}; choose from {', '.join(map(repr, valid))}")


def summarise(error: BaseException) -> str:
    """One line for an exception from users' code: its type, text and where it was raised."""
    frames = traceback.extract_tb(error.__traceback__)
    frames_in_files = [frame for frame in frames if not frame.filename.startswith("<")]
    text = f"{type(error).__name__}: {' '.join(str(error).split())}"
    if not frames_in_files or isinstance(error, ImportError | SyntaxError):
        return text
    return f"{text} ({Path(frames_in_files[-1].filename).name}:{frames_in_files[-1].lineno})"
