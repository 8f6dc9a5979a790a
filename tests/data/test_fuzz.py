"""Whatever is done to a dataset, it gives valid rows or a `UserError`."""

import contextlib
import json
import pickle
import random

import h5py
import numpy as np
import pytest

from jaxwm import UserError
from jaxwm.data import rows
from jaxwm.data.config import DatasetConfig
from jaxwm.data.dataset import Dataset
from jaxwm.envs.config import EnvConfig
from tests.data.samples import (
    SPEC,
    copy_run,
    options_for,
    rewrite,
    write_baselines,
    write_chunks,
    write_corro,
    write_d4rl,
    write_dreamer,
    write_exorl,
    write_imitation,
    write_json,
    write_look_alike,
    write_minari,
    write_native,
    write_pickle,
    write_robomimic,
    write_shard,
)
from tests.helpers import make_spec

WRITERS = [
    write_d4rl, write_look_alike, write_json, write_dreamer, write_exorl, write_shard, write_chunks,
    write_pickle, write_minari, write_baselines, write_imitation, write_robomimic, write_corro,
    write_native, copy_run,
]  # fmt: skip
TRIALS = 24
ARRAY_CHANGES = [
    lambda x: x[:-1],
    lambda x: x[:0],
    lambda x: x[::-1],
    lambda x: x.T,
    lambda x: x[None],
    lambda x: x[..., None],
    lambda x: x[..., None][..., :0],
    lambda x: np.stack([x, x], -1),
    lambda x: np.array(3),
    lambda x: np.full(x.shape, b"text"),
    lambda x: np.full(x.shape, np.nan),
    lambda x: np.full(x.shape, 1e300),
    lambda x: np.full(x.shape, -7, ">i2"),
    lambda x: np.full(x.shape, 2**63, np.uint64),
    lambda x: np.zeros(x.shape, np.float16),
    lambda x: np.ones(x.shape, bool),
    lambda x: np.ones(x.shape, complex),
    lambda x: np.zeros(x.shape, [("a", "f4")]),
]
VALUES = [
    None,
    True,
    -1,
    0,
    10**30,
    0.5,
    float("nan"),
    "",
    "text",
    [],
    [[]],
    [[1], 2],
    {},
    {"a": 1},
]


def changed_arrays(arrays, rng):
    """One array, or all of them alike, so that they still line up."""
    key, change = rng.choice(sorted(arrays)), rng.choice(ARRAY_CHANGES)
    if rng.random() < 0.15:
        return {name: x for name, x in arrays.items() if name != key}
    keys = list(arrays) if rng.random() < 0.2 else [key]
    return arrays | {name: change(np.atleast_1d(arrays[name])) for name in keys}


def changed_nest(nest, rng):
    """One value at any depth is replaced or removed."""
    if not isinstance(nest, dict | list) or not nest or rng.random() < 0.1:
        return rng.choice(VALUES)
    key = rng.choice(list(nest) if isinstance(nest, dict) else range(len(nest)))
    if rng.random() < 0.15:
        del nest[key]
    else:
        nest[key] = changed_nest(nest[key], rng)
    return nest


def damage(path, rng):
    content, draw = bytearray(path.read_bytes()), rng.random()
    if draw < 0.1:
        path.write_bytes(content[: rng.randrange(len(content))])
    # A pickle with other bytes is another program.
    elif draw < 0.35 and path.suffix != ".pkl":
        for _ in range(rng.choice([1, 4])):
            content[rng.randrange(len(content))] = rng.randrange(256)
        path.write_bytes(content)
    elif path.suffix in (".json", ".txt"):
        path.write_text(json.dumps(changed_nest(json.loads(content), rng)))
    elif path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(changed_nest(pickle.loads(content), rng)))
    elif path.suffix == ".npy":
        np.save(path, rng.choice(ARRAY_CHANGES)(np.load(path)))
    else:
        rewrite(path, lambda arrays: changed_arrays(arrays, rng))


def read_all(path, config, spec):
    with contextlib.suppress(UserError):
        summary = Dataset(path, config).summary()
        assert np.isfinite(summary["mean_return"] or 0) and json.dumps(summary)
    with contextlib.suppress(UserError):
        dataset = Dataset(path, config)
        for block in dataset.blocks(spec, EnvConfig("gym/Toy-v0")):
            for name, (shape, dtype) in rows.layout(spec).items():
                array = block.named()[name]
                assert array.shape == (len(block.reward), *shape) and array.dtype == dtype
                assert np.isfinite(array).all()
            assert block.is_first[0] and (block.is_last == np.roll(block.is_first, -1)).all()
            assert np.abs(block.action).max() <= 1
        dataset.describe()


@pytest.mark.parametrize("write", WRITERS)
def test_no_damage_gives_a_traceback(tmp_path, write):
    path, spec = write(tmp_path), make_spec((2,), 1) if write is copy_run else SPEC
    read = [x for x in tmp_path.rglob("[!.]*.*") if x.is_file() and x.suffix != ".jsonl"]
    for seed in range(TRIALS):
        rng = random.Random(f"{write.__name__} {seed}")
        file = rng.choice(sorted(read))
        whole = file.read_bytes()
        damage(file, rng)
        options = {key: rng.random() < 0.3 for key in ("skip_faulty", "terminals_are_timeouts")}
        read_all(path, DatasetConfig(**options_for(write), **options), spec)
        file.write_bytes(whole)


def test_a_refused_file_is_closed_while_its_dataset_lives(tmp_path):
    path = write_robomimic(tmp_path)
    with h5py.File(path, "r+") as file:
        first = min(name for name in file["data"] if name.startswith("demo_"))
        del file["data"][first]["actions"]
    dataset = Dataset(path)
    with pytest.raises(UserError, match="actions"):
        dataset.summary()
    with h5py.File(path, "r+") as file:
        assert "actions" not in file["data"][first]
