import contextlib
import json

import numpy as np
import pytest

from jaxwm import UserError
from jaxwm.data import rows
from jaxwm.data.config import DatasetConfig
from jaxwm.data.dataset import Dataset
from jaxwm.data.formats import native
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.environment import Step
from tests.helpers import make_spec

SPEC = make_spec((3,), 1)
SKIPPING = DatasetConfig(skip_faulty=True)


def episode(rewards, terminated):
    observation = {"state": np.zeros(3, np.float32)}
    steps = [Step(observation, reward) for reward in rewards]
    steps[-1] = steps[-1]._replace(is_last=True, is_terminal=terminated)
    later = [rows.single(step, np.ones(1)) for step in steps]
    return rows.stack(rows.layout(SPEC), [rows.single(Step(observation), None), *later])


@pytest.fixture
def folder(tmp_path):
    native.write_header(tmp_path, SPEC, EnvConfig("gym/Toy-v0"))
    native.write_episode(tmp_path, 0, episode([1, 2], terminated=True))
    native.write_episode(tmp_path, 1, episode([3, 3, 3], terminated=False))
    return tmp_path


def rewrite(folder, name, change, save=np.savez):
    arrays = dict(np.load(folder / "episode-000001.npz"))
    arrays[name] = change(arrays[name])
    save(folder / "episode-000001.npz", **{k: v for k, v in arrays.items() if v is not None})


def test_summary(folder):
    expected = {"episodes": 2, "steps": 5, "terminated": 1, "truncated": 1, "mean_return": 6}
    assert Dataset(folder).summary().items() >= expected.items()


@pytest.mark.parametrize("name", ["observation/state", "reward", "is_last"])
def test_float64_compression_and_a_byte_order_mark_change_nothing(folder, name):
    before = [rows.named() for rows in Dataset(folder).blocks(SPEC)]
    rewrite(folder, name, lambda x: x.astype(np.float64), np.savez_compressed)
    header = folder / "dataset.json"
    header.write_text(header.read_text(), encoding="utf-8-sig", newline="\r\n")
    after = [rows.named() for rows in Dataset(folder).blocks(SPEC)]
    np.testing.assert_equal(after, before)
    assert after[1][name].dtype == before[1][name].dtype


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("observation/state", lambda x: x[:-1]),
        ("observation/state", lambda x: x + np.nan),
        ("observation/state", lambda x: x + np.float64(1e300)),
        ("action", lambda x: None),
        ("action", lambda x: 2 * x),
        ("reward", lambda x: np.roll(x, -1)),
        ("is_first", lambda x: ~x),
        ("is_last", lambda x: x * 2),
        ("is_terminal", lambda x: ~x),
    ],
)
def test_a_faulty_episode_is_refused_by_name_or_skipped_and_counted(folder, name, change):
    rewrite(folder, name, change)
    with pytest.raises(UserError, match=f"episode-000001.npz.*'{name}'"):
        Dataset(folder).summary()
    summary = Dataset(folder, SKIPPING).summary()
    assert (summary["episodes"], summary["skipped"]) == (1, 1)


def test_pickles_cut_files_and_other_folders_are_refused(folder):
    rewrite(folder, "reward", lambda x: x.astype(object))
    with pytest.raises(UserError, match="pickle"):
        Dataset(folder).summary()
    first = folder / "episode-000000.npz"
    first.write_bytes(first.read_bytes()[:-40])
    with pytest.raises(UserError, match="episode-000000"):
        Dataset(folder).summary()
    with pytest.raises(UserError, match="no usable episode"):
        Dataset(folder, SKIPPING).summary()
    with pytest.raises(UserError, match="not a dataset"):
        Dataset(folder / "elsewhere")


@pytest.mark.parametrize(
    ("recorded", "env", "refusal"),
    [
        (0, EnvConfig("dmc/walker-walk"), ""),
        (2, EnvConfig("dmc/quadruped-walk"), ""),
        (0, EnvConfig("dmc/quadruped-walk", "state"), ""),
        (0, EnvConfig("dmc/quadruped-walk"), "was recorded with env.camera=0."),
    ],
)
def test_the_camera_is_stored_and_compared_as_a_number(folder, recorded, env, refusal):
    native.write_header(folder, SPEC, env)
    header = json.loads((folder / native.HEADER).read_text())
    assert header["camera"] == (2 if "quadruped" in env.name else 0)
    (folder / native.HEADER).write_text(json.dumps(header | {"camera": recorded}))
    with pytest.raises(UserError, match=refusal) if refusal else contextlib.nullcontext():
        assert len(next(Dataset(folder).blocks(SPEC, env)).reward)
