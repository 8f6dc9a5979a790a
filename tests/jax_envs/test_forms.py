"""The forms of JAX environments, and the mistakes in them."""

import collections
import types

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jaxwm
from examples.jax_env import CartPole, State
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.pool import Pool
from jaxwm.envs.spaces import read_spec
from jaxwm.imports import as_reference
from jaxwm.jax_envs import environment, forms
from jaxwm.jax_envs.forms import adapt
from tests.helpers import QUIET, assert_same_run, require_playground


def compiled(name, **keys):
    with Pool(EnvConfig(as_reference(name), "state", **keys)) as pool:
        return pool.compiled


def test_the_example_is_gymnasiums_cartpole():
    theirs, ours = gymnasium.make("CartPole-v1"), CartPole()
    state, done, rng = State(theirs.reset(seed=0)[0], 0, 0), False, np.random.default_rng(0)
    while not done:
        state = ours.step(state, action := rng.integers(2))
        observation, reward, done, _, _ = theirs.step(action)
        np.testing.assert_allclose(state.obs, observation, atol=1e-5)
        assert (state.reward, state.done) == (reward, done)


@pytest.mark.parametrize("name", ["Clock", "gymnax_pair"])
@pytest.mark.parametrize(("actions", "is_terminal"), [((0, 0, 0), False), ((0, 1), True)])
def test_gymnax_and_craftax_keep_the_last_observation_and_the_kind_of_ending(
    name, actions, is_terminal
):
    env = compiled(f"tests.jax_envs.toys:{name}")
    physics, _, _ = env.reset(np.uint32(0))
    noise = set()
    for steps, action in enumerate(actions):
        physics, outcome = env.step(physics, steps, np.eye(2)[action])
        noise.add(float(outcome.observation["state"][1]))
        assert outcome.is_last == (steps + 1 == len(actions)) and outcome.metrics == {"coins": 2}
    assert outcome.is_terminal == is_terminal
    assert outcome.observation["state"][0] == len(noise) == len(actions)


@pytest.mark.parametrize(
    "action",
    [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3]), spaces.Box(-3, 5, (2, 1))],
)
def test_conversions_equal_those_of_the_host(action):
    entries = {
        "stack": spaces.Box(0, 1, (2, 9, 8, 3)),
        "choice": spaces.MultiDiscrete([3, 2], start=[1, 0]),
        "bits": spaces.MultiBinary(3),
    }
    spec = read_spec(space := spaces.Dict(entries, seed=0), action, None)
    observation, scores = space.sample(), np.random.default_rng(0).normal(size=spec.action.size)
    for entry in spec.entries:
        ours = entry.for_agent(environment.find_entry(entry, observation))
        np.testing.assert_array_equal(ours, entry.encode(observation), strict=True)
    np.testing.assert_allclose(
        environment.decode_action(spec.action, scores), spec.action.decode(scores), 1e-6
    )
    keys = jax.random.split(jax.random.key(0), 2000)
    drawn = jax.vmap(lambda key: environment.random_action(spec.action, key))(keys)
    counts = spec.action.choices and np.array(spec.action.choices.counts)
    expected = 0 if counts is None else 1 / np.repeat(counts, counts)
    np.testing.assert_allclose(drawn.mean(0), expected, atol=0.04)


Wrapped = collections.namedtuple("Wrapped", "obs reward done info")
Short = collections.namedtuple("Short", "obs reward")
ZERO = jnp.zeros(())


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        (Short(ZERO, 0), lambda x: x, "needs obs, reward and done, and this Short has no done"),
        (
            State(ZERO, 0, 0),
            lambda x: x._replace(obs=jnp.ones(2)),
            r"obs has shape \(\) after reset",
        ),
        (State(ZERO, jnp.zeros(5), 0), lambda x: x, "reward: expected one number.*not be batched"),
        (State(ZERO, 0, 0), lambda x: x if x.obs > 0 else None, "TracerBoolConversionError"),
        (Wrapped(ZERO, 0, 0, {}), lambda x: x._replace(info={"t": 1}), "they differ in info.t"),
        (Wrapped(ZERO, 0, 0, {"first_obs": 0}), lambda x: x, "wrapped to reset itself"),
    ],
)
def test_mistakes_are_named_before_anything_runs(first, later, message):
    class Faulty:
        action_size = 1

        def reset(self, key):
            return first

        def step(self, state, action):
            return later(state)

    with pytest.raises(jaxwm.UserError, match=message):
        compiled(Faulty)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env.timeout": 5}, "env.timeout would do nothing: a JAX environment runs on"),
        ({"env.name": "playground/CartpoleBalance", "env.observation": "pixels"}, "show no pixels"),
    ],
)
def test_keys_that_cannot_apply_are_refused(tmp_path, changes, message):
    with pytest.raises(jaxwm.UserError, match=message):
        jaxwm.train(jaxwm.load_config("ppo:debug", {"env.name": CartPole} | changes), tmp_path)


def test_integers_of_a_reset_become_floats_however_late_and_brax_may_truncate():
    class Late:
        action_size = 1

        def reset(self, key):
            return Wrapped(0, 0, 0, {"x": 0, "truncation": 0})

        def step(self, state, action):
            is_late = state.obs > 0
            info = {"x": state.info["x"] + action[0], "truncation": is_late}
            return Wrapped(state.info["x"], state.obs, is_late, info)

    env = compiled(Late)
    physics, _, _ = env.reset(np.uint32(0))
    for steps in range(3):
        physics, outcome = env.step(physics, steps, np.array([0.25]))
    assert (outcome.observation["state"], outcome.reward) == (0.5, 0.25)
    assert outcome.is_last and not outcome.is_terminal


def test_a_reset_that_simulates_is_not_cheap():
    class Settling(CartPole):
        def reset(self, key):
            return jax.lax.fori_loop(0, 200, lambda _, x: self.step(x, 0), super().reset(key))

    assert compiled(CartPole).has_cheap_reset and not compiled(Settling).has_cheap_reset


@pytest.mark.slow
@pytest.mark.parametrize("back_end", ["jax", pytest.param("warp", marks=pytest.mark.full)])
def test_a_playground_task_trains_resumes_and_is_filmed(back_end, tmp_path):
    require_playground()
    changes = {"env.name": "playground/CartpoleBalance", "env.count": 2, "report.videos": 1}
    config = jaxwm.load_config("ppo:debug", QUIET | changes | {"env.options.impl": back_end})
    unbroken = jaxwm.train(config, tmp_path / "unbroken")
    stopped = jaxwm.train(config, tmp_path / "stopped", lambda row: row["env_steps"] > 20)
    assert_same_run(jaxwm.train(config, stopped), unbroken)
    assert list(unbroken.glob("videos/*/episode-000.mp4"))
    assert {
        row["train/length"] for row in jaxwm.read_metrics(unbroken) if "train/length" in row
    } == {20}
    with pytest.raises(jaxwm.UserError, match="did you mean 'playground/WalkerWalk'"):
        compiled("playground/walker-walk")


@pytest.mark.slow
@pytest.mark.full
def test_warp_moves_and_pays_the_walker_as_mjx_does():
    """Its reward reads a sensor whose type is beyond a mask of 32 bits."""
    require_playground()
    results = []
    for options in ({}, {"impl": "warp", "naconmax": 400}):
        env = forms.load_playground(EnvConfig("playground/WalkerWalk", "state", options=options))
        state = jax.jit(env.reset)(jax.random.key(0))
        state = jax.jit(env.step)(state, np.full(6, 0.5, np.float32))
        results.append((state.obs, state.data.sensordata))
    chex.assert_trees_all_close(*results, rtol=0.02, atol=0.02)


def test_physics_has_full_precision_and_other_products_do_not():
    def state(x):
        return {"obs": x @ x, "reward": 0.0, "done": False}

    env = types.SimpleNamespace(
        reset=lambda key: state(jax.random.normal(key, (2, 2))),
        step=lambda old, action: state(old["obs"]),
        action_size=1,
    )
    form, ones = adapt(env, EnvConfig()), np.ones((2, 2), np.float32)
    calls = [(form.reset, jax.random.key(0)), (form.step, state(ones), 0.0), (state, ones)]
    texts = [jax.jit(function).lower(*inputs).as_text() for function, *inputs in calls]
    assert ["HIGHEST" in text for text in texts] == [True, True, False]
