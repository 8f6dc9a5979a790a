"""Loads a config from a Python file or a preset."""

import contextlib
import dataclasses
import importlib
import importlib.util
import inspect
import os
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from jaxwm import configs
from jaxwm.errors import UserError, summarise, unknown
from jaxwm.imports import make_importable
from jaxwm.runs import provenance
from jaxwm.runs.config import Config, Source

# Goes before the name of a config file that would otherwise hide another module.
_ALIAS = "_config_"


def load_config(
    source: str | os.PathLike[str], overrides: Mapping[str, object] | None = None
) -> Config:
    """The config that `--config SOURCE` names, with dotted keys overridden.

    Args:
        source: `FILE.py[:VARIANT]` or `PRESET[:VARIANT]`, such as `planet:cpu`.
        overrides: new values, such as `{"env.name": "dmc/walker-walk"}`.
    """
    source = os.fspath(source)
    location, separator, variant = source.rpartition(":")
    if not separator or source.endswith(".py"):
        location = source
        variant = ""
    try:
        module = _import_file(Path(location)) if location.endswith(".py") else _preset(location)
        if not hasattr(module, "get_config"):
            raise UserError(f"{location} has no get_config function")
        if variant and not inspect.signature(module.get_config).parameters:
            raise UserError(f"{location} has no variants: its get_config takes no argument")
        config = module.get_config(variant) if variant else module.get_config()
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"cannot load {location}: {summarise(error)}") from error
    if not isinstance(config, Config):
        raise UserError(f"get_config in {location} returned {type(config).__name__}, not a Config")
    if type(config.agent).__module__.startswith(_ALIAS):
        raise UserError(
            f"{location} defines an agent, but shares its name with a module; rename it"
        )
    name = config.name or f"{Path(location).stem}-{variant or 'default'}"
    code = provenance.sources_of_modules([module]) if location.endswith(".py") else {}
    config = dataclasses.replace(config, name=name, source=Source(location, variant, code))
    return config.override(overrides or {}).checked()


def preset_names() -> list[str]:
    """The configs that ship with jaxwm."""
    return [module.name for module in pkgutil.iter_modules(configs.__path__)]


def _preset(name: str) -> ModuleType:
    if name not in preset_names():
        raise unknown("config", name, [*preset_names(), *filter(os.path.isfile, [f"{name}.py"])])
    return importlib.import_module(f"{configs.__name__}.{name}")


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser()
    if not path.is_file():
        beside = map(str, path.parent.glob("*.py"))
        raise unknown("config file", str(path), [*beside, *preset_names()])
    for folder in (path.resolve().parent, Path.cwd()):
        make_importable(str(folder))
    name = _module_name(path.resolve())
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _module_name(path: Path) -> str:
    """Where possible, a name under which an agent that the file defines can be imported again."""
    parts = Path(os.path.relpath(path)).with_suffix("").parts
    name = ".".join(parts) if all(map(str.isidentifier, parts)) else path.stem
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve() == path:
            return name
    return _ALIAS + path.stem
