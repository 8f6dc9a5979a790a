"""Finds users' code by name."""

import importlib
import os
import sys
from typing import Any

from jaxwm.errors import UserError, summarise, unknown


def make_importable(folder: str) -> None:
    """Lets modules in `folder` be imported, without hiding installed ones."""
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()


def import_object(reference: str) -> Any:
    """The object at `package.module:name`. The current folder is importable."""
    module_name, _, name = reference.partition(":")
    make_importable(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise UserError(f"cannot import {reference!r}: {summarise(error)}") from error
    if not hasattr(module, name):
        public = [f"{module_name}:{item}" for item in vars(module) if not item.startswith("_")]
        raise unknown("name", reference, public)
    return getattr(module, name)
