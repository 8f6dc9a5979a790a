"""Gymnasium's plug-in packages, by their usual ids."""

import importlib.util
from unittest import mock

import numpy as np
import pytest

from jaxwm import UserError
from jaxwm.envs import plugins
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.pool import Pool


@pytest.mark.parametrize(
    ("package", "task", "keys", "left_out"),
    [
        ("ale_py", "ALE/Breakout-v5", {"image"}, ()),
        ("minigrid", "MiniGrid-Empty-5x5-v0", {"direction", "image"}, ("mission",)),
        *(
            ("gymnasium_robotics", task, {"achieved_goal", "desired_goal", "observation"}, ())
            for task in ("FetchReach-v4", "gymnasium_robotics:FetchPush-v4")
        ),
    ],
)
def test_a_task_is_found_and_stepped(package, task, keys, left_out):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    # A worker has imported no plug-in yet.
    with Pool(EnvConfig(f"gym/{task}", "state", workers=True)) as pool:
        pool.call("reset", {0: 0})
        step = pool.call("step", {0: pool.spec.action.sample(np.random.default_rng(0))})[0]
    assert step.observation.keys() == keys and pool.spec.left_out == left_out


def test_a_missing_plug_in_is_named():
    absent = mock.patch("importlib.util.find_spec", return_value=None)
    with absent, pytest.raises(UserError, match="needs the atari extra"):
        plugins.register("ALE/NoSuchGame-v5")


def test_a_mujoco_task_still_draws_after_another_has_been_closed():
    config = EnvConfig("gym/InvertedPendulum-v5", image_size=16)
    with Pool(config) as pool:
        before = pool.call("reset", {0: 0})[0].observation["image"]
        with Pool(config) as other:
            other.call("reset", {0: 0})
        after = pool.call("reset", {0: 0})[0].observation["image"]
    assert before.any()
    np.testing.assert_equal(after, before)


def test_a_mujoco_tasks_frames_do_not_depend_on_the_episode_that_came_first():
    def frames(seeds):
        with Pool(EnvConfig("gym/InvertedPendulum-v5", image_size=32)) as pool:
            return {seed: pool.call("reset", {0: seed})[0].observation for seed in seeds}

    np.testing.assert_equal(frames([1, 2]), frames([2, 1]))
