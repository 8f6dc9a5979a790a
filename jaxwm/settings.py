"""Reads, changes and checks trees of frozen dataclasses by dotted key."""

import ast
import contextlib
import dataclasses
import functools
import json
import math
import numbers
import operator
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from jaxwm.errors import UserError, unknown

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Range:
    """Inclusive limits of a number, for use in `Annotated`."""

    low: float
    high: float = math.inf


Count = Annotated[int, Range(1)]
Natural = Annotated[int, Range(0)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def flatten(config: Any) -> dict[str, Any]:
    """Every setting, by dotted key."""
    return {
        prefix + name: value
        for prefix, section in sections(config)
        for name, value in _fields(section).items()
        if not dataclasses.is_dataclass(value)
    }


def sections(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """`config` and each dataclass inside it, with the prefix of its keys."""
    yield prefix, config
    for name, value in _fields(config).items():
        if dataclasses.is_dataclass(value):
            yield from sections(value, f"{prefix}{name}.")


def override(config: T, changes: Mapping[str, Any]) -> T:
    """A copy with `changes` applied. Text is parsed as the type that its key declares."""
    current = flatten(config)
    for key, value in changes.items():
        parent, _, entry = key.rpartition(".")
        if isinstance(current.get(parent), dict):
            entries = operator.attrgetter(parent)(config)
            key, value = parent, {**entries, entry: _literal(value)}
        if key not in current:
            raise _unknown_key(key, list(current))
        config = _replace(config, key.split("."), value, key)
    return config


def checked(config: T) -> T:
    """`config`, once every type and range holds and every section's own `check` has passed."""
    config = override(config, flatten(config))
    for _, section in sections(config):
        if hasattr(section, "check"):
            section.check()
    return config


def _fields(section: Any) -> dict[str, Any]:
    fields = dataclasses.fields(section)
    return {field.name: getattr(section, field.name) for field in fields if field.compare}


def _unknown_key(key: str, valid: list[str]) -> UserError:
    inside = [name for name in valid if name.startswith(f"{key}.")]
    if inside:
        return UserError(f"config key {key!r} is a section; set one of {', '.join(inside)}")
    same_ending = [name for name in valid if name.endswith(f".{key.rpartition('.')[2]}")]
    return unknown("config key", key, same_ending or valid)


def _replace(section: Any, path: list[str], value: Any, key: str) -> Any:
    name, *rest = path
    if rest:
        value = _replace(getattr(section, name), rest, value, key)
    else:
        kind: type = type(section)
        value = _convert(value, _hints(kind)[name], key)
    return dataclasses.replace(section, **{name: value})


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind, include_extras=True)


def _literal(value: Any) -> Any:
    """Text as the Python or JSON value that it spells, if it spells one."""
    if not isinstance(value, str):
        return value
    if value.strip().lower() in _WORDS:
        return _WORDS[value.strip().lower()]
    for parse in (ast.literal_eval, json.loads):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return parse(value.strip())
    return value


def _convert(value: Any, hint: Any, key: str) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        if types.NoneType in arguments and _literal(value) is None:
            return None
        *first, last = (option for option in arguments if option is not types.NoneType)
        for option in first:
            with contextlib.suppress(UserError):
                return _convert(value, option, key)
        return _convert(value, last, key)
    if origin is Annotated:
        number, limits = _convert(value, arguments[0], key), arguments[1]
        if not limits.low <= number <= limits.high:
            upper = f" and at most {limits.high}" if limits.high < math.inf else ""
            raise UserError(f"{key} must be at least {limits.low}{upper}, not {number}")
        return number
    if origin is Literal:
        if value not in arguments:
            raise unknown(key, str(value), arguments)
        return value
    if origin in (tuple, list, Sequence):
        if isinstance(value, str):
            value = [part.strip(" '\"") for part in value.strip("()[] ").split(",") if part.strip()]
        items = value if isinstance(value, list | tuple) else [value]
        is_fixed = origin is tuple and ... not in arguments
        if is_fixed and len(items) != len(arguments):
            raise UserError(f"{key} must have {len(arguments)} items, not {len(items)}")
        hints = arguments if is_fixed else arguments[:1] * len(items)
        return tuple(_convert(item, kind, key) for item, kind in zip(items, hints, strict=True))
    if origin is dict:
        try:
            return json.loads(json.dumps(dict(_literal(value)), allow_nan=False))
        except (TypeError, ValueError):
            raise UserError(f"{key} must be a dict of JSON values, not {value!r}") from None
    if hint not in _DESCRIPTIONS:
        raise UserError(
            f"{key} is declared as {hint}; use bool, int, float, str, Literal, tuple[X, ...], "
            "dict[str, Any], or a union of those"
        )
    return _scalar(value, hint, key)


def _scalar(value: Any, kind: type, key: str) -> Any:
    parsed = value if kind is str else _literal(value)
    if kind in (str, bool) and isinstance(parsed, kind):
        return parsed
    if kind is str and hasattr(parsed, "__fspath__"):
        return str(parsed)
    is_number = isinstance(parsed, numbers.Real) and not isinstance(parsed, bool)
    if is_number and math.isfinite(parsed) and (kind is float or (kind is int and parsed % 1 == 0)):
        return kind(parsed)
    raise UserError(f"{key} must be {_DESCRIPTIONS[kind]}, not {value!r}")
