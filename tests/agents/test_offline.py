"""CQL, IQL, BRAC and DQN against values worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from scipy import integrate, stats

import jaxwm
from jaxwm import UserError
from jaxwm.agents.cql import conservative_gap
from jaxwm.agents.parts.preprocessing import Transitions
from jaxwm.agents.parts.train_state import TrainState
from jaxwm.envs.spaces import read_spec
from jaxwm.nn.distributions import Gaussian
from jaxwm.nn.heads import Features
from tests.agents.test_model_free import KEY, VECTORS, changed, constant_critics, with_outputs

CHOICES = read_spec(spaces.Box(-1, 1, (3,)), spaces.Discrete(3), None)


def transitions(count=8, **fields):
    now, then = np.random.default_rng(0).normal(size=(2, count, 3)).astype(np.float32)
    fields = {"action": (0.5, -0.2), "reward": 1.0, "is_terminal": False, "weight": 1.0} | fields
    arrays = {name: jnp.array([x] * count) for name, x in fields.items()}
    return Transitions(obs=Features(now), next_obs=Features(then), **arrays)


def build(name, spec=VECTORS, **changes):
    changes = {f"agent.{key.replace('__', '.')}": value for key, value in changes.items()}
    own = {"agent.learner": name, "agent.discount": 0.5}
    learner = jaxwm.load_config("offline_meta:debug", own | changes).agent.build_learner(spec)
    return learner, jax.jit(learner.init)(TrainState.create(), transitions().obs, KEY)


def update(learner, state, batch):
    return jax.jit(learner.update)(state, batch, batch.next_obs, KEY)[:2]


def test_the_conservative_gap_by_hand_and_where_q_is_very_negative():
    values, density = jnp.log(jnp.array([1.0, 6.0]))[:, None, None], jnp.array([[0.5], [2.0]])
    for shift in (0, -500):
        gap = conservative_gap(values + shift, jnp.log(density), jnp.array([[0.25 + shift]]))
        assert gap.item() == pytest.approx(np.log((1 / 0.5 + 6 / 2) / 2) - 0.25, abs=1e-4)


def test_cql_weighs_the_whole_gap_and_integrates_over_the_scaled_box():
    """For a constant Q, the gap is the log of the box's volume."""
    learner, state = build("cql", cql__weight=3, cql__samples=500, entropy__initial_log_std=-0.2)
    state = constant_critics(with_outputs(state, "params", "actor", {"mean": 0}), (-70, 2), (0, 0))
    penalty = update(learner, state, transitions(20))[1]["loss/penalty"]
    assert penalty == pytest.approx(3 * 2 * np.log(4), rel=0.02)


def test_cql_raises_the_logged_action_above_the_others():
    def advantage(weight):
        learner, state = build("cql", cql__weight=weight, critic__optimiser__learning_rate=0.02)
        batch = transitions(is_terminal=True, action=(0.9, 0.9))
        state, _ = state.scan(lambda x, _: update(learner, x, batch), jnp.arange(60))
        logged, other = (
            learner.critic(state.params["critic"], batch.obs, x * batch.action) for x in (1, -1)
        )
        return (logged - other).mean()

    assert advantage(2) > abs(advantage(0)) + 1


def test_the_density_of_a_logged_action_integrates_to_one_and_is_finite_at_the_bounds():
    policy = Gaussian(jnp.array([0.3]), jnp.array([0.6]))
    grid = np.linspace(-1, 1, 2001)
    density = np.exp(policy.squashed_log_probability(grid[:, None]))
    assert integrate.trapezoid(density, grid) == pytest.approx(1, abs=1e-3) and density.min() > 0


@pytest.mark.parametrize(
    ("value", "value_loss", "weight"),
    [(7, 0.8 * 1, np.exp(0.5)), (10, 0.2 * 4, np.exp(-1)), (0, 0.8 * 64, 20)],
)
def test_iql_by_hand(value, value_loss, weight):
    options = {"iql__temperature": 2, "iql__max_weight": 20, "critic__optimiser__learning_rate": 0}
    learner, state = build("iql", **options)
    state = constant_critics(with_outputs(state, "params", "actor", {"mean": 0.1}), (3, 2), (9, 8))
    state = with_outputs(state, "params", "value", {"head0/out": value})
    _, metrics = update(learner, state, transitions())

    action, y = np.array([0.5, -0.2]), 1 + 0.5 * value
    density = stats.norm(0.1, np.exp(-0.5)).pdf(np.arctanh(action)) / (1 - action**2)
    assert metrics["loss/value"] == pytest.approx(value_loss)
    assert metrics["loss/critic"] == pytest.approx((y - 3) ** 2 + (y - 2) ** 2)
    assert metrics["loss/actor"] == pytest.approx(-weight * np.log(density).sum(), rel=1e-5)


@pytest.mark.parametrize("temperature", [1, 0.2])
def test_the_unregularised_target_has_no_entropy_and_its_actor_the_configured_weight(temperature):
    learner, state = build(
        "unregularised", entropy__temperature=temperature, critic__optimiser__learning_rate=0
    )
    new, metrics = update(learner, constant_critics(state, (3, 2), (10, 8)), transitions())
    assert metrics["loss/critic"] == pytest.approx(2**2 + 3**2)
    assert metrics["loss/actor"] == pytest.approx(-2 - temperature * metrics["actor/entropy"])
    assert new.params["log_temperature"] == state.params["log_temperature"]


@pytest.mark.slow
def test_bracs_weight_changes_the_actors_gradient_and_only_optionally_the_critics():
    def moments(**changes):
        learner, state = build("brac", **changes)
        new, _ = update(learner, state, transitions())
        assert changed(state, new) >= {"params/actor", "params/critic", "params/dual"}
        return [new.optimisers[name][1].mu[name] for name in ("actor", "critic")]

    def flat(tree):
        return np.concatenate(jax.tree.leaves(tree), axis=None)

    (none, critic), (one, same), (two, _) = (map(flat, moments(brac__weight=x)) for x in (0, 1, 2))
    assert np.abs(one - none).max() > 1e-3
    np.testing.assert_allclose(two - none, 2 * (one - none), atol=1e-5)
    np.testing.assert_array_equal(critic, same)
    assert np.abs(flat(moments(brac__weight=1, brac__value_penalty=True)[1]) - same).max() > 1e-3


def test_bracs_dual_loss_by_hand():
    """A steep critic pays, and a merely large one does not."""
    learner, _ = build("brac")
    learner.dual = lambda dual, features, action: (dual[0] + action @ dual[1:])[None]
    batch, ours, mix = transitions(), jnp.zeros((8, 2)), jnp.full((8, 1), 0.3)
    for dual, excess in (([9, 0.6, 0], 0), ([0, 3, 4], 4)):
        logged = np.logaddexp(0, dual[0] + 0.5 * dual[1] - 0.2 * dual[2])
        divergence = 1 + np.log(np.logaddexp(0, dual[0])) - logged
        loss = learner.dual_loss(jnp.array(dual, float), batch, ours, mix)
        assert loss == pytest.approx(5 * excess**2 - divergence, rel=1e-5)


def test_dqn_by_hand():
    learner, state = build("dqn", CHOICES, exploration=0.6)
    state = with_outputs(state, "params", "critic", {"mean": jnp.array([1.0, 2.0, 7.0])})
    state = with_outputs(state, "targets", "critic", {"mean": jnp.array([4.0, 10.0, 0.0])})
    for is_terminal, expected in ((False, (6 - 2) ** 2), (True, (1 - 2) ** 2)):
        batch = transitions(action=(0.0, 1.0, 0.0), is_terminal=is_terminal)
        assert update(learner, state, batch)[1]["loss/critic"] == pytest.approx(expected)
    arguments = (
        state.params["critic"],
        transitions(4000).obs,
        jax.random.split(jax.random.key(0), 4000),
    )
    np.testing.assert_array_equal(learner.decide(*arguments, False).mean(0), (0, 0, 1))
    np.testing.assert_allclose(learner.decide(*arguments, True).mean(0), (0.2, 0.2, 0.6), atol=0.03)


def test_learners_refuse_the_wrong_kind_of_action():
    with pytest.raises(UserError, match="DQN needs one discrete action"):
        build("dqn")
    for preset, message in {"cql": "CQL needs", "offline_meta": r"agent\.learner=dqn"}.items():
        with pytest.raises(UserError, match=message):
            jaxwm.load_config(f"{preset}:debug").agent.build(CHOICES)
