"""A file that declares more than it can hold, or than fits, is refused before any allocation."""

import contextlib
import io
import json
import subprocess
import sys
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest

from jaxwm import UserError, machine
from jaxwm.data import stored
from jaxwm.data.config import DatasetConfig
from jaxwm.data.dataset import Dataset
from tests.data.samples import (
    EPISODES,
    TABLE,
    copy_run,
    dreamer_rows,
    hdf5,
    options_for,
    rewrite,
    write_baselines,
    write_chunks,
    write_corro,
    write_imitation,
    write_minari,
    write_native,
    write_robomimic,
    write_shard,
)

HUGE = [(10**9,), (10**12,), (60, 5 * 10**7)]


def npy_header(shape):
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def declare(path, shapes):
    """Gives arrays of a file new shapes, and no values."""
    if path.suffix == ".npz":
        rewrite(path, lambda arrays: {k: x for k, x in arrays.items() if k not in shapes})
        with zipfile.ZipFile(path, "a") as archive:
            for key, shape in shapes.items():
                archive.writestr(f"{key}.npy", npy_header(shape))
        return path
    with h5py.File(path, "a") as file:
        for key, shape in shapes.items():
            del file[key]
            file.create_dataset(key, shape, np.float32, chunks=True)
    return path


def huge_file(folder, suffix, shape):
    """A whole table or episode whose observations have this shape."""
    if suffix == ".npz":
        keys, path = ("vector", "action", "reward", "discount"), folder / "huge.npz"
        np.savez(path)
    else:
        keys = ("observations", "actions", "rewards", "terminals", "timeouts")
        path = hdf5(folder, dict.fromkeys(keys, (0,)), "huge.h5")
    return declare(path, dict.fromkeys(keys, shape[:1]) | {keys[0]: shape})


@contextlib.contextmanager
def refused(message):
    """With hardly any memory spent."""
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=message):
            yield
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_the_command_exits_with_status_2_under_a_cap_of_4_gb(tmp_path):
    paths = []
    for number, shape in enumerate(HUGE):
        (folder := tmp_path / str(number)).mkdir()
        paths += [huge_file(folder, suffix, shape) for suffix in (".npz", ".h5")]
    code = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9,) * 2)\n"
        "from jaxwm.main import main\n"
        "print([main(['dataset', 'info', path]) for path in sys.argv[1:]])"
    )
    done = subprocess.run([sys.executable, "-c", code, *paths], capture_output=True, text=True)
    assert done.stdout == f"{[2] * 6}\n"
    for path, line in zip(paths, done.stderr.splitlines(), strict=True):
        assert line.startswith(f"error: {path}: ") and "declares the shape" in line


@pytest.mark.parametrize(
    ("write", "pattern", "key", "count"),
    [
        (write_native, "*0.npz", "observation/state", 4),
        (write_chunks, "*-5.npz", "vector", 7),
        (write_shard, "*.hdf5", "observation", 7),
        (write_baselines, "*.npz", "obs", 5),
        (write_imitation, "*.npz", "acts", 5),
        (write_robomimic, "*.hdf5", "data/demo_2/obs/object", 3),
        (write_minari, "*.hdf5", "episode_1/observations", 3),
        (copy_run, "*.npz", "observation/state", 50),
    ],
)
def test_every_reader_checks_the_declared_shape(tmp_path, write, pattern, key, count):
    path = write(tmp_path)
    file = declare(next(tmp_path.rglob(pattern)), {key: (count, 10**8)})
    if write is write_robomimic:
        declare(file, {key.replace("obs", "next_obs"): (count, 10**8)})
    with refused(rf"{file.name}.*shape \({count}, 100000000\)"):
        Dataset(path, DatasetConfig(**options_for(write))).summary()


def test_npy_files_exports_and_minaris_metadata(tmp_path):
    (write_corro(tmp_path) / "seed_1_goal_0.5/obs.npy").write_bytes(npy_header((10**9, 2)))
    with refused(r"cannot read .*obs\.npy"):
        Dataset(tmp_path).summary()
    with refused(r"huge\.npz: 'vector' declares"):
        stored.read_npz(huge_file(tmp_path, ".npz", (10**9,)))
    metadata = write_minari(tmp_path) / "data/metadata.json"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"total_episodes": 10**9}))
    with refused("holds 2, but 'total_episodes'"):
        Dataset(metadata.parent)


def test_blank_frames_load_until_a_stream_of_them_outgrows_the_memory(tmp_path, monkeypatch):
    arrays = dreamer_rows(EPISODES[0]) | {"image": np.zeros((4, 512, 512), np.uint8)}
    for name in ("20240101T1-aa-bb-4", "20240101T2-bb-00-4"):
        np.savez_compressed(tmp_path / name, **arrays)
    monkeypatch.setattr(machine, "room", lambda: 7 * 2**20)
    assert Dataset(tmp_path).summary()["steps"] == 6
    monkeypatch.setattr(machine, "room", lambda: 5 * 2**20)
    with refused(r"bb-00-4.npz: 'image' .* needs 6 MiB of memory; the limit here is 5 MiB"):
        Dataset(tmp_path).summary()


def test_a_table_may_keep_its_values_in_another_file(tmp_path):
    table = {"observations": np.ones((5, 2**21)), "next_observations": None}
    source = hdf5(tmp_path, TABLE | table, "source.h5")
    with h5py.File(tmp_path / "view.h5", "w") as view, h5py.File(source) as file:
        for key in ("actions", "rewards", "terminals", "timeouts"):
            view[key] = h5py.ExternalLink(source, key)
        layout = h5py.VirtualLayout((5, 2**21), np.float32)
        layout[:] = h5py.VirtualSource(file["observations"])
        view.create_virtual_dataset("observations", layout)
    assert Dataset(tmp_path / "view.h5").summary()["steps"] == 5
