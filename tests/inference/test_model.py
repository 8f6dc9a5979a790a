"""`load_model`, on a task whose units are far from an agent's own."""

import dataclasses
import functools
import json
import subprocess
import sys

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import jaxwm
from jaxwm import UserError
from jaxwm.inference.exporting import export
from jaxwm.runs.weights import read_weights
from tests.helpers import QUIET, small
from tests.toys import Cart

pytestmark = pytest.mark.usefixtures("without_pages")

OFFLINE = QUIET | {
    "env.name": Cart,
    "env.time_limit": 10,
    "steps": 0,
    "updates": 1500,
    "dataset.collect": "random",
    "dataset.episodes": 100,
    "replay.capacity": 2000,
    "evaluation.episodes": 1,
    "schedule.batch_size": 16,
    **dict.fromkeys(("eval_every", "checkpoint_every", "log_every"), 10**6),
}
DECAY = {"agent.optimiser.learning_rate": 1e-2, "agent.optimiser.decay_updates": 1500}
SETTINGS = {
    "planet": DECAY | {"agent.loss.free_nats": 0.1, "agent.loss.vector": 50.0},
    "dreamer": DECAY | {
        "updates": 3000,
        "agent.optimiser.decay_updates": 3000,
        "agent.optimiser.warmup_updates": 10,
        "agent.loss.observation": 300.0,
        "agent.loss.reward": 30.0,
        "agent.loss.free_nats": 0.1,
        "agent.model.belief": 32,
        "agent.model.hidden": 32,
        "agent.model.variables": 8,
        "agent.model.classes": 8,
        "agent.behaviour.horizon": 1,
        "schedule.batch_length": 8,
    },
    "tdmpc2": DECAY | {
        "updates": 3000,
        "agent.optimiser.decay_updates": 3000,
        "agent.model.hidden": 32,
        "agent.model.encoder": (32,),
        "agent.loss.reward": 3.0,
        "agent.loss.decay": 1.0,
        "schedule.batch_length": 6,
    },
    "core": DECAY | {
        "agent.model.head": (32,),
        "agent.model.hidden": 32,
        "agent.model.belief": 16,
        "agent.encoder.vector_hidden": (16,),
        "agent.loss.reward": 300.0,
        "agent.loss.reward_from": "prior",
        "agent.model.propagate_means": True,
        "agent.loss.kl": 3.0,
        "agent.loss.free_nats": 0.0,
        # The encoder must come to rest with the model that reads it.
        "agent.encoder_optimiser.learning_rate": 3e-3,
        "agent.encoder_optimiser.decay_updates": 1500,
        "agent.critic_trains_encoder": False,
        "schedule.batch_length": 8,
    },
    "mbpo": {
        "updates": 1,
        "agent.termination": "never",
        "agent.model.epochs": 30,
        "agent.model.epoch_batches": 20,
        "agent.model.optimiser.learning_rate": 1e-2,
    },
}  # fmt: skip
COSTLY = [pytest.mark.slow, pytest.mark.full]
ACTIONS = np.array([[1.5], [1.0], [-0.5], [0.5], [1.2]], np.float32)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def of(name, origin=0):
        folder = tmp_path_factory.mktemp(name)
        config = jaxwm.load_config(f"{name}:debug").preset(
            OFFLINE | SETTINGS[name] | {"env.options.origin": origin}
        )
        export(jaxwm.train(config, folder / "run"), folder / "model", with_model=True)
        return folder / "model"

    return of


@pytest.fixture
def model(exported):
    return cached_model(exported("planet"))


cached_model = functools.cache(jaxwm.load_model)


def started(model, origin=0):
    """The real task and the model's state, after three steps."""
    env = Cart(origin)
    latent = model.observe(env.reset(seed=0)[0])
    for action in ([0.0], [0.5], [-0.5]):
        latent = model.observe(env.step(np.array(action))[0], latent, action)
    return env, latent


def played(env, actions):
    steps = [env.step(action) for action in actions]
    return np.array([step[0]["place"] for step in steps]), np.array([step[1] for step in steps])


@pytest.mark.parametrize(
    "name", ["planet", *(pytest.param(x, marks=COSTLY) for x in SETTINGS if x != "planet")]
)
def test_it_follows_the_task_open_loop_and_plans_for_the_reward_or_another_goal(exported, name):
    # These two take vectors as they come, and cannot tell 98 from 103 after so short a training.
    origin = 100 if name in ("tdmpc2", "core") else 0
    model = cached_model(exported(name, origin) if origin else exported(name))
    env, latent = started(model, origin)
    future = model.imagine(latent, ACTIONS)
    places, rewards = played(env, ACTIONS)
    np.testing.assert_allclose(future.rewards, rewards, atol=0.25)
    assert future.continues.min() > 0.9
    env, latent = started(model, origin)
    assert played(env, model.plan(latent, horizon=5))[0][-1] + origin == pytest.approx(103, abs=1)

    env, latent = started(model, origin)
    goal = env.place[0] - 1
    plan = model.plan(latent, horizon=5, goal={"place": [goal - origin]})
    assert played(env, plan)[0][-1] + origin == pytest.approx(goal, abs=0.4)
    env, latent = started(model)

    def cost(observations, actions):
        return jnp.sum((observations["place"] - goal) ** 2)

    if name in ("tdmpc2", "core"):
        for refused in (lambda: future.observations, lambda: model.plan(latent, cost)):
            with pytest.raises(UserError, match=r"predicts no observations: .* no decoder"):
                refused()
        return
    np.testing.assert_allclose(future.observations["place"], places, atol=0.6)
    assert played(env, model.plan(latent, cost, 5))[0][-1] == pytest.approx(goal, abs=0.6)
    goal += 3  # The same function, with another value inside.
    env, latent = started(model)
    assert played(env, model.plan(latent, cost, 5))[0][-1] == pytest.approx(goal, abs=0.6)


@pytest.mark.parametrize("name", [pytest.param(x, marks=COSTLY) for x in SETTINGS])
def test_a_fresh_process_predicts_the_same(exported, name):
    code = (
        "import jaxwm, sys; model = jaxwm.load_model(sys.argv[1]);"
        "print(model.imagine(model.observe({'place': [98]}), [[1], [0]]).rewards.tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, exported(name)])
    model = cached_model(exported(name))
    expected = model.imagine(model.observe({"place": [98]}), [[1], [0]]).rewards
    np.testing.assert_allclose(json.loads(printed), expected, atol=1e-5)


def test_a_batch_equals_its_rows_and_a_rollout_goes_on_from_its_latent(model):
    _, latent = started(model)
    batch = model.imagine(latent, [ACTIONS, ACTIONS[::-1]])
    first = model.imagine(latent, ACTIONS[::-1][:2])
    rest = model.imagine(first.latent, ACTIONS[::-1][2:])
    assert batch.observations["place"].shape == (2, 5, 1) and type(batch.rewards) is np.ndarray
    np.testing.assert_allclose(batch.rewards[1], [*first.rewards, *rest.rewards], atol=1e-5)
    last = batch.observations["place"][:, -1]
    np.testing.assert_allclose(model.decode(batch.latent)["place"], last, 1e-6)
    seen = model.observe({"place": last}, batch.latent, [[0], [1]])
    alone = model.observe({"place": last[1]}, rest.latent, 1)
    np.testing.assert_allclose(seen.features[1], alone.features, atol=1e-4)


def test_a_seed_gives_samples_that_repeat(model):
    _, latent = started(model)
    one, again, other = (model.imagine(latent, [ACTIONS] * 2, seed=x).rewards for x in (1, 1, 2))
    assert (one == again).all() and (one != other).all() and (one[0] != one[1]).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: m.imagine(x, [0.5, 0.5]), r"shape \[T, 1\] or \[N, T, 1\], got \[2\]"),
        (lambda m, x: m.imagine(x, [[-1.0]]), "is -1, outside -0.5 to 1.5"),
        (lambda m, x: m.imagine(x, [[np.nan]]), "not finite"),
        (lambda m, x: m.imagine(x, ACTIONS, seed=-1), "seed must be"),
        (lambda m, x: m.imagine({"place": [98]}, ACTIONS), "expected a state"),
        (lambda m, x: m.observe({"place": [98]}, x), "or neither"),
        (lambda m, x: m.observe({"spot": [98]}), "only keys"),
        (lambda m, x: m.plan(x, horizon=0), "horizon must be"),
        (lambda m, x: m.plan(x, lambda o, a: a, 5), r"one number, not \[5, 1\]"),
        (lambda m, x: m.as_env(gymnasium.make("Pendulum-v1")), "does not fit"),
    ],
)
def test_mistakes_are_named(model, call, message):
    with pytest.raises(UserError, match=message):
        call(model, started(model)[1])


def test_what_holds_no_model_is_refused_and_a_model_export_still_acts(exported, tmp_path):
    export(exported("planet").with_name("run"), tmp_path / "policy")
    with pytest.raises(UserError, match="holds only a policy; export with --model"):
        jaxwm.load_model(tmp_path / "policy")
    with pytest.raises(UserError, match="learns no world model"):
        jaxwm.load_model(jaxwm.train(small(), tmp_path / "run"))
    assert jaxwm.load_policy(exported("planet")).action_repeat == 1


@pytest.mark.filterwarnings("ignore:.*(infinity|normalized space|not having a spec)")
def test_as_an_environment_it_passes_gymnasiums_checker(exported, model):
    for starts in Cart(), exported("planet").with_name("run") / "dataset":
        check_env(env := model.as_env(starts))
        assert 95 <= env.reset(seed=0)[0]["place"] <= 101
        assert [env.step([0.0])[3] for _ in range(10)] == [False] * 9 + [True]


@pytest.mark.slow
@pytest.mark.full
def test_sac_that_is_trained_inside_it_does_well_on_the_real_task(model, tmp_path):
    changes = {
        "env.name": lambda: model.as_env(Cart()),
        **dict.fromkeys(("steps", "eval_every", "checkpoint_every"), 1500),
        "schedule.random_steps": 300,
        "schedule.every": 20,
        "schedule.updates": 20,
        "schedule.batch_size": 32,
        "agent.inputs.normalise": True,
        "agent.discount": 0.7,
        "agent.critic.target_rate": 0.1,
        **{f"agent.{x}.hidden": (32,) for x in ("actor", "critic")},
        **{f"agent.{x}.optimiser.learning_rate": 1e-2 for x in ("actor", "critic")},
    }
    run = jaxwm.train(jaxwm.load_config("sac:debug", QUIET | changes), tmp_path)
    result = jaxwm.evaluate(run, 20, overrides={"env.name": Cart})
    optimum = []
    for seed in result["seeds"]:
        start = Cart().reset(seed=seed)[0]["place"]
        optimum.append(np.sum(1 - np.maximum(103 - start - 1.5 * np.arange(1, 11), 0) / 4))
    assert result["mean_return"] > 0.9 * np.mean(optimum)


def test_a_policy_acts_on_a_batch_as_on_each_alone_and_heeds_the_action_taken(exported):
    policy = jaxwm.load_policy(exported("planet"))
    places = np.array([[[96.0], [104.0]], [[97.0], [103.0]]])

    def second_action(seed, places, **options):
        _, state = policy.act({"place": places[0]}, policy.initial_state(seed))
        return policy.act({"place": places[1]}, state, **options)

    both, _ = second_action([5, 6], places)
    alone, state = second_action(6, places[:, 1])
    assert both.shape == (2, 1) and both[1] == pytest.approx(alone, abs=1e-4)
    _, clamped = second_action(6, places[:, 1], taken=[1.5])
    assert not np.allclose(clamped.carry.latent.belief, state.carry.latent.belief, atol=1e-3)

    restarted, _ = second_action([5, 4], places, is_first=[False, True])
    fresh, _ = policy.act({"place": places[1, 1]}, policy.initial_state(6))
    np.testing.assert_allclose(restarted, [both[0], fresh], atol=1e-4)
    with pytest.raises(UserError, match=r"expected shape \(2, 1\), got shape \(3, 1\)"):
        policy.act({"place": np.zeros((3, 1))}, policy.initial_state([0, 1]))


@pytest.mark.parametrize("penalty", [jnp.inf, 1e6])
def test_a_plan_is_one_that_its_cost_allows(model, penalty):
    def cost(_, actions):
        first = abs(actions[0, 0] - 0.5)
        return jnp.where(first < 0.5, penalty, first)

    latent = started(model)[1]
    for seed in range(5):
        plan = model.plan(latent, cost, horizon=5, iterations=2, seed=seed)
        assert 0.5 <= abs(plan[0, 0] - 0.5) < 0.55


@pytest.mark.parametrize(
    ("cost", "cause"),
    [
        (lambda _, actions: np.sum(np.square(np.asarray(actions))), "jax.numpy in place of NumPy"),
        (lambda _, actions: 1.0 if actions[0, 0] > 0 else 0.0, "jnp.where in place of if"),
        (lambda _, actions: None, "cost returned None"),
        (lambda _, actions: (actions.sum(), 1), "one number, not a tuple"),
        (lambda _, actions: jnp.inf, "found no plan"),
        (5, "cost must be a function, not 5"),
    ],
)
def test_a_mistake_in_a_cost_is_named(model, cost, cause):
    with pytest.raises(UserError, match=cause):
        model.plan(started(model)[1], cost, horizon=5, iterations=1)


def test_a_state_suits_only_a_model_with_the_same_weights(model, exported):
    latent, weights = started(model)[1], read_weights(exported("planet"))
    assert jaxwm.Model(weights).decode(latent)
    doubled = dataclasses.replace(weights, arrays={k: 2 * x for k, x in weights.arrays.items()})
    with pytest.raises(UserError, match="another model's"):
        jaxwm.Model(doubled).decode(latent)


def test_more_imagined_steps_than_fit_are_refused(model, monkeypatch):
    monkeypatch.setattr("jaxwm.machine.room_now", lambda: 5 * 2**30)
    latent = started(model)[1]
    with pytest.raises(UserError, match="100,000,000 imagined steps need"):
        model.imagine(latent, np.broadcast_to(0.0, (100_000, 1000, 1)))
    with pytest.raises(UserError, match="1,000,000,000 imagined steps need"):
        model.plan(latent, horizon=1000, candidates=10**6)
