import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxwm
from jaxwm.agents.parts.train_state import OptimiserConfig, TrainState
from jaxwm.reporting.metrics import read_metrics, series
from tests.helpers import QUIET, make_spec, random_rows

SPEC, KEY = make_spec(), jax.random.key(0)
TOY = QUIET | {
    "steps": 600,
    "eval_every": 600,
    "checkpoint_every": 600,
    "evaluation.episodes": 5,
    "schedule.random_steps": 400,
    "schedule.every": 100,
    "schedule.updates": 150,
    "schedule.batch_size": 16,
    "agent.optimiser.learning_rate": 5e-3,
    "agent.planner.iterations": 4,
    "agent.planner.candidates": 64,
}


def build(spec=SPEC, **changes):
    changes = {f"agent.{key.replace('__', '.')}": value for key, value in changes.items()}
    return jaxwm.load_config("planet:debug", changes).agent.build(spec)


@pytest.fixture(scope="module")
def state():
    return jax.jit(build().init)(jax.random.key(0, impl="rbg"))


def learn(folder, env):
    jaxwm.train(jaxwm.load_config("planet:debug", TOY | {"env.name": f"tests.toys:{env}"}), folder)
    return functools.partial(lambda rows, name: series(rows, name)[1][-1], read_metrics(folder))


def test_rewards_line_up_with_the_action_that_earned_them(tmp_path):
    """The observation is noise, so a reward paired with the wrong action cannot be predicted."""
    last = learn(tmp_path, "Echo")
    assert last("eval/return") > 9
    assert last("eval/predicted_return") == pytest.approx(last("eval/return"), abs=1)
    # The prediction is for the executed action, noise included.
    assert last("train/predicted_return") == pytest.approx(last("train/return"), abs=0.7)


@pytest.mark.slow
def test_the_rewarded_discrete_action_is_found(tmp_path):
    assert learn(tmp_path, "Lock")("eval/return") == 10


def test_plans_stop_earning_after_a_predicted_ending(tmp_path):
    assert learn(tmp_path, "Cliff")("eval/length") >= 9


def test_negative_rewards_can_be_fitted(state):
    agent = build(optimiser__learning_rate=0.03, optimiser__warmup_updates=0)
    batch = random_rows(SPEC, 4, 5)._replace(reward=np.full((4, 5), -3, np.float32))
    _, metrics = jax.lax.scan(lambda s, _: agent.update(s, batch, KEY), state, length=100)
    assert metrics["loss/reward"][0] > 30 and metrics["loss/reward"][-1] < 0.3


def test_binned_rewards_are_their_expected_value_and_cost_their_cross_entropy():
    model = build(model__reward_bins=3, model__reward_limit=float(np.log(3)), model__head=()).model
    features = model.rssm.initial(1).features
    # The bins are -2, 0 and 2, and the features are zero, so only the bias counts.
    head = model.init(KEY)["reward"]
    odds = jnp.log(jnp.array([0.1, 0.5, 0.4]))
    params = {"reward": jax.tree.map(lambda x: odds if x.ndim == 1 else x, head)}
    assert model.reward(params, features)[0] == pytest.approx(0.6)
    error = model.reward_error(params, features, jnp.array([0.5]))[0]
    assert error == pytest.approx(-0.75 * np.log(0.5) - 0.25 * np.log(0.4))


def test_only_the_blurred_error_tells_a_near_miss_from_a_far_one():
    def costs(**changes):
        spec = make_spec((32, 32, 1))
        agent = build(spec, model__image_side=None, loss__image=1.0, **changes)
        differences = np.zeros((2, 32, 32, 1), np.float32)
        differences[:, :, 12], differences[0, :, 13], differences[1, :, 24] = 1, -1, -1
        return agent._cost("image", differences)

    np.testing.assert_allclose(costs(), [64, 64])
    near, far = costs(loss__blurred_image=1.0) - 64
    assert 0 < 4 * near < far


def test_free_nats_clamp_each_step_and_the_raw_kl_is_logged(state):
    batch, noise = random_rows(SPEC, 2, 1), jnp.zeros((2, 1, 1, 4))
    batch.observation["state"][1] *= 30

    def metrics(free_nats, valid):
        agent = build(loss__free_nats=free_nats)
        return jax.jit(agent.loss)(state.params, batch._replace(valid=valid), noise)[1]

    low, high = sorted(
        float(metrics(0, valid[:, None])["model/kl"]) for valid in np.eye(2, dtype=bool)
    )
    both = metrics((low + high) / 2, np.ones((2, 1), bool))
    assert both["loss/kl"] == pytest.approx((high - low) / 4, rel=1e-4)
    assert both["model/kl"] == pytest.approx((high + low) / 2, rel=1e-4)


def test_kl_balancing_scales_only_the_posteriors_gradient(state):
    batch, noise = random_rows(SPEC, 2, 1), jnp.zeros((2, 1, 1, 4))

    def gradients(share):
        only_kl = {f"loss__{name}": 0 for name in ("vector", "reward", "free_nats")}
        agent = build(loss__kl_posterior_share=share, **only_kl)
        return jax.jit(jax.grad(agent.loss, has_aux=True))(state.params, batch, noise)[0]["rssm"]

    whole, quarter = gradients(1), gradients(0.25)
    assert (
        whole["posterior"]["out"]["bias"].all() and whole["prior"]["network"]["out"]["bias"].all()
    )
    chex.assert_trees_all_close(quarter["prior"], whole["prior"])
    scaled = jax.tree.map(lambda x: x / 4, whole["posterior"])
    chex.assert_trees_all_close(quarter["posterior"], scaled, atol=1e-6)


def test_overshooting_rewards_count_without_the_kl_term(state):
    agent = build(loss__overshooting_distance=3, loss__overshooting_reward=1)
    metrics = jax.jit(agent.update)(state, random_rows(SPEC, 3, 6), KEY)[1]
    assert metrics["loss/overshooting_reward"] > 0 and metrics["loss/overshooting_kl"] == 0


def test_no_kl_term_reads_a_stand_in_for_an_observation(state):
    agent = build(loss__overshooting_distance=2, loss__overshooting_kl=1, loss__global_kl=1)
    batch, loss = random_rows(SPEC, 2, 4), jax.jit(agent.loss)
    batch.is_first[:], batch.is_unseen[:, -1] = False, True
    before = jax.device_get(loss(state.params, batch, jnp.zeros((2, 4, 3, 4)))[1])
    batch.observation["state"][:, -1] += 100
    after = loss(state.params, batch, jnp.zeros((2, 4, 3, 4)))[1]
    for name in ("loss/kl", "loss/global_kl", "loss/overshooting_kl"):
        assert after[name] == before[name]


class TestActing(chex.TestCase):
    @pytest.fixture(autouse=True)
    def _inputs(self, state):
        observation = {"state": np.random.default_rng(0).normal(size=(3, 3))}
        self.inputs = (
            build().policy(state),
            build().initial_carry(3),
            observation,
            jax.random.split(KEY, 3),
        )

    @chex.variants(with_jit=True, without_jit=True)
    def test_noise_reaches_only_collection_and_is_clipped(self):
        calm, wild = (self.variant(build(exploration=x).act, static_argnums=4) for x in (0, 100))
        np.testing.assert_array_equal(calm(*self.inputs, False)[0], wild(*self.inputs, False)[0])
        action, carry, _ = wild(*self.inputs, True)
        chex.assert_shape(action, (3, 2))
        np.testing.assert_array_equal(abs(action), 1)
        np.testing.assert_array_equal(carry.action, action)

    def test_a_batch_of_environments_acts_as_each_would_alone(self):
        act = jax.jit(build(sample_latents=True).act, static_argnums=4)
        policy, *inputs = self.inputs
        together = act(policy, *inputs, True)
        for index in range(3):
            own = functools.partial(jax.tree.map, lambda x, index=index: x[index : index + 1])
            chex.assert_trees_all_close(act(policy, *own(inputs), True), own(together), atol=1e-5)


def test_dequantisation_noise_is_fresh_and_fills_one_level():
    model = build(make_spec((16, 16, 3)), model__image_bits=5, model__dequantise=True).model
    black = {"image": jnp.zeros((2, 16, 16, 3), jnp.uint8)}
    first, second = (
        (model.preprocess(black, key)["image"] + 0.5) * 32 for key in jax.random.split(KEY)
    )
    assert first.min() >= 0 and first.max() <= 1 and first.var() == pytest.approx(1 / 12, rel=0.1)
    assert (first != second).mean() > 0.99 and (first[0] != first[1]).mean() > 0.99


def test_bfloat16_is_close_to_float32_and_keeps_float32_state():
    spec = make_spec((16, 16, 3))
    agents = [build(spec, model__precision=precision) for precision in ("float32", "bfloat16")]
    state = jax.jit(agents[0].init)(jax.random.key(0, impl="rbg"))
    (_, exact), (new, rounded) = (
        jax.jit(a.update)(state, random_rows(spec, 2, 4), KEY) for a in agents
    )
    chex.assert_trees_all_equal_dtypes(new, state)
    assert rounded["loss/total"] != exact["loss/total"]
    chex.assert_trees_all_close(rounded, exact, rtol=0.1, atol=0.02)


def test_the_learning_rate_warms_up_from_above_zero_and_decays():
    warming = OptimiserConfig(learning_rate=1, warmup_updates=4)
    assert [float(warming.rate(n)) for n in range(6)] == [0.25, 0.5, 0.75, 1, 1, 1]
    decaying = OptimiserConfig(learning_rate=1, decay_updates=10, final_fraction=0.2)
    np.testing.assert_allclose(
        [decaying.rate(n) for n in (0, 5, 10, 99)], [1, 0.6, 0.2, 0.2], rtol=1e-6
    )


def test_gradients_are_clipped_before_adam():
    adam = OptimiserConfig(learning_rate=1, clip=1, epsilon=1, warmup_updates=2)
    state = TrainState.create().add_params(adam, x=jnp.zeros(2))
    step = state.apply_gradients(adam, x=jnp.array([300.0, 400.0])).params["x"]
    np.testing.assert_allclose(step, [-0.5 * 0.6 / 1.6, -0.5 * 0.8 / 1.8], rtol=1e-4)
