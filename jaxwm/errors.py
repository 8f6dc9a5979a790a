"""The errors that are told to users without a traceback."""

import traceback
from collections.abc import Iterable
from pathlib import Path

from jaxwm import suggestions

_MAX_LISTED = 24
_MAX_LINE = 1000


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
    """The error for a misspelt name: it gives the nearest valid ones, or lists a few."""
    valid = sorted(valid)
    message = f"unknown {kind} {name!r}"
    if nearest := suggestions.nearest(name, valid):
        return UserError(f"{message}; did you mean {' or '.join(map(repr, nearest))}?")
    if 0 < len(valid) <= _MAX_LISTED:
        return UserError(f"{message}; choose from {', '.join(map(repr, valid))}")
    return UserError(message)


def summarise(error: BaseException) -> str:
    """One line for an exception from users' code: its type, text and where it was raised.

    A bare `assert` has no text, so the line of code stands in.
    """
    frames = traceback.extract_tb(error.__traceback__)
    last = next((x for x in reversed(frames) if not x.filename.startswith("<")), None)
    said = " ".join(str(traceback.TracebackException.from_exception(error)).split())
    if not said and last and last.line:
        said = f"at `{last.line}`"
    text = f"{type(error).__name__}: {said[:_MAX_LINE]}"
    if not last or isinstance(error, ImportError | SyntaxError):
        return text
    return f"{text} ({Path(last.filename).name}:{last.lineno})"
