"""Every family's observations, rewards and tasks, against the simulator's own numbers."""

import contextlib

import gymnasium
import numpy as np
import pytest

from jaxwm import UserError, settings
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.environment import Environment
from jaxwm.envs.families import FAMILIES
from jaxwm.envs.families.planar import GRID_TASKS

# Sizes of the observation, the action and the task.
SIZES = {
    "point-robot": (2, 2, 2),
    "point-robot-sparse": (2, 2, 2),
    "grid": (2, 5, 5),
    "cheetah-vel": (20, 6, 1),
    "cheetah-dir": (20, 6, 1),
    "ant-dir": (27, 8, 1),
    "humanoid-dir": (376, 17, 1),
    "hopper-param": (12, 3, 41),
    "walker-param": (18, 6, 32),
}


def make(family, *task):
    return Environment(EnvConfig(f"meta/{family}", "state", task_vector=task))


def physics(env):
    inner = env._simulator.env.unwrapped
    return inner.model, inner.data


def play(env, actions):
    env.reset(0)
    return [env.step(np.array(action, np.float32)) for action in actions]


@pytest.mark.parametrize("family", FAMILIES)
def test_sizes_horizons_and_seeds(family):
    with contextlib.closing(make(family)) as env:
        spec, tasks = env.spec(), env.draw_tasks((0, 3, 2))
        assert (spec.entries[0].shape[0], spec.action.size, tasks.shape[1]) == SIZES[family]
        np.testing.assert_array_equal(env.draw_tasks((0, 3, 2)), tasks)
        action, episodes = spec.action.sample(np.random.default_rng(0)), []
        for task in tasks[[0, 1, 0]]:
            env.set_task(task)
            episodes.append([env.reset(5)])
            while not episodes[-1][-1].is_last:
                episodes[-1].append(env.step(action))
        np.testing.assert_equal(episodes[0], episodes[2])
        last = episodes[0][-1]
        assert last.is_terminal == (family == "walker-param")
        assert last.is_terminal or len(episodes[0]) - 1 == FAMILIES[family].horizon
        with pytest.raises(UserError, match=f"a task has {SIZES[family][2]} numbers"):
            env.set_task([*tasks[0], 0])


def test_the_point_robot_has_the_known_optimum_on_its_held_out_goals():
    env, returns = make("point-robot"), []
    tasks = env.draw_tasks((3, 20, 20))
    assert np.allclose(np.linalg.norm(tasks, axis=1), 1) and tasks[:, 1].min() >= 0
    for goal in tasks[20:]:
        env.set_task(goal)
        step, total = env.reset(0), 0
        while not step.is_last:
            step = env.step(np.clip((goal - step.observation["state"]) / 0.1, -1, 1))
            total += step.reward
        returns.append(total)
    assert np.mean(returns) == pytest.approx(-3.843, abs=1e-3)


def test_the_sparse_robot_earns_only_near_its_goal():
    steps = play(make("point-robot-sparse", 0.03, 0.499), [(0, 1)] * 8)
    assert [step.reward for step in steps] == [0, 0, 0, 1, 1, 1, 0, 0]
    assert [step.infos[0]["success"] for step in steps] == [0, 0, 0, 1, 1, 1, 0, 0]


def test_the_grid_has_walls_and_edges_and_plays_on_at_the_goal():
    assert (
        len(set(GRID_TASKS)) == 330 == len(np.unique(make("grid").draw_tasks((0, 300, 30)), axis=0))
    )
    stay, up, right, down, left = np.eye(5)
    env = make("grid", 0, 2, 2, 1, 0)  # The wall covers (1, 1) to (3, 1).
    steps = play(env, [left, down, up, right, up, stay, right, down])
    cells = [(0, 0), (0, 0), (0, 1), (0, 1), (0, 2), (0, 2), (1, 2), (1, 2)]
    np.testing.assert_array_equal([step.observation["state"] for step in steps], cells)
    assert [step.reward for step in steps] == [-0.1] * 4 + [1, 1, -0.1, -0.1]
    assert not any(step.is_last for step in steps)
    with pytest.raises(UserError, match="none of the grid's"):
        env.set_task([2, 1, 2, 1, 0])
    with pytest.raises(UserError, match="only 330"):
        env.draw_tasks((0, 300, 31))


def centre_of_mass(model, data):
    return model.body_mass @ data.xipos[:, :2] / model.body_mass.sum()


def heading(angle):
    return np.array([np.cos(angle), np.sin(angle)])


@pytest.mark.parametrize(
    ("family", "task", "seconds", "place", "reward"),
    [
        ("cheetah-vel", [2], 0.05, None, lambda v, a, d: -abs(v - 2) - 0.05 * a @ a),
        ("cheetah-dir", [-1], 0.05, None, lambda v, a, d: -v - 0.05 * a @ a),
        ("ant-dir", [2], 0.05, lambda m, d: d.xpos[1, :2].copy(), lambda v, a, d: v @ heading(2)),
        (
            "humanoid-dir",
            [4],
            0.015,
            centre_of_mass,
            lambda v, a, d: (
                1.25 * v @ heading(4) + 1 - 0.1 * 0.16 * a @ a - 5e-7 * (d.cfrc_ext**2).sum()
            ),
        ),
        ("hopper-param", [], 0.016, None, lambda v, a, d: v - 0.001 * a @ a),
        ("walker-param", [], 0.016, None, lambda v, a, d: v + 1 - 0.001 * a @ a),
    ],
)
def test_rewards_of_locomotion(family, task, seconds, place, reward):
    env, rng = make(family, *task), np.random.default_rng(0)
    place = place or (lambda model, data: data.qpos[0])
    env.reset(0)
    for _ in range(15):
        before, action = place(*physics(env)), env.spec().action.sample(rng)
        step = env.step(action)
        velocity = (place(*physics(env)) - before) / seconds
        assert step.reward == pytest.approx(reward(velocity, action, physics(env)[1]), abs=1e-5)


@pytest.mark.parametrize(
    ("family", "bases"),
    [
        ("hopper-param", dict(body_mass=1.5, body_inertia=1.5, dof_damping=1.3, geom_friction=1.5)),  # noqa: C408
        ("walker-param", {"body_mass": 1.5, "geom_friction": 1.5}),
    ],
)
def test_parameters_vary_around_the_nominal_model_however_often_they_are_set(family, bases):
    env = make(family)
    model, tasks = physics(env)[0], env.draw_tasks((0, 2000, 0))
    env.set_task(tasks[7])
    arrays = [getattr(model, name) for name in bases]
    np.testing.assert_array_equal(np.concatenate(arrays, axis=None), tasks[7])
    np.testing.assert_array_equal(env.draw_tasks((0, 2000, 0)), tasks)
    assert model.body_subtreemass[0] == pytest.approx(model.body_mass.sum())

    is_varied, sizes = tasks[0] > 0, [array.size for array in arrays]
    spans = tasks[:, is_varied].max(0) / tasks[:, is_varied].min(0)
    np.testing.assert_allclose(spans, np.repeat([*bases.values()], sizes)[is_varied] ** 6, 0.02)
    with pytest.raises(UserError, match="cannot be negative"):
        env.set_task(-tasks[0])


def test_the_walker_ends_when_it_falls():
    env = make("walker-param")
    step = env.reset(0)
    while not step.is_last:
        assert step.observation["state"][1] > 0.5
        step = env.step(np.ones(6))
    assert step.is_terminal and step.observation["state"][1] <= 0.5


def test_a_frame_shows_the_goal_where_it_is():
    env = Environment(EnvConfig("meta/grid", image_size=50, task_vector=(4, 1, 2, 2, 1)))
    frame = env.reset(0).observation["image"].astype(int)
    green = np.argwhere(frame[..., 1] > frame[..., 0] + 50).mean(0)
    np.testing.assert_allclose(green, (34.5, 44.5), atol=1)


def test_other_environments_and_names_are_refused():
    with pytest.raises(UserError, match="did you mean 'meta/ant-dir'"):
        settings.checked(EnvConfig("meta/antdir"))
    with pytest.raises(UserError, match=r"set_task: .* no family"):
        Environment(EnvConfig("gym/Pendulum-v1", "state", task_vector=(1,)))


class Tasked(gymnasium.Wrapper):
    def set_task(self, vector):
        self.unwrapped.g = vector[0]


def wrapped_family():
    return gymnasium.wrappers.TimeLimit(Tasked(gymnasium.make("Pendulum-v1")), 5)


def test_a_family_may_be_a_wrapper_among_others():
    env = Environment(EnvConfig(f"{__name__}:wrapped_family", task_vector=(3,)))
    assert env._simulator.env.unwrapped.g == 3
