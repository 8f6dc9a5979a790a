"""Finds users' code by name."""

import functools
import importlib.util
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle

from jaxwm.errors import UserError, summarise, unknown


class Reference(str):
    """The name of a function that cannot be imported by it, and so comes along."""

    function: Callable

    def __new__(cls, name: str, function: Callable) -> "Reference":
        reference = super().__new__(cls, name)
        reference.function = function
        return reference

    def __reduce__(self) -> tuple:
        # A worker process can import no lambda, and nothing from a script or a notebook.
        return _unpickled, (str(self), cloudpickle.dumps(self.function))


def _unpickled(name: str, function: bytes) -> Reference:
    return Reference(name, pickle.loads(function))


def as_reference(value: Any) -> Any:
    """A function or a class as `package.module:name`. Anything else stays as it is."""
    if not callable(value):
        return value
    named = value.func if isinstance(value, functools.partial) else value
    named = named if hasattr(named, "__qualname__") else type(named)
    module, name = named.__module__, named.__qualname__
    if getattr(sys.modules.get(module), name, None) is value and module != "__main__":
        return f"{module}:{name}"
    return Reference(f"{module}:<{name}>", value)


def make_importable(folder: str) -> None:
    """Lets modules in `folder` be imported, without hiding installed ones."""
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()


def import_object(reference: str) -> Any:
    """The object at `package.module:name`. The current folder is importable."""
    if isinstance(reference, Reference):
        return reference.function
    module_name, _, name = reference.partition(":")
    if name.startswith("<"):
        raise UserError(
            f"{reference} was passed as a function that no module offers by name; pass it again, "
            "or name one as package.module:function"
        )
    try:
        # The current folder may be a stranger's, so it is searched only where that is needed.
        top = module_name.partition(".")[0]
        if top not in sys.modules and not importlib.util.find_spec(top):
            make_importable(os.getcwd())
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise UserError(f"cannot import {reference!r}: {summarise(error)}") from error
    if not hasattr(module, name):
        public = [f"{module_name}:{item}" for item in vars(module) if not item.startswith("_")]
        raise unknown("name", reference, public)
    return getattr(module, name)
