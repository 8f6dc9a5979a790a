import importlib.util

import numpy as np
import pytest

from jaxwm import UserError
from jaxwm.envs import tasks
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.pool import Pool
from jaxwm.envs.simulators import make_simulator

NEEDS_ROBOTICS = pytest.mark.skipif(
    not importlib.util.find_spec("gymnasium_robotics"), reason="needs the robotics extra"
)


@pytest.mark.parametrize(
    ("name", "size", "ends"),
    [
        ("Hopper-v5", 11, True),
        ("Walker2d-v5", 17, True),
        ("AntTruncatedObs-v5", 27, True),
        ("HumanoidTruncatedObs-v5", 45, True),
        ("InvertedPendulum-v5", 4, True),
        ("HopperNoTermination-v5", 11, False),
        ("Walker2dNoTermination-v5", 17, False),
        pytest.param("AdroitHandDoor-v1", 39, False, marks=NEEDS_ROBOTICS),
        pytest.param("FrankaKitchen-v1", 59, False, marks=NEEDS_ROBOTICS),
    ],
)
def test_each_rule_agrees_with_its_simulator(name, size, ends):
    config, rng, steps = EnvConfig(f"gym/{name}", "state"), np.random.default_rng(0), []
    with Pool(config) as pool:
        for episode in range(10 if ends else 1):
            step, start = pool.call("reset", {0: episode})[0], len(steps)
            while not step.is_last and len(steps) - start < 100:
                steps.append(step := pool.call("step", {0: pool.spec.action.sample(rng)})[0])
    states = np.stack([step.observation["state"] for step in steps])
    predicted = tasks.termination_rule(tasks.termination(config))({"state": states})
    assert states.shape[1] == size and predicted.any() == ends
    assert predicted.tolist() == [step.is_terminal for step in steps]
    assert ("success" in step.infos[0]) == config.task.startswith(("Adroit", "Franka"))


def test_the_mountain_cars_rule_agrees_with_its_simulator_on_a_run_to_the_goal():
    config = EnvConfig("gym/MountainCarContinuous-v0", "state")
    with Pool(config) as pool:
        steps = [pool.call("reset", {0: 0})[0]]
        while not steps[-1].is_last:
            push = np.where(steps[-1].observation["state"][1:] < 0, -1, 1).astype(np.float32)
            steps.append(pool.call("step", {0: push})[0])
    states = np.stack([step.observation["state"] for step in steps])
    predicted = tasks.termination_rule(tasks.termination(config))({"state": states})
    assert predicted.tolist() == [step.is_terminal for step in steps] and predicted[-1]


def test_a_large_negative_or_missing_value_ends_a_hopper():
    states = np.tile(np.array([1.2, *[0] * 10]), (3, 1))
    states[1:, 5] = -101, np.nan
    assert tasks.TERMINATION_RULES["hopper"]({"state": states}).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("dmc/walker-walk", {}, "never"),
        ("gym/Pendulum-v1", {}, "never"),
        ("gym/InvertedDoublePendulum-v5", {}, None),
        ("my.hopper:Hopper", {}, None),
        ("gym/Hopper-v5", {"healthy_reward": 0}, "hopper"),
        ("gym/Hopper-v5", {"terminate_when_unhealthy": False}, "never"),
        ("gym/Hopper-v5", {"healthy_z_range": [0, 9]}, None),
    ],
)
def test_a_rule_is_never_guessed(name, options, expected):
    assert tasks.termination(EnvConfig(name, options=options)) == expected


def test_an_unknown_rule_is_refused():
    with pytest.raises(UserError, match="did you mean 'hopper'"):
        tasks.termination_rule("hoper")


def test_normalised_scores():
    cheetah = EnvConfig("gym/HalfCheetah-v5")
    scores = [tasks.normalised_score(cheetah, x) for x in (-280.18, 12135)]
    assert scores == pytest.approx([0, 100], abs=1e-3)
    assert tasks.normalised_score(EnvConfig("gym/Pendulum-v1"), 0) is None


@NEEDS_ROBOTICS
def test_kitchen_observes_its_arm_as_the_simulator_has_it():
    config = EnvConfig("gym/FrankaKitchen-v1", "state", options={"robot_noise_ratio": 0})
    simulator = make_simulator(config, None)
    simulator.reset(0)
    observation, *_ = simulator.step(np.full(9, 0.5))
    data = simulator.env.unwrapped.data
    np.testing.assert_allclose(observation[:18], [*data.qpos[:9], *data.qvel[:9]])
    assert data.qvel[:9].any()
