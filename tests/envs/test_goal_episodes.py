"""The two rooms, and how evaluations draw and judge goals."""

import gymnasium
import numpy as np
import pytest

from jaxwm import UserError
from jaxwm.envs.config import EnvConfig, GoalConfig
from jaxwm.envs.goal_episodes import START_DISTANCE
from jaxwm.envs.pool import Pool
from jaxwm.envs.spec import GOAL_PREFIX

ROOMS = "gym/TwoRooms-v0"


def goal_pool(name=ROOMS, observation="state", **goals):
    return Pool(EnvConfig(name, observation, image_size=32, goals=GoalConfig(**goals)))


def call(pool, method, argument=None):
    return pool.call(method, {0: argument})[0]


@pytest.mark.parametrize(
    ("start", "action", "end"),
    [
        ((98, 150), (1, 1), (99.5, 155)),
        ((126, 150), (-1, 0), (124.5, 150)),
        ((110, 60), (1, -0.2), (115, 59)),
        ((23, 201), (-1, 9), (21, 203)),
    ],
)
def test_the_dot_passes_only_through_the_door(start, action, end):
    env = gymnasium.make("TwoRooms-v0").unwrapped
    env.position = np.array(start, float)
    np.testing.assert_allclose(env.step(np.array(action))[0], end)
    frame = env.render().astype(int)
    redness = frame[..., 0] - frame[..., 1]
    np.testing.assert_allclose(np.unravel_index(redness.argmax(), redness.shape)[::-1], end, 0, 0.5)


def test_pairs_repeat_are_never_solved_and_outlast_the_time_limit():
    with goal_pool(offset=100) as pool:
        for seed in range(8):
            first, _, again = (call(pool, "reset", x).observation for x in (seed, 99, seed))
            np.testing.assert_equal(first, again)
            distance = np.linalg.norm(first["state"] - first[GOAL_PREFIX + "state"])
            steps = [call(pool, "step", np.zeros(2)) for _ in range(150)]
            assert [step.is_last for step in steps] == [False] * 149 + [True]
            assert steps[-1].infos == ({"success": 0, START_DISTANCE: pytest.approx(distance)},)
            assert distance > 16


def test_reaching_the_goal_ends_the_episode_whatever_is_observed():
    with goal_pool(offset=5) as pool, goal_pool(observation="pixels", offset=5) as frames:
        step, seen = call(pool, "reset", 0), call(frames, "reset", 0)
        assert (seen.observation["image"] != seen.observation[GOAL_PREFIX + "image"]).any()
        while not step.is_last:
            way = step.observation[GOAL_PREFIX + "state"] - step.observation["state"]
            assert np.linalg.norm(way) > 16 and not step.reward
            step, seen = (call(x, "step", np.clip(way / 5, -1, 1)) for x in (pool, frames))
        assert (step.reward, seen.reward, seen.is_last, seen.infos[0]["success"]) == (1, 1, True, 1)


def test_a_hinge_that_has_turned_once_is_where_it_was():
    with goal_pool("dmc/reacher-easy") as pool:
        assert call(pool, "goal_tolerance") == 0.05
        distance = pool._local[0]._distance
        assert distance(np.array([0.1, 1]), np.array([0.12 + 2 * np.pi, 1])) == pytest.approx(0.02)
        assert distance(np.array([0, 2.5]), np.array([0, -2.5])) == pytest.approx(5), (
            "it has limits"
        )


def test_an_unknown_task_gets_a_tolerance_in_its_own_units():
    with goal_pool("tests.toys:Slider", offset=4) as pool:
        # Four uniform steps of up to 0.5 move by a median of 0.4.
        assert call(pool, "goal_tolerance") == pytest.approx(0.2 * 0.4, rel=0.5)


@pytest.mark.parametrize(
    ("name", "goals", "message"),
    [
        ("jaxwm.envs.dot:Dot", {}, "needs a method goal_state"),
        ("tests.toys:Slider", {"offset": 11}, "none of 200 episodes has two steps 11 apart"),
        (ROOMS, {"tolerance": 300}, "differ by over 300"),
    ],
)
def test_what_gives_no_pairs_is_refused(name, goals, message):
    with goal_pool(name, **goals) as pool, pytest.raises(UserError, match=message):
        call(pool, "reset", 0)
