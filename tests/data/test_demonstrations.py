"""The demonstrations of stable-baselines, the imitation library and robomimic."""

from contextlib import nullcontext

import numpy as np
import pytest

import jaxwm
from jaxwm import UserError
from jaxwm.data.config import DatasetConfig
from jaxwm.data.dataset import Dataset
from jaxwm.envs.config import EnvConfig
from jaxwm.evaluation.tasks import open_dataset
from tests.data.samples import (
    EXPECTED,
    SPEC,
    WITHOUT_OUTCOMES,
    load,
    options_for,
    rewrite,
    write_baselines,
    write_imitation,
    write_robomimic,
)


def test_stable_baselines_lacks_the_last_observation_of_each_episode(tmp_path):
    path = write_baselines(tmp_path)
    assert load(path, episode_length=3) == WITHOUT_OUTCOMES
    counts = {"format": "stable-baselines npz", "steps": 5, "dropped_rows": 1, "mean_return": 7.5}
    assert Dataset(path, DatasetConfig(episode_length=3)).summary().items() >= counts.items()


@pytest.mark.parametrize(
    ("lengths", "terminated", "assumed", "fitting_limit", "unclear_limit"),
    [([4, 2, 4], 1, 4, 4, 9), ([4], 0, 4, 4, 0), ([4, 2, 3], 3, None, 9, 4)],
)
def test_an_unstated_time_limit_is_inferred_over_all_files_and_must_be_the_tasks(
    tmp_path, lengths, terminated, assumed, fitting_limit, unclear_limit
):
    for number, count in enumerate(lengths):
        steps = {"obs": np.ones((count + 1, 2)), "acts": np.ones(count), "rews": np.ones(count)}
        np.savez(tmp_path / f"{number}.npz", **steps, indices=[], terminal=[True])
    summary = Dataset(tmp_path).summary()
    assert (summary["terminated"], summary.get("assumed_time_limit")) == (terminated, assumed)
    assert Dataset(tmp_path, DatasetConfig(episode_length=9)).summary()["truncated"] == 0
    assert list(Dataset(tmp_path).blocks(SPEC, EnvConfig("a:b", episode_steps=fitting_limit)))
    with pytest.raises(UserError, match="whether its longest episodes terminated"):
        list(Dataset(tmp_path).blocks(SPEC, EnvConfig("a:b", episode_steps=unclear_limit)))


def test_imitations_infos_are_never_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    path = write_imitation(tmp_path, [Marker()] * 5)
    assert load(path, episode_length=3) == EXPECTED
    assert Dataset(path).summary()["left_out_keys"] == ["infos"]
    assert not (tmp_path / "ran").exists()


def test_a_fragment_of_a_trajectory_is_not_terminal(tmp_path):
    rewrite(path := write_imitation(tmp_path), lambda x: x | {"terminal": [True, False]})
    assert load(path, episode_length=9)["is_terminal"] == [0, 0, 0, 1, 0, 0, 0]


@pytest.mark.parametrize("write", [write_imitation, write_robomimic])
def test_missing_rewards_suit_only_imitation(tmp_path, write):
    rewrite(
        path := write(tmp_path), lambda arrays: {k: x for k, x in arrays.items() if "rew" not in k}
    )
    assert load(path, episode_length=3) == EXPECTED | {"reward": [0] * 7}
    assert Dataset(path).summary()["mean_return"] is None
    for preset, is_refused in {"iql": True, "mbpo": True, "bc": False, "dac": False}.items():
        config = jaxwm.load_config(f"{preset}:debug", {"dataset.path": path})
        with pytest.raises(UserError, match="no rewards") if is_refused else nullcontext():
            assert list(open_dataset(path, config).blocks(SPEC))


def test_robomimic_without_next_observations(tmp_path):
    path = write_robomimic(tmp_path, groups=["obs"])
    assert load(path) == WITHOUT_OUTCOMES
    counts = {"dropped_rows": 1, "mean_return": 7.5, "left_out_keys": ["mask", "states"]}
    assert Dataset(path).summary().items() >= counts.items()
    assert Dataset(path, DatasetConfig(terminals_are_timeouts=True)).summary()["dropped_rows"] == 2
    with pytest.raises(UserError, match=r"demo_2 has no 'obs'; robomimic's dataset_states_to_obs"):
        load(write_robomimic(tmp_path, groups=[]))


@pytest.mark.parametrize(
    ("write", "changes", "message"),
    [
        (write_baselines, {"obs": ["recorded_images/0.jpg"] * 5}, "'obs' names image files"),
        (write_baselines, {"episode_starts": [0, 0, 0, 1, 0]}, "must be set on the first row"),
        (write_baselines, {"episode_starts": [1, 0, 0, 0, 0]}, "more than dataset.episode_length"),
        (write_imitation, {"indices": [5]}, "'indices' must be rising"),
        (write_imitation, {"obs": np.ones((5, 2))}, "'obs' has 5 rows, and should have 7"),
        (write_robomimic, {"data/demo_2/next_obs/object": np.ones((3, 5))}, "differ in their keys"),
    ],
)
def test_faulty_demonstrations_are_refused_by_name(tmp_path, write, changes, message):
    rewrite(path := write(tmp_path), lambda arrays: arrays | changes)
    with pytest.raises(UserError, match=f"{path.name}.*{message}"):
        load(path, **options_for(write))
