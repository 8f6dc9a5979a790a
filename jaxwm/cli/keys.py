"""Describes config keys. A key's meaning is the comment above its dataclass field."""

import ast
import functools
import inspect
import itertools
import json
import textwrap
import typing

from jaxwm import settings


def meanings(config: object) -> dict[str, str]:
    """By dotted name, the comment of each key and section, and a key's choices if it has any."""
    found = {}
    for prefix, section in settings.sections(config):
        kind: type = type(section)
        comments: dict[str, str] = {}
        # A field that is declared again without a comment keeps that of its base.
        for base in reversed(kind.__mro__):
            comments |= _comments(base)
        for name, hint in typing.get_type_hints(kind).items():
            meaning = comments.get(name, "")
            if choices := _choices(hint):
                meaning += f" Choices: {', '.join(f'`{choice}`' for choice in choices)}."
            found[prefix + name] = meaning.strip()
    return found


def spell(value: object) -> str:
    """A value as it is typed after `--config.KEY=`."""
    if isinstance(value, tuple):
        return ",".join(map(spell, value))
    if isinstance(value, dict):
        return json.dumps(value)
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value)


@functools.cache
def _comments(kind: type) -> dict[str, str]:
    """The comments above the fields that a class itself declares, if its source can be read."""
    try:
        source = textwrap.dedent(inspect.getsource(kind))
        definition = typing.cast(ast.ClassDef, ast.parse(source).body[0])
    except (OSError, TypeError, SyntaxError):
        return {}
    lines = [line.strip() for line in source.split("\n")]
    comments = {}
    for node in definition.body:
        upwards = reversed(lines[: node.lineno - 1])
        block = list(itertools.takewhile(lambda line: line.startswith("#"), upwards))
        if block and isinstance(node, ast.AnnAssign):
            comments[ast.unparse(node.target)] = " ".join(x.lstrip("# ") for x in reversed(block))
    return comments


def _choices(hint: object) -> list[object]:
    """The values of each `Literal` in a type."""
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [choice for inner in typing.get_args(hint) for choice in _choices(inner)]
