import contextlib
import subprocess
import sys
from unittest import mock

import numpy as np
import psutil
import pytest

from jaxwm import UserError
from jaxwm.envs.config import EnvConfig, published_action_repeat
from jaxwm.envs.environment import Environment, PhysicsFailure
from jaxwm.envs.pool import Pool
from jaxwm.envs.simulators import SuiteSimulator
from tests.helpers import ROOT

ACTION = np.zeros(1, np.float32)


def counter(options=None, **settings):
    return EnvConfig("tests.toys:Counter", options=options or {}, **settings)


def play(pool, decisions=3):
    everyone = range(pool.count)
    pool.call("reset", dict.fromkeys(everyone, 0))
    return [pool.call("step", dict.fromkeys(everyone, ACTION)) for _ in range(decisions)]


def is_gone(pid, seconds=20):
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        for _ in range(10 * seconds):
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(0.1)
        return False
    return True


def test_an_action_repeat_stops_at_the_end_of_the_episode():
    with Pool(counter(action_repeat=4)) as pool:
        steps = [result[0] for _ in range(3) for result in play(pool)]
    assert [step.reward for step in steps] == [4, 4, 2] * 3
    assert [step.is_last for step in steps] == [False, False, True] * 3
    assert sum(step.simulator_steps for step in steps) == 30


@pytest.mark.parametrize(
    ("options", "time_limit", "expected"),
    [
        ({"lengths": [3], "terminates": True}, 3, True),
        ({"lengths": [3]}, None, False),
        ({}, 3, False),
    ],
)
def test_only_a_termination_is_terminal(options, time_limit, expected):
    with Pool(counter(options, time_limit=time_limit)) as pool:
        last = play(pool)[-1][0]
    assert last.is_last and last.is_terminal == expected


def test_a_dm_env_factory():
    env = Environment(EnvConfig("tests.toys:DmPoint"))
    np.testing.assert_equal(env.reset(0).observation, {"mode": [1, 0, 0], "x": [0]})
    first, second = env.step(np.array([1, 0])), env.step(np.array([1, 1]))
    assert (first.reward, first.is_last, second.reward, second.is_terminal) == (2, False, 4, True)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan reward", "reward: expected a finite float32 number, got nan"),
        ("old api", r"expected Gymnasium's \(observation, .*\), got a 4-tuple"),
        ("vanish", r"observation 'count': expected shape \(3,\), got only keys \['other'\]"),
        ("shape", r"observation 'count': expected shape \(3,\), got shape \(2,\)"),
        ("overflow", "observation 'count': expected finite float32 values, got 1e"),
        ("raise", r"KeyError: 'gripper' \(toys.py:\d+\)"),
    ],
)
def test_a_fault_is_named_in_one_line(fault, message):
    expected = rf"^environment 0 \(tests.toys:Counter\), step 3: {message}"
    with Pool(counter({"fault": fault, "at": 3})) as pool, pytest.raises(UserError, match=expected):
        play(pool)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("dmc/cartpole-swingp", "did you mean 'dmc/cartpole-swingup'"),
        ("gym/Pendulm-v1", "did you mean 'gym/Pendulum-v1'"),
        ("tests.toys:Countr", "did you mean 'tests.toys:Counter'"),
        ("tests.nowhere:make", "No module named 'tests.nowhere'"),
        ("os:getcwd", "expected a Gymnasium, dm_env or JAX environment, got str"),
    ],
)
def test_a_wrong_name_gets_the_nearest(name, message):
    with pytest.raises(UserError, match=message):
        Pool(EnvConfig(name, "state"))


def test_workers_equal_local_environments_and_survive_physics_errors():
    results = []
    for workers in (False, True):
        with Pool(counter({"fault": "physics", "at": 2}, count=2, workers=workers)) as pool:
            results.append(play(pool))
    np.testing.assert_equal(*results)
    assert isinstance(results[1][1][0], PhysicsFailure)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "step 2: KeyError"),
        ("die", "died in step with exit status 3"),
        ("hang", "hung in step"),
    ],
)
def test_a_failing_worker_is_named_and_leaves_no_orphans(fault, message, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxwm.envs.pool._CLOSE_SECONDS", 1)
    config = counter({"fault": fault, "at": 2, "pids": str(tmp_path)}, count=2, timeout=2)
    with pytest.raises(UserError, match=f"environment 0 .*{message}"), Pool(config) as pool:
        play(pool)
    pids = [int(path.name) for path in tmp_path.iterdir()]
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))


def test_a_late_answer_is_never_taken_for_the_next():
    with Pool(EnvConfig("tests.toys:Echo", options={"pause": 2}, workers=True, timeout=1)) as pool:
        with pytest.raises(UserError, match="hung in step"):
            play(pool)
        with pytest.raises(UserError, match="hung earlier"):
            pool.call("reset", {0: 0})


@pytest.mark.parametrize("renders", [True, False])
def test_a_worker_that_hangs_while_it_may_render_is_told_of_osmesa(renders, monkeypatch):
    monkeypatch.setattr("jaxwm.envs.pool._CLOSE_SECONDS", 0.1)
    monkeypatch.setenv("MUJOCO_GL", "egl")
    config = counter({"fault": "hang", "at": 2}, workers=True, timeout=1)
    with Pool(config, 8 if renders else None) as pool, pytest.raises(UserError) as caught:
        play(pool)
    assert ("MUJOCO_GL=osmesa" in str(caught.value)) == renders


def test_a_hung_worker_dies_with_a_killed_parent_and_neither_imports_jax(tmp_path):
    script = f"""
import os, sys, numpy as np
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.pool import Worker
import jaxwm.data.replay, jaxwm.data.dataset, jaxwm.envs.pool
options = dict(fault="hang", pids={str(tmp_path)!r})
worker = Worker(EnvConfig("tests.toys:Counter", options=options), 0, None)
worker.receive()
worker.send("reset", 0)
assert "jax" not in sys.modules
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert is_gone(int(next(tmp_path.iterdir()).name))


def test_dm_control_renders_once_per_decision_and_repeats_under_a_seed():
    config = EnvConfig("dmc/cartpole-swingup", action_repeat=8)
    with Pool(config) as pool:
        with mock.patch.object(
            SuiteSimulator, "render", autospec=True, side_effect=SuiteSimulator.render
        ) as render:
            first = play(pool)
        assert render.call_count == 4
        pool.call("reset", {0: 5})
        np.testing.assert_equal(play(pool), first)
    # JAX and a renderer are running here, and workers still draw the same frames.
    with Pool(EnvConfig("dmc/cartpole-swingup", action_repeat=8, workers=True)) as pool:
        np.testing.assert_equal(play(pool), first)


@pytest.mark.parametrize("task", ["cartpole-swingup", "walker-walk"])
def test_frames_stay_close_to_stock_dm_control(task):
    with Pool(EnvConfig(f"dmc/{task}")) as pool:
        ours = pool.call("reset", {0: 3})[0].observation["image"]
    from dm_control import suite

    stock = suite.load(*task.split("-"), task_kwargs={"random": 0})
    stock.task.random.seed(3)
    stock.reset()
    theirs = stock.physics.render(64, 64, 0)
    stock.physics.free()
    assert theirs.std() > 10 and np.abs(ours - theirs.astype(float)).mean() < 0.2


def test_the_documented_recipe_draws_the_frames_that_a_policy_saw():
    with Pool(EnvConfig("dmc/cartpole-swingup", image_size=32, rendering="fast")) as pool:
        expected = pool.call("reset", {0: 3})[0].observation["image"]
    blocks = (ROOT / "docs/exporting.md").read_text().split("```")
    names = {}
    exec(next(b for b in blocks if "suite.load" in b).removeprefix("python"), names)
    names["env"].physics.free()
    np.testing.assert_array_equal(names["observation"], expected)


def test_gymnasium_from_pixels():
    with Pool(EnvConfig("gym/Pendulum-v1", image_size=20)) as pool:
        frame = play(pool)[-1][0].observation["image"]
    assert frame.shape == (20, 20, 3) and frame.std() > 10


def test_the_published_repeats_follow_the_task():
    names = ("dmc/cartpole-balance", "dmc/ball_in_cup-catch", "dmc/walker-walk", "gym/Pendulum-v1")
    assert [published_action_repeat(EnvConfig(name)) for name in names] == [8, 4, 2, 1]


def test_a_factory_that_cannot_render_is_told_what_to_install(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    with Pool(counter({"fault": "no gl"})) as pool, pytest.raises(UserError, match="apt-get"):
        play(pool)


def test_a_state_task_needs_no_gl(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "broken")
    with Pool(EnvConfig("dmc/cartpole-swingup", "state", workers=True)) as pool:
        assert play(pool)[-1][0].observation.keys() == {"position", "velocity"}
