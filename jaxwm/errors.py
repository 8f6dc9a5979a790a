"""The errors that are told to users without a traceback, and the names that they suggest."""

import difflib
import re
import traceback
from collections.abc import Iterable
from pathlib import Path

_MIN_LIKENESS = 0.7
_MAX_SUGGESTIONS = 4
# Comparing takes time that grows as the square of the length.
_MAX_LENGTH = 200


def nearest_names(name: str, valid: Iterable[str]) -> list[str]:
    """The few valid names that `name` may stand for, or none if nothing is near.

    Case and separators do not count. A name may lack its leading parts or its version, as
    `walker_walk` does for `dmc/walker-walk`, and may be initials, as `lr` is for `learning_rate`.
    """
    name = name[:_MAX_LENGTH]
    scores = {x: _likeness(name, x) for x in sorted(valid)}
    best = max(scores.values(), default=(0.0, 0.0))
    if best[0] < _MIN_LIKENESS:
        return []
    return [x for x, score in scores.items() if score == best][:_MAX_SUGGESTIONS]


def _likeness(name: str, candidate: str) -> tuple[float, float]:
    """How alike the last parts are, and then what leads up to them, which settles a tie."""
    if _plain(name) == _plain(candidate):
        return 2.0, 0.0
    start, last = map(_plain, _split(name))
    own_start, own_last = _split(candidate)
    words = re.findall(r"[^\W_]+", own_last.casefold())
    short_forms = [re.sub(r"-v[0-9]+$", "", own_last), "".join(word[0] for word in words)]
    is_short_form = len(last) > 1 and last in map(_plain, short_forms)
    score = max(_ratio(last, _plain(own_last)), 0.99 if is_short_form else 0.0)
    return score, _ratio(start, _plain(own_start))


def _split(name: str) -> tuple[str, str]:
    *leading, last = re.split(r"[./:]", name.removesuffix(".py"))
    return "".join(leading), last


def _ratio(first: str, second: str) -> float:
    if not first:
        return 0.0
    likeness = difflib.SequenceMatcher(None, first, second).ratio()
    # Letters that were swapped cost a short name too much otherwise.
    return max(likeness, _MIN_LIKENESS) if sorted(first) == sorted(second) else likeness


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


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
    if nearest := nearest_names(name, valid):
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
