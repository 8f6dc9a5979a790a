"""One update of each model-free agent, against its equations."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from scipy.special import expit

import jaxwm
from jaxwm.agents.base import MaskedMetric
from jaxwm.agents.dac import with_absorbing_states
from jaxwm.agents.parts import discriminator
from jaxwm.agents.parts.model_free import InputConfig, Inputs
from jaxwm.agents.parts.preprocessing import Transitions
from jaxwm.agents.sac import SAC
from jaxwm.nn.heads import Features, Join
from tests.helpers import make_spec, random_rows

KEY = jax.random.key(0, impl="rbg")
VECTORS = make_spec((3,), 2)
CAMERA = spaces.Box(0, 255, (10, 12, 3), np.uint8)
MIXED = make_spec(spaces.Dict(a=CAMERA, b=spaces.Box(-1, 1, (2,)), c=spaces.Discrete(3)), 2)


def build(preset, spec=VECTORS, **changes):
    changes = {f"agent.{key.replace('__', '.')}": value for key, value in changes.items()}
    agent = jaxwm.load_config(f"{preset}:debug", changes).agent.build(spec)
    return agent, jax.jit(agent.init)(KEY)


def steps(agent, count=15, seed=0, **fields):
    rows = random_rows(
        agent.spec, count, agent.inputs.length, seed=seed, extras=agent.stored_extras
    )
    rows.is_first[:, -1] = False
    return rows._replace(**{k: np.full_like(getattr(rows, k), x) for k, x in fields.items()})


def with_outputs(state, tree, network, biases):
    """Makes a network's last layers constant. `biases` is by layer name."""

    def replace(path, x):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        for layer, bias in biases.items():
            if f"{layer}/" in name:
                return jnp.full_like(x, bias if name.endswith("bias") else 0)
        return x

    changed = jax.tree.map_with_path(replace, getattr(state, tree)[network])
    return state._replace(**{tree: getattr(state, tree) | {network: changed}})


def constant_critics(state, online, target):
    for tree, values in (("params", online), ("targets", target)):
        biases = {f"head{index}/out": value for index, value in enumerate(values)}
        state = with_outputs(state, tree, "critic", biases)
    return state


def changed(before, after):
    return {
        f"{tree}/{name}"
        for tree in ("params", "targets")
        for name, x in getattr(before, tree).items()
        if not jax.tree.all(jax.tree.map(np.array_equal, x, getattr(after, tree)[name]))
    }


@pytest.mark.parametrize(("preset", "losses"), [("td3", (6**2 + 5**2, 5)), ("ddpg", (7**2, 4))])
def test_q_targets_take_the_least_critic_and_stop_only_at_a_terminal(preset, losses):
    agent, state = build(preset, discount=0.5, reward_scale=2)
    state, update = constant_critics(state, online=(0, 1), target=(10, 8)), jax.jit(agent.update)
    for is_terminal, expected in zip((False, True), losses, strict=True):
        batch = steps(agent, reward=1, is_last=True, is_terminal=is_terminal)
        assert update(state, batch, KEY)[1]["loss/critic"] == pytest.approx(expected)


def test_sac_adds_the_entropy_to_its_target_and_steers_the_temperature():
    """With a deviation of exp(-4) the tanh is straight, so the entropy is the Gaussian's."""
    entropy = 2 * (0.5 * np.log(2 * np.pi * np.e) - 4)
    options = {"entropy__initial_log_std": -4, "entropy__temperature": 0.1, "discount": 0.5}
    for target, direction in ((None, 1), (-9, -1)):
        agent, state = build(
            "sac", **options, entropy__target=target, critic__optimiser__learning_rate=0
        )
        state = constant_critics(
            with_outputs(state, "params", "actor", {"mean": 0}), (3, 2), (10, 8)
        )
        new, metrics = jax.jit(agent.update)(
            state, steps(agent, 4000, reward=1, is_terminal=0), KEY
        )
        y = 1 + 0.5 * (8 + 0.1 * entropy)
        assert metrics["loss/critic"] == pytest.approx((y - 3) ** 2 + (y - 2) ** 2, rel=0.005)
        assert metrics["actor/entropy"].value == pytest.approx(entropy, abs=0.05)
        assert metrics["loss/actor"].value == pytest.approx(-2 - 0.1 * entropy, abs=0.01)
        step = new.params["log_temperature"] - state.params["log_temperature"]
        assert step == pytest.approx(direction * 1e-4, rel=0.01)


def test_sac_on_bare_features_returns_the_gradient_of_its_critics_loss():
    agent, _ = build("sac")
    learner, features = SAC(agent.learner.config, 2), Features(jnp.ones((4, 5)))
    state = learner.init(agent.inputs.initial_state(), features, KEY)

    def loss(vector):
        ends = jnp.zeros(4, bool), jnp.ones(4)
        batch = Transitions(Features(vector), jnp.zeros((4, 2)), jnp.ones(4), features, *ends)
        _, metrics, gradient = learner.update(state, batch, features, KEY)
        return metrics["loss/critic"], gradient.vector

    expected, returned = jax.jit(jax.grad(loss, has_aux=True))(features.vector)
    assert np.abs(returned).max() > 0
    np.testing.assert_allclose(returned, expected, rtol=1e-5)


def test_the_actor_waits_and_then_steps_on_its_period_while_targets_follow_on_theirs():
    agent, state = build("td3", actor__delay=2, actor__period=2, critic__target_period=3)
    update, history = jax.jit(agent.update), []
    for _ in range(4):
        new, metrics = update(state, steps(agent), KEY)
        assert isinstance(metrics["loss/actor"], MaskedMetric)
        assert metrics["loss/actor"].is_measured == ("params/actor" in changed(state, new))
        history.append(changed(state, new) - {"params/critic"})
        before, state = state, new
    assert history[1:] == [set(), {"params/actor"}, {"targets/actor", "targets/critic"}]
    mixed = jax.tree.map(
        lambda a, b: 0.995 * a + 0.005 * b, before.targets, state.select(*state.targets)
    )
    chex.assert_trees_all_close(state.targets, mixed, atol=1e-7)


def test_only_the_critics_train_the_convolutions_and_every_key_is_used():
    agent, state = build("sac", MIXED)
    batch, update = steps(agent), jax.jit(agent.update)
    new, metrics = update(state, batch, KEY)
    assert {"params/trunk", "targets/trunk"} <= changed(state, new)
    blind = update(constant_critics(state, (0, 0), (0, 0)), batch, KEY)[0]
    assert "params/actor" in changed(state, blind) and "params/trunk" not in changed(state, blind)
    for key, x in batch.observation.items():
        other = batch._replace(observation=batch.observation | {key: x[::-1]})
        assert update(state, other, KEY)[1]["loss/critic"] != metrics["loss/critic"]


def test_target_noise_follows_its_setting_and_not_the_number_of_critics():
    for preset, options, is_noisy in (
        ("ddpg", {"critic__count": 2}, False),
        ("td3", {"critic__count": 1}, True),
    ):
        agent, state = build(preset, **options)
        update = jax.jit(agent.update)
        losses = [
            update(state, steps(agent), key)[1]["loss/critic"] for key in jax.random.split(KEY)
        ]
        assert (losses[0] != losses[1]) == is_noisy


@pytest.mark.parametrize(("options", "std"), [({}, 0.1), ({"noise__random_action": 1}, 3**-0.5)])
def test_exploration_noise(options, std):
    agent, state = build("td3", **options)
    inputs = (
        agent.policy(state),
        (),
        {"state": jnp.zeros((4000, 3))},
        jax.random.split(jax.random.key(0), 4000),
    )
    act = jax.jit(agent.act, static_argnums=4)
    assert act(*inputs, True)[0].std() == pytest.approx(std, rel=0.03)
    assert not act(*inputs, False)[0].any()


def test_acting_stacks_the_same_frames_as_training():
    inputs, episode = Inputs(InputConfig(), MIXED), random_rows(MIXED, 1, 6)
    is_first = np.arange(6)[None] == 0
    history = inputs.initial_history(1)
    for t in range(5):
        raw, history = inputs.observe(history, {k: x[:, t] for k, x in episode.observation.items()})
        window = np.maximum(np.arange(t - 2, t + 2), 0)
        batch = episode._replace(is_first=is_first).map(lambda x, rows=window: x[:, rows])
        chex.assert_trees_all_equal(inputs.transitions(batch).obs, raw)


@pytest.mark.parametrize("window", [{"crop": 0.84}, {"padding": 2}], ids=str)
def test_frames_are_always_scaled_and_moved_at_random_only_if_asked(window):
    for is_random in (True, False):
        inputs = Inputs(InputConfig(random_crop=is_random, **window), MIXED)
        trunk, raw = inputs.init_trunk(KEY)[0], inputs.transitions(random_rows(MIXED, 4, 4)).obs
        centre, trained = (inputs.encode(trunk, {}, raw, key).maps[0] for key in (None, KEY))
        assert np.array_equal(centre, trained) != is_random
    dark, bright = (
        inputs.encode(trunk, {}, raw._replace(maps=(raw.maps[0] * 0 + x,))) for x in (1, 255)
    )
    np.testing.assert_allclose(255 * dark.maps[0], bright.maps[0], atol=1e-5)


def test_the_published_encoder_has_its_published_size():
    config = jaxwm.load_config("sac", {"env.name": "dmc/cheetah-run", "env.observation": "pixels"})
    inputs = Inputs(config.agent.inputs, make_spec((100, 100, 3)))
    assert jax.eval_shape(inputs.init_trunk, KEY)[1].maps[0].shape == (1, 35, 35, 32)


def test_the_normaliser_floors_and_clips_and_freezes_and_copes_with_a_large_offset():
    inputs = Inputs(InputConfig(normalise=True, normalise_until=4), VECTORS)
    batch, state = random_rows(VECTORS, 2, 2), inputs.initial_state()
    for values in ([[1e4, 5, 0], [1e4 + 2, 5, 0]], [[1e4, 5, 0], [1e4 + 2, 5, 0]], 77):
        batch.observation["state"][:, 0] = values
        state, _ = inputs.fit_normaliser(state, batch, KEY)
    features = inputs.encode({}, state.normalisers, Features(jnp.array([[1e4 + 3, 5.5, -9]])))
    assert features.vector[0].tolist() == pytest.approx([2, 5, -10])


def test_the_ppo_loss_clips_the_ratio_and_the_value():
    from jaxwm.agents.ppo import Experience

    agent, state = build("ppo", value_weight=0.5, entropy_weight=0.1, inputs__normalise=False)
    state = with_outputs(
        constant_critics(state._replace(targets=state.params), (1,), ()),
        "params",
        "actor",
        {"mean": 0},
    )
    old = -np.log(2 * np.pi) - np.log(jnp.array([1.5, 0.5]))  # So the ratios are 1.5 and 0.5.
    values, advantages = jnp.zeros(2), jnp.array([3.0, -1])
    batch = Experience(
        Features(jnp.zeros((2, 3))), jnp.zeros((2, 2)), old, values, advantages, jnp.ones(2)
    )
    loss, metrics = agent.loss(state.params, {}, batch, KEY)
    actor, critic = -(1.2 * 1 + 0.8 * -1) / 2, 0.5 * ((3 - 0.2) ** 2 + (1 + 1) ** 2) / 2
    assert (metrics["loss/actor"], metrics["loss/critic"]) == pytest.approx((actor, critic))
    assert loss == pytest.approx(actor + critic - 0.1 * np.log(2 * np.pi * np.e))
    assert (metrics["actor/clipped_share"], metrics["actor/kl"]) == pytest.approx(
        (1, -np.log(0.75) / 2)
    )


def test_a_ppo_epoch_uses_each_step_once():
    """Nothing learns, so the mean over minibatches must be that over the rollout."""
    options = {"optimiser__learning_rate": 0, "epochs": 1, "minibatch": 5}
    values = []
    for agent, state in (build("ppo", **options), build("ppo", **options | {"minibatch": 15})):
        values.append(jax.jit(agent.update)(state, steps(agent), KEY)[1]["critic/value"])
    assert values[0] == pytest.approx(float(values[1]), rel=1e-5)


def test_bc_compares_the_action_after_the_tanh():
    agent, state = build("bc")
    state = with_outputs(state, "params", "actor", {"mean": 1})
    loss, metrics = agent.loss(state.params, {}, steps(agent, action=1), None)
    assert (loss, metrics["action_error/01"]) == pytest.approx((0.2384**2, 0.2384), abs=1e-4)


def test_the_reward_forms():
    logit = np.array([-30, 0.5, 30], np.float32)
    d, not_d = expit(logit.astype(float)), expit(-logit.astype(float))
    expected = {"positive": -np.log(not_d), "logit": np.log(d / not_d), "negative": np.log(d)}
    for name, form in discriminator.REWARDS.items():
        np.testing.assert_allclose(form(logit), expected[name], atol=1e-6)


@pytest.mark.parametrize("weights", [[1, 0, 2, 0, 2], [0, 0, 0, 0, 0]])
def test_the_discriminators_loss_with_a_linear_logit(weights):
    """The slope is the weights, of which the last two are the action's."""
    agent, state = build("gail", discriminator__hidden=(), discriminator__entropy_weight=0.5)
    params = state.params["discriminator"]
    params["head"]["out"]["kernel"] = jnp.array(weights, float)[:, None]
    batches = [agent.inputs.transitions(steps(agent, seed=seed)) for seed in (0, 1)]
    d = [expit(np.concatenate([x.obs.vector, x.action], 1) @ weights) for x in batches]
    both = np.concatenate(d)
    entropy = np.mean(-both * np.log(both) - (1 - both) * np.log(1 - both))
    penalty = 10 * (np.linalg.norm(weights) - 1) ** 2
    expected = -np.log(d[0]).mean() - np.log(1 - d[1]).mean() + penalty - 0.5 * entropy
    (loss, _), gradient = jax.value_and_grad(agent.discriminator.loss, has_aux=True)(
        params, {}, batches, KEY
    )
    assert loss == pytest.approx(expected, rel=1e-4)
    chex.assert_tree_all_finite(gradient)


@pytest.mark.parametrize(
    ("preset", "spec", "options"),
    [
        *((x, VECTORS, {}) for x in ("gail", "dac")),
        pytest.param("dac", MIXED, {"learner": "sac"}, marks=pytest.mark.slow),
        pytest.param("gail", MIXED, {}, marks=[pytest.mark.slow, pytest.mark.akin]),
    ],
)
@pytest.mark.thorough
def test_the_environments_reward_reaches_an_update_only_through_its_weight(preset, spec, options):
    for weight in (0, 0.5) if spec is VECTORS else (0,):
        agent, state = build(preset, spec, discriminator__environment_weight=weight, **options)
        names = ("expert", "rollout") if preset == "gail" else ("expert", "policy", "replay")
        batch = {name: steps(agent, seed=seed) for seed, name in enumerate(names)}
        other = {name: rows._replace(reward=rows.reward * -50) for name, rows in batch.items()}
        update = jax.jit(agent.update)
        first, second = (update(state, x, KEY)[0] for x in (batch, other))
        assert {"params/discriminator", "params/critic"} <= changed(state, first)
        assert jax.tree.all(jax.tree.map(np.array_equal, first, second)) == (weight == 0)


def test_a_discriminator_can_ignore_actions():
    agent, state = build("gail", discriminator__sees_actions=False)
    judge = state.params, {}, Features(jnp.ones((1, 3)))
    assert agent.discriminator.reward(*judge, jnp.ones((1, 2))) == agent.discriminator.reward(
        *judge, -jnp.ones((1, 2))
    )


def test_only_a_termination_leads_to_the_absorbing_state_which_leads_to_itself():
    agent, _ = build("dac")
    batch = steps(agent, 4000, is_last=True)
    ends = batch.is_terminal[:, -1]
    result = with_absorbing_states(agent.inputs.transitions(batch), KEY)
    np.testing.assert_array_equal(result.next_obs.absorbing, ends)
    assert not result.is_terminal.any() and not result.obs.absorbing[~ends].any()
    inside = result.obs.absorbing == 1
    # On average, each termination counts once for entering and once for being inside.
    for part in (inside, ends & ~inside):
        assert result.weight[part].sum() == pytest.approx(ends.sum(), rel=0.1)
    assert (result.weight[~ends] == 1).all() and not result.reward[inside].any()

    seen = np.asarray(Join().apply({}, result.obs, result.action))
    assert (seen[inside] == [0, 0, 0, 0, 0, 1]).all() and not seen[~inside, -1].any()


@pytest.mark.parametrize("learner", ["td3", "sac"])
def test_the_absorbing_state_bootstraps_and_teaches_the_actor_nothing(learner):
    agent, state = build("dac", learner=learner, discount=0.5, actor__delay=0)
    inside = Features(jnp.ones((3, 3)), absorbing=jnp.ones(3))
    batch = Transitions(
        inside, jnp.ones((3, 2)), jnp.ones(3), inside, jnp.zeros(3, bool), jnp.ones(3)
    )
    learn = jax.jit(agent.learn)
    assert "params/actor" not in changed(state, learn(state, batch, KEY)[0])
    assert learn(constant_critics(state, (0, 0), (8, 8)), batch, KEY)[1]["loss/critic"] == 2 * 5**2


def test_a_fresh_sac_policy_has_its_stated_spread():
    agent, state = build("sac")
    policy = agent.learner.distribution(state.params["actor"], Features(jnp.full((1, 3), 9.0)))
    expected = dataclasses.asdict(agent.learner.config)["entropy"]["initial_log_std"]
    np.testing.assert_allclose(np.log(policy.std), expected, atol=1e-5)
