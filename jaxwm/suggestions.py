"""Finds the name that was meant."""

import difflib
import re
from collections.abc import Iterable

_MIN_LIKENESS = 0.7
_MAX_SUGGESTIONS = 4
# Comparing takes time that grows as the square of the length.
_MAX_LENGTH = 200


def nearest(name: str, valid: Iterable[str]) -> list[str]:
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
