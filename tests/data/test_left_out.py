"""Extra keys and stray files are left out and named, and letter case does not matter."""

import pickle
import shutil
import zipfile

import numpy as np
import pytest
from gymnasium import spaces

from jaxwm import UserError
from jaxwm.data.config import DatasetConfig
from jaxwm.data.dataset import Dataset
from jaxwm.envs.spaces import read_spec
from tests.data.samples import (
    EPISODES,
    EXPECTED,
    OBSERVATIONS,
    SPEC,
    dreamer_rows,
    hdf5,
    load,
    options_for,
    rewrite,
    write_chunks,
    write_corro,
    write_d4rl,
    write_dreamer,
    write_imitation,
    write_json,
    write_minari,
    write_native,
    write_robomimic,
    write_shard,
)


def told(path, spec=SPEC, **options):
    """The line that a run prints."""
    dataset = Dataset(path, DatasetConfig(**options))
    list(dataset.blocks(spec))
    return dataset.describe()


def array_files(folder):
    return [x for x in folder.rglob("[!.]*") if x.suffix in (".npz", ".hdf5", ".bin")]


def test_minaris_text_key(tmp_path):
    path = write_minari(tmp_path, mission="reach the goal")
    assert load(path) == EXPECTED
    assert told(path).endswith("keys left out: mission")


def test_scalars_text_and_pickles_in_an_episode(tmp_path):
    extras = {"seed": 3, "task": "walk", "goal": np.ones(9), "info": np.array([{}] * 4)}
    for path in array_files(write_dreamer(tmp_path)):
        rewrite(path, lambda x: x | extras | {"cost": np.full(len(x["reward"]), np.nan)})
    assert load(tmp_path) == EXPECTED
    assert "keys left out: cost, goal, info, seed, task;" in told(tmp_path)


def test_a_tables_extra_key_may_have_the_name_of_an_observation(tmp_path):
    path = hdf5(tmp_path, state=np.ones((5, 2)))
    assert load(path) == EXPECTED
    assert told(path).endswith("keys left out: metadata/algorithm, state")


@pytest.mark.parametrize(
    "write",
    [
        write_dreamer,
        write_chunks,
        write_d4rl,
        write_shard,
        write_imitation,
        write_robomimic,
        write_native,
        write_corro,
    ],
)
def test_stray_files(tmp_path, write):
    write(tmp_path)
    for name, member in {"notes.xlsx": "xl/workbook.xml", "backup.zip": "a.npz"}.items():
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr(member, "")
    (tmp_path / "README").write_text("PKU's robot")
    (tmp_path / "args.pkl").write_bytes(pickle.dumps({}))
    (tmp_path / "videos").mkdir()
    np.savez(tmp_path / "stats.npz", mean=np.zeros(2))
    hdf5(tmp_path, {"weights": [1]}, "model.h5")
    shutil.copy(min(array_files(tmp_path)), tmp_path / "first.npz.bak")
    options = options_for(write)
    assert load(tmp_path, **options) == EXPECTED
    names = "README, args.pkl, backup.zip, first.npz.bak, model.h5, notes.xlsx, stats.npz, videos"
    assert told(tmp_path, **options).endswith(names)


def test_a_long_list_ends_in_a_count(tmp_path):
    write_json(tmp_path).rename(tmp_path / "data.JSON")
    for number in range(100):
        (tmp_path / f"{number:02d}.mp4").touch()
    assert Dataset(tmp_path).summary()["left_out_files"][-2:] == ["11.mp4", "and 88 more"]


def test_a_damaged_file_is_no_stray(tmp_path):
    (write_dreamer(tmp_path) / "cut.NPZ").write_bytes(b"")
    with pytest.raises(UserError, match=r"cannot read .*cut\.NPZ"):
        load(tmp_path)
    assert "1 episodes skipped" in told(tmp_path, skip_faulty=True)


def test_dreamerv3s_actions_are_clipped_and_its_latents_never_read(tmp_path):
    def as_upstream(arrays):
        count = len(arrays["reward"])
        latents = {"dyn/deter": np.zeros((count, 8192)), "dyn/stoch": np.zeros((count, 32, 64))}
        sampled = np.where(np.abs(arrays["action"]) == 1, 1.3 * arrays["action"], arrays["action"])
        return arrays | latents | {"action": sampled, "stepid": np.zeros((count, 20), np.uint8)}

    for path in array_files(write_chunks(tmp_path)):
        rewrite(path, as_upstream)
    assert load(tmp_path) == EXPECTED
    assert "2 actions clipped; keys left out: dyn/deter, dyn/stoch, stepid;" in told(tmp_path)
    assert Dataset(tmp_path).summary()["left_out_keys"] == ["dyn/deter", "dyn/stoch", "stepid"]


def test_dreamerv3s_discrete_actions_are_not_clipped(tmp_path):
    arrays = dreamer_rows(EPISODES[1]) | {"action": [2, 1, 0]}
    np.savez(tmp_path / "20240101T1-aa-00-3.npz", **arrays)
    found = load(tmp_path, read_spec(OBSERVATIONS, spaces.Discrete(3), None))
    assert found["action"] == [[0, 0, 0], [0, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize(
    "write",
    [
        write_dreamer,
        write_chunks,
        write_d4rl,
        write_shard,
        write_imitation,
        write_robomimic,
        write_native,
        write_corro,
    ],
)
def test_keys_and_suffixes_in_capitals(tmp_path, write):
    write(tmp_path)
    for path in array_files(tmp_path):
        rewrite(path, lambda arrays: {key.upper(): x for key, x in arrays.items()})
    for path in [*array_files(tmp_path), *tmp_path.rglob("*.npy")]:
        path.rename(path.with_suffix(path.suffix.upper()))
    assert load(tmp_path, **options_for(write)) == EXPECTED


def test_an_observation_is_matched_in_any_case_unless_that_is_ambiguous(tmp_path):
    arrays = dreamer_rows(EPISODES[0])
    np.savez(tmp_path / "a.npz", **arrays, State=arrays["vector"] + 1)
    assert load(tmp_path)["observation/state"][0] == [1, 1]
    rewrite(tmp_path / "a.npz", lambda x: x | {"STATE": x["vector"]})
    with pytest.raises(UserError, match="both 'State' and 'STATE' could be 'state'"):
        load(tmp_path)


def test_an_unknown_format_is_called_that(tmp_path):
    np.savez(tmp_path / "a.npz", x=[1], y=[2])
    hdf5(tmp_path, {"observations/qpos": [1], "action": [1]}, "b.hdf5")
    (tmp_path / "c.json").write_text('{"frames": []}')
    (tmp_path / "d").mkdir()
    (tmp_path / "d/steps.csv").write_text("obs,action\n1,2\n")
    for name, held in {
        "a.npz": ": it holds 'x', 'y'",
        "b.hdf5": ": it holds 'action', 'metadata', 'observations'",
        "c.json": ": it holds 'frames'",
        "d": ": it holds 'steps.csv'",
        "d/steps.csv": "",
    }.items():
        with pytest.raises(UserError, match=rf"{name} has an unknown format{held}\."):
            Dataset(tmp_path / name)
