"""Writes docs/api.md from the docstrings of the public names.

Run it from the root of the clone: python -m docs.make_api
"""

import ast
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import jaxwm
from jaxwm import extend, testing
from jaxwm.inference.controller import ControllerState
from jaxwm.inference.model import Future, LatentState

COMMAND = "python -m docs.make_api"
PAGE = Path(__file__).with_name("api.md")

HOOKS = "encoder extra_params latent_losses"
# The public methods of each class. Any others may change in a release.
METHODS = {
    "Agent": "init update act policy initial_carry with_action predictor phases is_reward report",
    "AgentConfig": "build",
    "Budget": "off_policy_phases",
    "Config": "override preset variant with_defaults with_agent",
    "Controller": "initial_state act export",
    "Dreamer": HOOKS,
    "Future": "observations intervals rewards",
    "Gaussian": "sample mode log_probability entropy kl",
    "Latent": "features",
    "Model": "observe imagine decode plan controller as_env",
    "Network": "init",
    "PlaNet": HOOKS,
    "Policy": "initial_state act",
    "Predictor": "weights observe step features decode",
    "Rows": "map",
    "RSSM": "init initial prior imagine filter observe",
    "Spec": "images vectors",
    "TrainState": "create add_params add_targets select subset apply_gradients update_target "
    "count_update",
}

INTRODUCTION = f"""\
<!-- Do not edit. Change the docstring, and run: {COMMAND} -->

# API reference

What is listed here stays compatible from release to release, as do the [config keys](keys.md),
which are the fields of every config class."""


def page() -> str:
    """The text of docs/api.md."""
    parts = [INTRODUCTION]
    for module in jaxwm, extend, testing:
        parts.append(f"## `{module.__name__}`")
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            parts += _entry(f"{module.__name__}.{name}", getattr(module, name))
    parts.append("## What a model returns")
    kinds = LatentState, Future, ControllerState
    parts += [part for kind in kinds for part in _entry(kind.__name__, kind)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _entry(name: str, value: Any) -> list[str]:
    if not inspect.isclass(value):
        return [f"### `{name}`", f"`{_call(name, value)}`", _prose(value)]
    parts = [f"### `{name}`", _prose(value)]
    if not (name.endswith("Config") or jaxwm.Agent in value.__mro__[1:]):
        parts.append(_fields(value))
    for member in METHODS.get(value.__name__, "").split():
        method = getattr(value, member)
        title = _call(member, method) if callable(method) else member
        parts.append(f"**`{title}`**: {_prose(method)}")
    return parts


def _definition(value: Any) -> tuple[Any, list[str]]:
    """The syntax tree and the lines of a function or a class."""
    source = textwrap.dedent(inspect.getsource(value))
    return ast.parse(source).body[0], source.splitlines()


def _call(name: str, function: Any) -> str:
    """Its signature as it is written, without types."""
    arguments = _definition(function)[0].args
    arguments.args = [x for x in arguments.args if x.arg not in ("self", "cls")]
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return f"{name}({ast.unparse(arguments)})"


def _prose(value: Any) -> str:
    """Its docstring, with the entries under Args and Raises as a list."""
    text = re.sub(r"^(Args|Raises):\n", r"\1:\n\n", inspect.getdoc(value) or "", flags=re.MULTILINE)
    return re.sub(r"^    (\w+):", r"- `\1`:", text, flags=re.MULTILINE)


def _fields(kind: type) -> str:
    """A list of its public fields, each with the comments above and beside it."""
    definition, lines = _definition(kind)
    items = []
    for field in definition.body:
        if isinstance(field, ast.AnnAssign) and not ast.unparse(field.target).startswith("_"):
            first = last = field.lineno - 1
            while lines[first - 1].lstrip().startswith("#"):
                first -= 1
            comments = re.findall(r"#:? (.*)", "\n".join(lines[first : last + 1]))
            meaning = f": {' '.join(comments)}" if comments else ""
            items.append(f"- `{ast.unparse(field.target)}`{meaning}")
    return "\n".join(["Fields:", "", *items]) if items else ""


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
