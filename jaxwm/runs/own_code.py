"""Finds the user's own source files behind a config or an agent, and fingerprints them."""

import ast
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

_MAX_FILES = 200
_INSTALLED = {"site-packages", "dist-packages"}

# By `<name>-<hash of the text>.py`, the text.
Sources = dict[str, bytes]


def of_class(kind: type) -> Sources:
    """The files that define a class and its bases, and those of the user's that they import."""
    names = [base.__module__ for base in kind.__mro__]
    own = [name for name in names if _top(name) not in ("jaxwm", "abc", "builtins")]
    return of_modules(sys.modules[name] for name in own if name in sys.modules)


def of_modules(modules: Iterable[ModuleType]) -> Sources:
    """The modules' files, and those of the user's that they import. Nothing is imported."""
    roots = [module for module in modules if getattr(module, "__file__", None)]
    packages = {_top(module.__name__) for module in roots}
    waiting = [(Path(str(module.__file__)), module.__package__ or "") for module in roots]
    texts: dict[Path, bytes] = {}
    while waiting and len(texts) < _MAX_FILES:
        path, package = waiting.pop(0)
        if path.resolve() in texts or path.suffix != ".py" or not path.is_file():
            continue
        # A checkout on Windows has other line endings, and is the same code.
        texts[path.resolve()] = text = path.read_bytes().replace(b"\r\n", b"\n")
        for name in _imported_names(text, package):
            for file in _files_of(name):
                if _top(name) in packages or not _is_library(file):
                    is_package = file.name == "__init__.py"
                    waiting.append((file, name if is_package else name.rpartition(".")[0]))
    return {_fingerprint(path, text): text for path, text in texts.items()}


def changed_files(before: Iterable[str], now: Iterable[str]) -> list[str]:
    """The names of the files that are in both lists of fingerprints, with another text."""
    now = set(now)
    gone = {_file_name(fingerprint) for fingerprint in set(before) - now}
    return sorted(gone & set(map(_file_name, now)))


def _fingerprint(path: Path, text: bytes) -> str:
    name = path.parent.name if path.stem == "__init__" else path.stem
    return f"{name}-{hashlib.sha256(text).hexdigest()[:12]}.py"


def _file_name(fingerprint: str) -> str:
    return f"{fingerprint.rpartition('-')[0]}.py"


def _imported_names(text: bytes, package: str) -> Iterator[str]:
    """Every name that may be a module. A file that is being edited may not parse, and has none."""
    try:
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                module = importlib.util.resolve_name(relative, package)
                yield module
                yield from (f"{module}.{alias.name}" for alias in node.names)
    except (SyntaxError, ImportError):
        return


def _files_of(name: str) -> list[Path]:
    top, *rest = name.split(".")
    if top in ("jaxwm", "__main__"):
        return []
    loaded = sys.modules.get(top)
    spec = getattr(loaded, "__spec__", None) if loaded else importlib.util.find_spec(top)
    if spec is None:
        return []
    if not rest:
        return [Path(spec.origin)] if spec.origin and spec.has_location else []
    places = [Path(folder, *rest) for folder in spec.submodule_search_locations or ()]
    candidates = [x for place in places for x in (place.with_suffix(".py"), place / "__init__.py")]
    return list(filter(Path.is_file, candidates))


def _is_library(path: Path) -> bool:
    return path.is_relative_to(sysconfig.get_path("stdlib")) or bool(_INSTALLED & set(path.parts))


def _top(module: str) -> str:
    return module.partition(".")[0]
