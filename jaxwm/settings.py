"""Trees of frozen dataclasses, read and changed by dotted key, and the rules of their fields.

A field declares its rules in `Annotated`. A rule on a section holds for all its keys.
"""

import ast
import contextlib
import dataclasses
import enum
import fnmatch
import functools
import json
import math
import numbers
import operator
import re
import sys
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from jaxwm.aliases import Settings
from jaxwm.errors import UserError, unknown

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Range:
    """Inclusive limits of a number, or of a tuple's length, for use in `Annotated`."""

    low: float
    high: float = math.inf


@dataclasses.dataclass(frozen=True)
class Convert:
    """A function that a value goes through before its type is checked, for use in `Annotated`."""

    function: Callable[[Any], object]


# docs/limits.md lists these limits. Each is far above real use.
# Steps and other counts that only the host keeps.
Count = Annotated[int, Range(1, 10**18)]
Natural = Annotated[int, Range(0, 10**18)]
# Counts of updates, which a compiled program holds in 32 bits.
Updates = Annotated[int, Range(0, 2 * 10**9)]
Period = Annotated[int, Range(1, 2 * 10**9)]
# Rows, candidates or episodes that are handled at once.
Batch = Annotated[int, Range(1, 10**6)]
# Units or channels of a layer.
Width = Annotated[int, Range(1, 2**16)]
Layers = Annotated[tuple[Width, ...], Range(0, 100)]
# Steps, frames or networks, each of which lengthens a compiled program.
Several = Annotated[int, Range(1, 1000)]
NoneOrSeveral = Annotated[int, Range(0, 1000)]
Environments = Annotated[int, Range(1, 2**16)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def flatten(config: object) -> Settings:
    """Every setting, by dotted key."""
    return {
        prefix + name: value
        for prefix, section in sections(config)
        for name, value in _fields(section).items()
        if not dataclasses.is_dataclass(value)
    }


def sections(config: object, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """`config` and each dataclass inside it, with the prefix of its keys."""
    yield prefix, config
    for name, value in _fields(config).items():
        if dataclasses.is_dataclass(value):
            yield from sections(value, f"{prefix}{name}.")


def override(config: T, changes: Mapping[str, object]) -> T:
    """A copy with `changes` applied. Text is parsed as the type that its key declares."""
    current = flatten(config)
    for key, value in changes.items():
        parent, _, entry = key.rpartition(".")
        if isinstance(current.get(parent), dict):
            entries = operator.attrgetter(parent)(config)
            key = parent
            value = {**entries, entry: _literal(value)}
        if key not in current:
            if inside := [name for name in current if name.startswith(f"{key}.")]:
                raise UserError(f"config key {key!r} is a section; set one of {', '.join(inside)}")
            raise unknown("config key", key, current)
        config = _replace(config, key.split("."), value, key)
    return config


def checked(config: T) -> T:
    """`config`, once every type and range holds and every section's own `check` has passed."""
    config = override(config, flatten(config))
    for _, section in sections(config):
        if hasattr(section, "check"):
            section.check()
    return config


def _fields(section: Any) -> dict[str, object]:
    fields = dataclasses.fields(section)
    return {field.name: getattr(section, field.name) for field in fields if field.compare}


def _replace(section: Any, path: list[str], value: object, key: str) -> Any:
    name, *rest = path
    if rest:
        value = _replace(getattr(section, name), rest, value, key)
    else:
        kind: type = type(section)
        value = _convert(value, type_hints(kind)[name], key)
    return dataclasses.replace(section, **{name: value})


@functools.cache
def type_hints(kind: type) -> dict[str, Any]:
    """The declared type of each field of a dataclass, with its annotations."""
    return typing.get_type_hints(kind, include_extras=True)


def _literal(value: object) -> Any:
    """Text as the Python or JSON value that it spells, if it spells one."""
    if not isinstance(value, str):
        return value
    if value.strip().lower() in _WORDS:
        return _WORDS[value.strip().lower()]
    for parse in (ast.literal_eval, json.loads):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return parse(value.strip())
    return value


def _convert(value: object, hint: Any, key: str) -> object:
    """`value` as the type that `hint` declares, or else a `UserError` that names `key`."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        if types.NoneType in arguments and _literal(value) is None:
            return None
        *first, last = (option for option in arguments if option is not types.NoneType)
        for option in first:
            with contextlib.suppress(UserError):
                return _convert(value, option, key)
        return _convert(value, last, key)
    if origin is Annotated:
        for note in arguments[1:]:
            value = note.function(value) if isinstance(note, Convert) else value
        converted = _convert(value, arguments[0], key)
        for limits in (note for note in arguments[1:] if isinstance(note, Range)):
            _require_within(limits, converted, key)
        return converted
    if origin is Literal:
        if value not in arguments:
            raise unknown(key, str(value), arguments)
        return value
    if origin in (tuple, list, Sequence):
        if isinstance(value, str):
            # Brackets around the whole list are dropped, and those of a pattern kept.
            inner = re.fullmatch(r"\s*(?:\(([^()]*)\)|\[((?:[^][]|\[[^][]*\])*)\])\s*", value)
            listed = (inner[1] or inner[2] or "") if inner else value
            value = [part.strip(" '\"") for part in listed.split(",") if part.strip()]
        items = value if isinstance(value, list | tuple) else [value]
        is_fixed = origin is tuple and ... not in arguments
        if is_fixed and len(items) != len(arguments):
            raise UserError(f"{key} must have {len(arguments)} items, not {len(items)}")
        hints = arguments if is_fixed else arguments[:1] * len(items)
        return tuple(_convert(item, kind, key) for item, kind in zip(items, hints, strict=True))
    if origin is dict:
        try:
            return json.loads(json.dumps(dict(_literal(value)), allow_nan=False))
        except (TypeError, ValueError, RecursionError):
            raise UserError(f"{key} must be a dict of JSON values, not {value!r}") from None
    if hint not in _DESCRIPTIONS:
        raise UserError(
            f"{key} is declared as {hint}; use bool, int, float, str, Literal, tuple[X, ...], "
            "dict[str, Any], or a union of those"
        )
    return _scalar(value, hint, key)


def _scalar(value: object, kind: type, key: str) -> object:
    if kind is not str and isinstance(value, str):
        value = re.sub(r"^\s*0+(?=[0-9])", "", value)  # Python would refuse 01.
    parsed: Any = value if kind is str else _literal(value)
    if kind in (str, bool) and isinstance(parsed, kind):
        return parsed
    if kind is str and hasattr(parsed, "__fspath__"):
        return str(parsed)
    is_number = isinstance(parsed, numbers.Real) and not isinstance(parsed, bool)
    is_finite = is_number and abs(parsed) <= sys.float_info.max
    if is_finite and (kind is float or (kind is int and parsed % 1 == 0)):
        return kind(parsed)
    raise UserError(f"{key} must be {_DESCRIPTIONS[kind]}, not {value!r}")


def _require_within(limits: Range, value: Any, key: str) -> None:
    is_tuple = isinstance(value, tuple)
    size = len(value) if is_tuple else value
    if not limits.low <= size <= limits.high:
        bound = f"at least {limits.low:,}" if size < limits.low else f"at most {limits.high:,}"
        rule = f"have {bound} items" if is_tuple else f"be {bound}"
        raise UserError(f"{key} must {rule}, not {size:,}")


class Mark(enum.Enum):
    """A property of a key."""

    RESUMABLE = "It may change when a run is resumed, since what is stored stays true."
    PATH = "It names a file or a folder."


RESUMABLE, PATH = Mark


@dataclasses.dataclass(frozen=True)
class Needs:
    """The key takes effect only if another value is set, is `one_of` some, or is `none_of` some.

    `name` is a field or property of the same section, or starts with `spec.`, `agent.` or `run.`.
    A property needs a `reason`, which says what is the case when it does not hold.
    """

    name: str
    reason: str = ""
    one_of: tuple[object, ...] = ()
    none_of: tuple[object, ...] = ()

    def holds(self, value: object) -> bool:
        """Whether the key takes effect beside this value."""
        if self.one_of:
            return value in self.one_of
        return value not in self.none_of if self.none_of else bool(value)


FOR_IMAGES = Needs("spec.images", "there are no images")
FOR_VECTORS = Needs("spec.vectors", "there are no vectors")
FOR_COLLECTING = Needs("run.steps")
FOR_META_RL = Needs("agent.adapts", "this agent learns one task")


def unmet_needs(config: object, spec: object) -> dict[str, str]:
    """The keys of a whole config whose `Needs` do not hold in this environment, and why."""
    values = flatten(config)
    scopes = types.SimpleNamespace(spec=spec, run=config, agent=vars(config)["agent"])
    unmet: dict[str, str] = {}
    for prefix, section, key, rule in _rules(config):
        if not isinstance(rule, Needs):
            continue
        is_local = rule.name.partition(".")[0] not in vars(scopes)
        value = operator.attrgetter(rule.name)(section if is_local else scopes)
        needed = prefix + rule.name if is_local else rule.name.removeprefix("run.")
        if not rule.holds(value):
            # The switch of a section can always be set.
            keys = matching_keys(values, [key]).keys() - {needed}
            unmet |= dict.fromkeys(keys, rule.reason or f"{needed} is {str(value).lower()}")
    return unmet


def marked_keys(config: object, mark: Mark) -> Settings:
    """The keys that have a mark, with their values."""
    keys = [key for _, _, key, rule in _rules(config) if rule is mark]
    return matching_keys(flatten(config), keys)


def key_matches(key: str, names: Iterable[str]) -> bool:
    """Whether one of `names` is the key, a section that holds it, or a pattern such as `env.*`."""
    return any(key.startswith(f"{name}.") or fnmatch.fnmatch(key, name) for name in names)


def matching_keys(values: Settings, names: Iterable[str]) -> Settings:
    """The part of `values` whose keys match one of `names`."""
    return {key: value for key, value in values.items() if key_matches(key, names)}


def _rules(config: object) -> Iterator[tuple[str, object, str, object]]:
    """Each annotation of each field, after the field's prefix, its section and its dotted key."""
    for prefix, section in sections(config):
        kind: type = type(section)
        for name, hint in type_hints(kind).items():
            for rule in getattr(hint, "__metadata__", ()):
                yield prefix, section, prefix + name, rule
