"""What runs is the environment that the user returned, or it is refused by name."""

import dataclasses
import types

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnasium import spaces, wrappers

import jaxwm
from jaxwm import UserError
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.pool import Pool
from jaxwm.evaluation import evaluator
from jaxwm.evaluation.evaluator import evaluator_class
from jaxwm.imports import as_reference
from jaxwm.inference.actor import Actor
from jaxwm.runs import migrations
from tests.helpers import QUIET
from tests.jax_envs.toys import Clock, Drifter, DrifterConfig, GymnaxClock
from tests.toys import Echo


def pool_of(factory, **keys):
    return Pool(EnvConfig(as_reference(factory), "state", **keys))


def played(factory, **keys):
    """The metrics of one episode, which are the same on the host as on the devices."""
    with pool_of(factory, **keys) as pool:
        evaluator = evaluator_class(pool)(pool, Actor(Drifter()), 0, 50)
        episodes = [*evaluator.at_random(1), *evaluator._random_player().run(None, 1)]
    assert episodes[0].stats.values().keys() >= episodes[1].stats.values().keys()
    assert episodes[0].stats.simulator_steps and episodes[1].stats.simulator_steps
    return episodes[0].stats.values(), episodes[1].stats.values()


class Centred(gymnasium.ObservationWrapper):
    mean = 0

    def observation(self, observation):
        self.mean += 0.1 * (observation - self.mean)
        return observation - self.mean


@pytest.mark.parametrize("wrap", [wrappers.NormalizeObservation, wrappers.NormalizeReward, Centred])
def test_a_wrapper_whose_state_would_change_a_score_is_refused(wrap):
    def make():
        return wrappers.TimeLimit(wrap(Echo()), 5)

    with pytest.raises(UserError, match=f"wrapper {wrap.__name__} "), pool_of(make) as pool:
        evaluator.check_seeding(pool)
    with pool_of(make, stateful_wrappers=True) as pool:
        evaluator.check_seeding(pool)


def test_frozen_statistics_and_noise_are_no_state():
    def make():
        env = wrappers.NormalizeObservation(Echo())
        env.update_running_mean = False
        return wrappers.TransformObservation(env, lambda x: x + np.random.normal(), None)

    with pool_of(make) as pool:
        evaluator.check_seeding(pool)
        assert pool.call("reset", {0: 0})[0].observation["state"].shape == (2,)


class Steady(Clock):
    """Every action goes on."""

    def step_env(self, key, time, action, params):
        return super().step_env(key, time, 0, params)

    def reset(self, key, params):
        return self.reset_env(key, params)


class Wrapper:
    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)


class Generous(Wrapper):
    def step(self, *arguments):
        observation, state, reward, *rest = self._env.step(*arguments)
        return observation, state, 10 * reward, *rest


class GenerousSubclass(Steady):
    def step(self, *arguments):
        observation, state, reward, *rest = super().step(*arguments)
        return observation, state, 10 * reward, *rest


class SteadyGymnax(Steady, GymnaxClock):
    def step_env(self, *arguments):
        observation, state, reward, _, info = super().step_env(*arguments)
        return observation, state, reward, False, info


@pytest.mark.parametrize(
    "make",
    [
        lambda: Generous(Steady()),
        lambda: (Wrapper(Generous(SteadyGymnax())), GymnaxClock.default_params),
        GenerousSubclass,
    ],
)
def test_a_gymnax_wrapper_takes_effect(make):
    for values in played(make):
        assert values == {"return": 30, "length": 3, "info/coins": 6}


class Restarts(Wrapper):
    def step(self, key, state, action, params):
        self._env.reset(key, params)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Restarts(Steady()), "wrapped to reset itself"),
        (lambda: type("NormalizeVecReward", (Wrapper,), {})(Steady()), "NormalizeVecReward keeps"),
        (lambda: type("Room", (Still,), {"__module__": "navix.rooms"})(), "ToGymnax"),
        (lambda: Still(action_repeat=4), "action_repeat of 4"),
    ],
)
def test_what_cannot_run_as_it_was_given_is_refused(make, cause):
    with pytest.raises(UserError, match=cause):
        pool_of(make)


@struct.dataclass
class CraftaxParams:
    max_timesteps: int = 1000


class Achieving(Steady):
    default_params = CraftaxParams()

    def step_env(self, *arguments):
        *result, done, _ = super().step_env(*arguments)
        return *result, done, {"Achievements/wood": 100.0 * done}


def test_craftax_reports_its_achievements_at_the_users_time_limit():
    for values in played(Achieving, time_limit=5):
        assert values == {"return": 5, "length": 5, "info/Achievements/wood": 100}


class Still:
    """Playground's form. It shows `later` from its second step on, and succeeds at that one."""

    action_size = 1

    def __init__(self, space=None, first=0.0, later=0.0, **config):
        self._config = types.SimpleNamespace(**{"episode_length": 10} | config)
        self.observation_space = space or spaces.Box(-1, 1, (1,))
        self.first, self.later = (jnp.full(self.observation_space.shape, x) for x in (first, later))

    def reset(self, key):
        return self.at(jnp.int32(0))

    def step(self, state, action):
        return self.at(state["time"] + 1)

    def at(self, time):
        observation, metrics = (
            jnp.where(time < 2, self.first, self.later),
            {"is_success": time == 2},
        )
        return {"obs": observation, "reward": 1.0, "done": False, "metrics": metrics, "time": time}


@pytest.mark.parametrize(("limit", "length", "final"), [(None, 10, 0), (2, 2, 1), (12, 12, 0)])
def test_a_playground_tasks_own_length_ends_its_episodes(limit, length, final):
    for values in played(Still, time_limit=limit, action_repeat=3):
        assert values == {"return": length, "length": length, "final_success": final, "success": 1}


MISFITS = [
    (spaces.Box(0, 255, (8, 8, 3), np.uint8), 0.5),
    (spaces.Box(0, 1, (8, 8, 3)), 255.0),
    (spaces.Box(0, 1, (8, 8, 3)), 0.503),
    (spaces.Discrete(4), 4),
]


@pytest.mark.parametrize(("space", "value"), MISFITS)
def test_a_jax_observation_outside_its_space_is_refused_as_on_the_host(space, value):
    with pytest.raises(UserError, match=r"reset: observation '\w+'"):
        pool_of(lambda: Still(space, first=value))
    with pytest.raises(UserError, match=r"observation '\w+': expected"):
        played(lambda: Still(space, later=value))


def test_a_misfit_stops_a_run_and_never_reaches_its_replay(tmp_path):
    space, value = MISFITS[-1]
    changes = QUIET | {"env.name": lambda: Still(space, later=value), "steps": 50}
    with pytest.raises(UserError, match="'state': expected values within"):
        jaxwm.train(jaxwm.Config(DrifterConfig()).override(changes), tmp_path)
    for chunk in tmp_path.glob("replay/*.npz"):
        assert np.load(chunk)["observation/state"].any(1).all()
    assert any(tmp_path.glob("replay/*.npz"))


class Sensors(Echo):
    def __init__(self, shape):
        super().__init__()
        self.observation_space = spaces.Box(0, 1, shape)

    def reset(self, *, seed=None, options=None):
        shape = self.observation_space.shape
        return np.linspace(0.5005, 0.503, np.prod(shape), dtype="f").reshape(shape), {}


def test_readings_are_never_rounded_to_bytes_unasked():
    def first(shape, **keys):
        with pool_of(lambda: Sensors(shape), **keys) as pool:
            return pool.call("reset", {0: 0})[0].observation

    assert len(set(first((24, 8))["state"])) == 24 * 8
    with pytest.raises(UserError, match=r"env\.images=image"):
        first((24, 8, 3))
    assert len(set(first((24, 8, 3), images=())["state"])) == 24 * 8 * 3
    assert (first((24, 8), images=("image",))["image"] == 128).all()
    with pytest.raises(UserError, match=r"unknown entry in env\.images 'camera'"):
        first((24, 8), images=("camera",))


def test_an_earlier_run_keeps_the_images_that_it_guessed():
    with pool_of(lambda: Sensors((24, 8)), images=("image",)) as pool:
        stored = {"env": {"name": "a:b", "observation": "pixels"}}
        stored["spec"] = dataclasses.asdict(pool.spec)
    assert migrations.guessed_images(stored) == {"env.images": ["image"]}


def test_a_tensor_in_info_is_reported():
    torch = pytest.importorskip("torch")

    class Tensors(Echo):
        def step(self, action):
            info = {"success": torch.tensor([self.t == 1]), "heat": jax.numpy.ones(())}
            return *super().step(action)[:4], info | {"pose": torch.ones(3)}

    values = played(Tensors)[0]
    assert (values["success"], values["final_success"], values["info/heat"]) == (1, 0, 10)
    assert "info/pose" not in values
