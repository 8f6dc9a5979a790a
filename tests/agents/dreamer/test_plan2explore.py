import jax
import numpy as np
import optax
import pytest

import jaxwm
from jaxwm.data import rows
from jaxwm.nn.distributions import GumbelOneHots
from tests.agents.dreamer.example import example

SETTINGS = {"preset": "plan2explore", "ensemble__members": 4, "ensemble__hidden": (32,)}


@pytest.fixture(scope="module")
def tiny():
    return example(**SETTINGS)


def test_the_ensemble_reads_the_action_taken_and_no_step_across_episodes(tiny):
    agent, state, batch, _ = tiny
    rng = np.random.default_rng(0)
    features, states = rng.normal(size=(2, 5, 22)), rng.normal(size=(2, 5, 6))

    def loss(action):
        own = batch._replace(action=action)
        return agent.ensemble_loss(state.params["ensemble"], own, features, states)

    is_read = jax.jit(jax.grad(loss))(batch.action / 10).any(-1)
    np.testing.assert_array_equal(is_read, ~batch.is_first & (np.arange(5) > 0))


@pytest.mark.parametrize("is_noise", [False, True])
def test_disagreement_falls_on_visited_states_even_if_what_follows_is_noise(tiny, is_noise):
    agent, state, _, _ = tiny
    rng = np.random.default_rng(0)
    visited, unvisited = rng.normal(size=(2, 4, 2, 22)).astype("f")
    batch = rows.blank(rows.layout(agent.spec), 4, 2)
    adam = optax.adam(optax.cosine_decay_schedule(1e-2, 500))

    def step(carry, key):
        ensemble, moments = carry
        noise = is_noise * jax.random.gumbel(key, (4, 2, 6))
        targets = GumbelOneHots(np.zeros((4, 2, 2, 3), "f")).sample(noise)
        grads = jax.grad(agent.ensemble_loss)(ensemble, batch, visited, targets)
        change, moments = adam.update(grads, moments)
        return (optax.apply_updates(ensemble, change), moments), None

    @jax.jit
    def spreads(fresh):
        keys = jax.random.split(jax.random.key(0), 500)
        (trained, _), _ = jax.lax.scan(step, (fresh, adam.init(fresh)), keys)
        pairs = (fresh, visited), (trained, visited), (trained, unvisited)
        return [agent.disagreement(x, y[:, 0], batch.action[:, 0]).mean() for x, y in pairs]

    before, after, elsewhere = spreads(state.params["ensemble"])
    assert after < before / 10 and after < elsewhere / 5


def test_the_explorer_collects_until_fine_tuning_and_the_tasks_actor_is_evaluated():
    agent, state, batch, _ = example(**SETTINGS, sample_actions=False)
    for name, mean in ("actor", 9), ("exploring_actor", -9):
        out = state.params[name]["out"]
        out["kernel"][:], out["bias"][:] = 0, (mean, mean, -9, -9)
    inputs = agent.initial_carry(2), {"state": batch.observation["state"][:, 0]}
    keys = jax.random.split(jax.random.key(0))
    act = jax.jit(
        lambda x, explore: agent.act(agent.policy(x), *inputs, keys, explore), static_argnums=1
    )
    handed_over = state.with_entries(scratch={"fine_tunes": np.True_})
    cases = (state, True), (state, False), (handed_over, True)
    assert [np.sign(act(*case)[0]).mean() for case in cases] == [-1, 1, 1]


def test_fine_tuning_is_part_of_the_budget(tiny):
    config = jaxwm.load_config("plan2explore:debug", {"agent.fine_tune_steps": 30})
    phases = config.agent.build(tiny[0].spec).phases(config.budget())
    assert [(x.name, x.length) for x in phases[1:]] == [("online", 70), ("fine_tune", 30)]
    with pytest.raises(jaxwm.UserError, match="is part of steps"):
        config.agent.build(tiny[0].spec).phases(config.override({"steps": 20}).budget())


def test_the_mountain_cars_settings_do_not_follow_to_another_task():
    task = {"env.name": "dmc/cartpole-swingup_sparse"}
    own, dreamers = (jaxwm.load_config(f"{name}:cpu", task) for name in ("plan2explore", "dreamer"))
    assert (own.env, own.steps, own.eval_every) == (dreamers.env, 100_000, 25_000)
    assert own.agent.model == dreamers.agent.model
