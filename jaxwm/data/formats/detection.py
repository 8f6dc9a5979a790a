"""Finds a dataset's files, and hands them to the reader of their format."""

import collections
import contextlib
import glob
import re
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxwm import files
from jaxwm.data import recording, stored
from jaxwm.data.config import DatasetConfig
from jaxwm.data.formats import (
    demonstrations,
    dreamer,
    flat,
    logs,
    native,
    stable_worldmodel,
    tables,
)
from jaxwm.data.recording import Contents
from jaxwm.errors import UserError

_SIGNATURES = {b"\x89HDF": "HDF5", b"PK": "npz", b"\x80": "pickle"}
# In a folder, these are data even if they are too damaged to be recognised.
_DATA_SUFFIXES = {".npz": "npz", ".h5": "HDF5", ".hdf5": "HDF5", ".pkl": "pickle"}
# What an editor, a backup or a broken transfer leaves beside a file, such as `a.npz.bak`.
_COPY_NAME = re.compile(r".*\.(npz|h5|hdf5|pkl)(~|\.(bak|old|orig|tmp|part|partial))", re.I)

_Reader = Callable[[Sequence[Path], DatasetConfig], Contents]
# Keys that only one format has, as a pattern for any of a file's top-level keys.
_READERS: dict[str, dict[str, _Reader]] = {
    "npz": {
        "episode_starts": demonstrations.read_stable_baselines,
        "acts": demonstrations.read_imitation,
        "terminals|next_obs|next_observations": flat.read_npz,
        "action|reward": dreamer.read_npz,
    },
    "HDF5": {
        "step_type": dreamer.read_shards,
        "ep_offset": stable_worldmodel.read,
        "episode_0": demonstrations.refuse_lone_table,
        r"data/demo_\d+": demonstrations.read_robomimic,
        "terminals|next_observations|timeouts": flat.read_hdf5,
    },
}


def read(path: Path, config: DatasetConfig, horizon: int | None) -> Contents:
    """Opens a file, a folder or a glob pattern. `horizon` is that of a family of tasks."""
    if files.is_local(path) and logs.is_lerobot(path):
        return logs.read_lerobot(path, config)
    if config.value_columns:
        return _read_log(path, config)
    if (path / native.HEADER).is_file():
        return native.read_dataset(path)
    if run := native.find_run(path):
        return native.read_run(run)
    if not files.is_local(path):
        raise UserError(f"{path} is no jaxwm dataset or run; copy other formats to a local disk")
    if folders := flat.find_task_folders(path):
        return flat.read_task_folders(path, folders, config.episode_length or horizon)
    for folder in (
        path / "data",
        path,
        path.parent if path.name == demonstrations.MINARI_TABLE else path,
    ):
        if demonstrations.holds_minari(folder):
            return demonstrations.read_minari(folder)
    found = _entries(path)
    reader, paths = _choose(path, found, config)
    if reader is dreamer.read_npz and (paths[0].parent / native.HEADER).is_file():
        if len({path.parent for path in paths}) > 1:
            raise UserError(f"{path} matches episodes of several jaxwm datasets; name one")
        contents = native.read_dataset(paths[0].parent, paths)
    else:
        contents = reader(paths, config)
    return contents._replace(strays=[*contents.strays, *recording.strays(found, paths)])


def _read_log(path: Path, config: DatasetConfig) -> Contents:
    if not (config.outputs and (config.inputs or config.disturbances)):
        raise UserError(f"a log needs both dataset.inputs and dataset.outputs, for {path}")
    paths, strays = [], []
    for own in (path, *map(files.as_path, config.more_paths)):
        if not files.is_local(own):
            raise UserError(f"{own} is in a bucket; copy tables to a local disk")
        found = _entries(own)
        used = [x for x in found if found == [own] or _is_table(x)]
        if not used:
            raise UserError(f"{own} holds no table, such as a .csv, .xlsx or .parquet file")
        paths += used
        strays += recording.strays(found, used)
    contents = logs.read(path, list({x.resolve(): x for x in paths}.values()), config)
    return contents._replace(strays=[*contents.strays, *strays])


def _is_table(path: Path) -> bool:
    # Excel keeps a lock file beside a workbook that is open.
    return path.suffix.lower() in tables.SUFFIXES and not path.name.startswith("~$")


def _entries(path: Path) -> list[Path]:
    """What a path names or holds, in order."""
    if path.is_file():
        return [path]
    folder = path / "buffer" if (path / "buffer").is_dir() else path
    found = list(folder.iterdir() if folder.is_dir() else map(Path, glob.glob(str(path))))
    if not found and not path.exists():
        raise UserError(f"{path} is not a dataset: it does not exist")
    return sorted((x for x in found if not x.name.startswith(".")), key=files.by_number)


def _choose(path: Path, found: list[Path], config: DatasetConfig) -> tuple[_Reader, list[Path]]:
    """The reader of the one format among the files, and the files that have that format."""
    is_named = found == [path]
    originals = found if is_named else [x for x in found if not _COPY_NAME.fullmatch(x.name)]
    candidates = [x for x in originals if x.is_file()]
    kinds = {x: kind for x in candidates if (kind := _kind(x))}
    by_reader: dict[_Reader, list[Path]] = collections.defaultdict(list)
    keys: dict[Path, list[str]] = {}
    damaged: dict[Path, UserError] = {}
    for file, kind in kinds.items():
        try:
            keys[file] = _keys(file, kind)
        except UserError as error:
            damaged[file] = error
            continue
        if reader := _reader(kind, keys[file]):
            by_reader[reader].append(file)
    pickles = [file for file, kind in kinds.items() if kind == "pickle"]
    # Beside other data, a pickle that may not be opened is most likely a run's settings.
    if pickles and (config.allow_pickle or not (by_reader or damaged)):
        by_reader[demonstrations.read_pickles] = pickles
    if len(by_reader) > 1:
        mixed = sorted(f"{kinds[own[0]]} ({own[0].name})" for own in by_reader.values())
        raise UserError(f"{path} mixes {' and '.join(mixed)}; name one, or use a glob pattern")
    for reader, own in by_reader.items():
        # A damaged file among them is a faulty part of the dataset, and no stray.
        chosen = {*own, *(file for file in damaged if kinds[file] == kinds[own[0]])}
        return reader, [file for file in found if file in chosen]
    for cause in damaged.values():
        raise cause
    texts = [x for x in candidates if x.suffix.lower() == ".json" or (is_named and _is_json(x))]
    if len(texts) == 1:
        return flat.read_json, texts
    for file, held in keys.items():
        raise recording.unknown_format(file, held)
    unknown = recording.unknown_format(path, [] if is_named else [x.name for x in found])
    if any(map(_is_table, candidates)):
        advice = "If it is a log, name its columns in dataset.inputs and dataset.outputs"
        raise UserError(f"{unknown}. {advice}")
    raise unknown


def _kind(path: Path) -> str | None:
    """A file's container format, from its first bytes or else from its suffix."""
    head = _head(path)
    by_suffix = _DATA_SUFFIXES.get(path.suffix.lower())
    kind = next((x for signature, x in _SIGNATURES.items() if head.startswith(signature)), None)
    if kind == "npz" and not by_suffix and not _holds_only_arrays(path):
        return None  # Spreadsheets, backups and PyTorch's files are zip archives too.
    return kind or by_suffix


def _head(path: Path) -> bytes:
    with stored.reading(path), path.open("rb") as file:
        return file.read(256)


def _is_json(path: Path) -> bool:
    """Whether a bracket opens a file, after any byte order mark and white space."""
    return _head(path).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in (b"{", b"[")


def _holds_only_arrays(path: Path) -> bool:
    with contextlib.suppress(UserError):
        return all(name.endswith(".npy") for name in _members(path))
    return False


def _members(path: Path) -> list[str]:
    with stored.reading(path), zipfile.ZipFile(path) as archive:
        return archive.namelist()


def _keys(path: Path, kind: str) -> list[str]:
    """A file's top-level keys, and those in robomimic's one group."""
    if kind == "npz":
        return [name.removesuffix(".npy") for name in _members(path)]
    keys = []
    if kind == "HDF5":
        with stored.open_hdf5(path) as file, stored.reading(path):
            for key in file:
                keys.append(str(key))
                if str(key).lower() == "data" and hasattr(file[key], "keys"):
                    keys += [f"{key}/{name}" for name in file[key]]
    return keys


def _reader(kind: str, keys: list[str]) -> _Reader | None:
    for pattern, reader in _READERS.get(kind, {}).items():
        if any(re.fullmatch(pattern, key, re.IGNORECASE) for key in keys):
            return reader
    return None
