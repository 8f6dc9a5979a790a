"""Records the libraries and the code that made a run, and says when they have changed."""

import ast
import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import inspect
import logging
import os
import platform
import stat
import subprocess
import sys
import sysconfig
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType

from jaxwm import files
from jaxwm.aliases import Json
from jaxwm.imports import Reference, make_importable
from jaxwm.runs.config import Config, SourceFile, Sources

log = logging.getLogger(__name__)

# The part of `config.json` that this module writes. `earlier` has the others' former values.
KEYS = ("versions", "git_commit", "agent_code", "config_code", "env_code", "earlier")
_CODE_FOLDER = "code"
_PACKAGES = (
    "jaxwm", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "gymnasium",
    "dm_control", "mujoco",
)  # fmt: skip


def versions() -> dict[str, str]:
    """The versions of Python and of the packages that decide a run's numbers."""
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def record(config: Config, stored: Mapping[str, Json], step: int) -> dict[str, Json]:
    """The values of `KEYS` for a run that goes on from `step`, with a warning if they differ."""
    now: dict[str, Json] = {
        "versions": versions(),
        "git_commit": _git_commit(),
        "agent_code": sorted(sources_of_class(type(config.agent))),
        "config_code": sorted(config.source.code),
        "env_code": _environment_code(config),
    }
    before = {key: stored[key] for key in now if key in stored}
    earlier = list(stored.get("earlier", ()))
    if any(before[key] != now[key] for key in before):
        earlier.append({"until_step": step, **before})
    code = [[*own.get("agent_code", ()), *own.get("config_code", ())] for own in (before, now)]
    edited = [f"{name} was edited" for name in changed_files(*code)]
    if changes := edited + _changed_versions(stored):
        log.warning(
            "Since step %d, %s. The run may go on otherwise than it would have. Its config.json "
            "records both.",
            *(step, ", and ".join(changes)),
        )
    return now | {"earlier": earlier}


def keep_code(folder: Path, config: Config) -> None:
    """Copies the user's config and agent into a run, under names that no edit will reuse."""
    for name, file in (sources_of_class(type(config.agent)) | config.source.code).items():
        path = folder / _CODE_FOLDER / name
        # An original may also be shielded by its folder, so every copy is private.
        if not path.exists() and (files.is_local(folder) or not file.is_private):
            files.write_bytes(path, file.text, is_private=True)


def edited_environment(stored: Mapping[str, Json], config: Config) -> list[str]:
    """The files in which the environment's code differs from that of a stored run."""
    before = stored.get("env_code", {})
    return sorted(x for x, now in _environment_code(config).items() if before.get(x, now) != now)


def _environment_code(config: Config) -> dict[str, str]:
    if ":" in config.env.name:
        make_importable(os.getcwd())
    return environment_hashes(config.env.name)


def warn_of_edited_agent(folder: Path, stored: Mapping[str, Json], config: Config) -> None:
    """Warns if the agent's code has changed since training. The weights' shapes rarely show it."""
    now = sources_of_class(type(config.agent))
    if edited := changed_files(stored.get("agent_code", ()), now):
        log.warning(
            "The agent's code differs from that which trained %s, so it may act differently: %s. "
            "The run folder has the original in %s/.",
            *(folder, ", ".join(edited), _CODE_FOLDER),
        )


def warn_of_other_versions(folder: Path, stored: Mapping[str, Json]) -> None:
    """Warns if a package has changed since training, as that may give other numbers."""
    if changes := _changed_versions(stored):
        log.warning("Since %s was trained, %s. Scores may differ.", folder, ", and ".join(changes))


def warn_if_unloadable(config: Config) -> None:
    """Warns if another process could not import the agent's class or the environment by name."""
    if isinstance(config.env.name, Reference):
        log.warning(
            "No module offers the environment's function by name, so evaluating this run will need "
            "env.name again. Define it at the top level of a module to spare that."
        )
    kind = type(config.agent)
    is_named = getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is not None
    if kind.__module__ == "__main__" or not is_named:
        log.warning(
            "%s is defined in a script, a notebook or a function, so `jaxwm evaluate`, `jaxwm "
            "export` and other programs will not be able to load this run. Define it at the top "
            "level of a module or a config file.",
            kind.__name__,
        )


def _changed_versions(stored: Mapping[str, Json]) -> list[str]:
    before = stored.get("versions", {})
    return [
        f"{name} went from {before[name]} to {version}"
        for name, version in versions().items()
        if before.get(name, version) != version
    ]


def _git_commit() -> str | None:
    """The commit of the current folder, which holds either a clone or the user's own code."""
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except FileNotFoundError:
        return None


# Finds the user's own source files behind a config or an agent, and fingerprints them.

_MAX_FILES = 200
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_INSTALLED = {"site-packages", "dist-packages"}


def sources_of_class(kind: type) -> Sources:
    """The files that define a class and its bases, and those of the user's that they import."""
    names = [base.__module__ for base in kind.__mro__]
    own = [name for name in names if _top(name) not in ("jaxwm", "abc", "builtins")]
    return sources_of_modules(sys.modules[name] for name in own if name in sys.modules)


def sources_of_modules(modules: Iterable[ModuleType]) -> Sources:
    """The modules' files, and those of the user's that they import. Nothing is imported."""
    roots = [module for module in modules if getattr(module, "__file__", None)]
    packages = {_top(module.__name__) for module in roots}
    places = [(Path(str(module.__file__)), module.__package__ or "") for module in roots]
    return {
        _fingerprint(path, text): SourceFile(text, not path.stat().st_mode & stat.S_IROTH)
        for path, text in _with_imports(places, packages).items()
    }


def environment_hashes(name: str) -> dict[str, str]:
    """Hashes, by file name, of the user's code behind `env.name`. Comments and layout do not count.

    Of a factory's own file only what the factory uses counts, since it may also hold the settings.
    """
    module, _, function = name.removeprefix("gym/").rpartition(":")
    names = {function}
    texts: dict[str, str | bytes] = {}
    if isinstance(name, Reference):
        inner = (
            name.function.func if isinstance(name.function, functools.partial) else name.function
        )
        names = {function.strip("<>"), *getattr(getattr(inner, "__code__", None), "co_names", ())}
        if "lambda" not in function:  # Its source would be the whole statement around it.
            with contextlib.suppress(OSError, TypeError, SyntaxError):
                texts[function] = textwrap.dedent(inspect.getsource(inner))
    for path in _files_of(module, scripts=True)[:1] if module else ():
        if path.suffix == ".py" and path.is_file() and not _is_library(path):
            used = _parsed(path.read_bytes())
            if not name.startswith("gym/"):  # Such a module registers its task in any way.
                used = _reachable(used, names)
            texts[path.name] = text = "\n".join(map(ast.unparse, used))
            imported = _imported_files(text.encode(), _package_of(module, path), {_top(module)})
            for file, own in _with_imports(imported, {_top(module)}).items():
                texts.setdefault(_file_name(_fingerprint(file, own)), own)
    return {
        file: _hash("\n".join(map(ast.unparse, _parsed(x))).encode()) for file, x in texts.items()
    }


def _with_imports(waiting: list[tuple[Path, str]], packages: set[str]) -> dict[Path, bytes]:
    """The texts of files, each given with its package, and of the user's that they import."""
    texts: dict[Path, bytes] = {}
    while waiting and len(texts) < _MAX_FILES:
        path, package = waiting.pop(0)
        if path.resolve() not in texts and path.suffix == ".py" and path.is_file():
            # A checkout on Windows has other line endings, and is the same code.
            texts[path.resolve()] = text = path.read_bytes().replace(b"\r\n", b"\n")
            waiting += _imported_files(text, package, packages)
    return texts


def _imported_files(text: bytes, package: str, packages: set[str]) -> list[tuple[Path, str]]:
    return [
        (file, _package_of(name, file))
        for name in _imported_names(text, package)
        for file in _files_of(name)
        if _top(name) in packages or not _is_library(file)
    ]


def _package_of(module: str, file: Path) -> str:
    return module if file.name == "__init__.py" else module.rpartition(".")[0]


def _parsed(text: bytes | str) -> list[ast.stmt]:
    """A file's statements without its docstrings. One that does not parse has none."""
    try:
        tree = ast.parse(text)
    except SyntaxError:
        return []
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | _Definition) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree.body


def _reachable(statements: list[ast.stmt], names: set[str]) -> list[ast.stmt]:
    """The statements that give `names` their values, and those that these need in turn."""
    while True:
        used = [x for x in statements if _bound_names(x) & {"*", *names}]
        needed = {x.id for own in used for x in ast.walk(own) if isinstance(x, ast.Name)}
        if needed <= names:
            return used
        names = names | needed


def _bound_names(node: ast.AST) -> set[str]:
    """The global names that a statement defines, imports, or assigns to in whole or in part."""
    if isinstance(node, _Definition):
        return {node.name}
    if isinstance(node, ast.alias):
        return {_top(node.asname or node.name)}
    if isinstance(getattr(node, "ctx", None), ast.Store):
        return {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}
    if isinstance(node, ast.If) and "__main__" in ast.unparse(node.test):
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in _bound_names(child)}


def changed_files(before: Iterable[str], now: Iterable[str]) -> list[str]:
    """The names of the files that are in both lists of fingerprints, with another text."""
    now = set(now)
    gone = {_file_name(fingerprint) for fingerprint in set(before) - now}
    return sorted(gone & set(map(_file_name, now)))


def _fingerprint(path: Path, text: bytes) -> str:
    name = path.parent.name if path.stem == "__init__" else path.stem
    return f"{name}-{_hash(text)}.py"


def _hash(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:12]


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


def _files_of(name: str, scripts: bool = False) -> list[Path]:
    top, *rest = name.split(".")
    if scripts and top != "jaxwm" and (file := getattr(sys.modules.get(name), "__file__", None)):
        return [Path(file)]
    if top in ("jaxwm", "__main__", ""):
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
