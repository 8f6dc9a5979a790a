"""Task encoders, their objectives and their schedules."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import jaxwm
from jaxwm import UserError
from jaxwm.agents.base import phases
from jaxwm.agents.offline_meta.task_encoder import Context, RelabelConfig, Relabeller
from jaxwm.agents.parts.train_state import OptimiserConfig, TrainState
from jaxwm.nn.losses import metric_loss
from tests.agents.test_model_free import KEY, VECTORS, changed, with_outputs
from tests.helpers import random_rows

KINDS = ("deterministic", "stochastic", "recurrent")


def configure(**changes):
    changes = {f"agent.{key.replace('__', '.')}": value for key, value in changes.items()}
    return jaxwm.load_config("offline_meta:debug", {"agent.encoder.hidden": 8} | changes)


def build(**changes):
    """The agent, its state, its compiled update and a batch of episodes of 4 steps."""
    config = configure(**changes)
    agent = config.agent.build(VECTORS)
    (job,) = phases(agent, config.budget(99, 9, 2, 4))[-1].jobs
    batch = random_rows(VECTORS, job.draws.size, job.draws.length, extras={"task": ()})
    batch.extras["task"][:] = np.array([[0], [1], [0]])
    return agent, jax.jit(agent.init)(KEY), jax.jit(job.function), batch


@pytest.mark.parametrize("labels", [[0, 1, 0, 2, 0, 1], [0, 1, 2, 3, 4, 5], [4] * 6])
def test_the_batched_metric_loss_equals_the_pairwise_definition(labels):
    z, same, other = np.random.default_rng(0).uniform(-1, 1, (6, 5)), [], []
    for i, j in itertools.combinations(range(6), 2):
        (same if labels[i] == labels[j] else other).append(np.mean((z[i] - z[j]) ** 2))
    expected = sum(np.sqrt(m + 0.001) for m in same) / (len(same) + 0.001)
    expected += sum(1 / (m + 0.1) for m in other) / (len(other) + 0.001)
    value, gradient = jax.value_and_grad(metric_loss)(jnp.array(z), jnp.array(labels))
    assert value == pytest.approx(expected, rel=1e-5) and np.isfinite(gradient).all()


@pytest.mark.parametrize("kind", KINDS)
def test_padding_is_ignored_and_only_the_recurrent_encoder_minds_the_order(kind):
    agent, state, *_ = build(encoder__kind=kind)
    steps = random_rows(VECTORS, 2, 6, 2)

    def embed(steps, seed=0):
        return jax.jit(agent.embed)(agent.policy(state), steps, jax.random.key(seed))

    padded = steps.map(lambda x: np.insert(x, [2, 6], x[:, :2], 1))
    padded.valid[:, [2, 7]] = False
    np.testing.assert_allclose(embed(padded), embed(steps, seed=1), atol=1e-6)
    backwards = embed(steps.map(lambda x: x[:, ::-1]))
    assert np.allclose(backwards, embed(steps), atol=1e-6) == (kind != "recurrent")


def test_codes_are_squashed_before_the_mean_and_their_variance_is_clipped():
    agent, state, *_ = build()
    params = with_outputs(state, "params", "encoder", {"codes": 0.5}).params["encoder"]
    params["network"]["log_variance"] = jnp.array([-9.0, 9.0])
    context, noise = agent._context(random_rows(VECTORS, 1, 2, 2)), np.array([1.0, -0.2])[:, None]
    expected = np.tanh(0.5 + np.sqrt([0.1, 10]) * noise).mean(0)
    embedding = agent.encoder.embed(params, context, jnp.tile(noise, (1, 1, 2)))
    np.testing.assert_allclose(embedding[0], expected, rtol=1e-5)


def test_large_observations_do_not_saturate_a_fresh_encoder():
    agent, state, *_ = build()
    steps = random_rows(VECTORS, 20, 1, 2)
    steps.observation["state"] *= 20
    assert 0 < np.abs(agent.embed(agent.policy(state), steps, KEY)).max() < 0.3


def test_noise_in_acting_is_a_choice():
    agent, state, *_ = build(encoder__noisy_acting=True)
    arguments = agent.policy(state), random_rows(VECTORS, 1, 4, 2)
    assert not np.allclose(*(agent.embed(*arguments, jax.random.key(i)) for i in (0, 1)))


def test_reconstruction_by_hand():
    agent, state, *_ = build(encoder__members=3)
    params = state.params["encoder"]
    for name in ("then", "reward"):
        params[name]["out_kernel"] *= 0  # Each mean is then 0, and each raw log-variance too.
    steps = random_rows(VECTORS, 2, 5, 2)
    steps.valid[1, 3:] = False
    v = -10 + np.logaddexp(0, 0.5 - np.logaddexp(0, 0.5) + 10)
    targets = steps.observation["state"][:, :, 1], steps.reward[:, :, 1]
    expected = sum(3 * np.mean(x[steps.valid[..., 1]] ** 2 / np.exp(v) + v) for x in targets)
    loss = agent.encoder.loss(params, jnp.zeros((2, 2)), agent._context(steps), None)
    assert loss == pytest.approx(expected + 0.01 * 10.5 * (3 + 1), rel=1e-5)


def test_the_classifier_by_hand_and_its_size():
    agent, state, *_ = build(encoder__objective="classifier")
    state = with_outputs(state, "params", "encoder", {"classifier/out": jnp.array([1.0, 3.0])})
    loss = agent.encoder.loss(
        state.params["encoder"], jnp.zeros((3, 2)), None, jnp.array([0, 1, 1])
    )
    assert loss == pytest.approx(logsumexp([1, 3]) - 7 / 3, rel=1e-5)
    with pytest.raises(UserError, match=r"7 training tasks; set agent\.encoder\.classes"):
        agent.phases(configure().budget(99, 9, 7, 4))


@pytest.mark.parametrize(
    ("changes", "steps"),
    [
        ({}, [1, 0, 1, 0, 1]),
        ({"period": 3, "objective": "metric", "kind": "recurrent"}, [1, 0, 0, 1, 0]),
        ({"schedule": "plain", "objective": "classifier"}, [1] * 5),
        ({"schedule": "repeated", "repeats": 3, "kind": "deterministic"}, [3] * 5),
        ({"schedule": "pretrained"}, [0] * 5),
    ],
)
@pytest.mark.slow
def test_the_encoder_moves_only_on_its_schedule_and_logs_only_then(changes, steps):
    _, state, update, batch = build(**{f"encoder__{key}": x for key, x in changes.items()})
    for expected in steps:
        new, metrics = update(state, batch, KEY)
        counts = [x.optimisers["encoder"][1].count for x in (state, new)]
        assert counts[1] - counts[0] == expected
        assert changed(state, new) & {"params/encoder", "params/actor"} == {
            "params/actor",
            *["params/encoder"] * bool(expected),
        }
        shift = metrics.get("encoder/shift", 0)
        assert bool(getattr(shift, "is_measured", shift)) == bool(expected)
        state = new


def test_the_encoder_never_feels_the_learner_which_gets_the_embedding_from_before_its_step():
    _, state, update, batch = build()
    first, _ = update(state, batch, KEY)
    other = batch._replace(reward=batch.reward + 50 * (np.arange(batch.reward.shape[1]) < 12))
    second, _ = update(state, other, KEY)
    assert changed(first, second) >= {"params/critic"}
    chex.assert_trees_all_equal(first.params["encoder"], second.params["encoder"])

    hasty, _ = build(encoder__optimiser__learning_rate=0.5)[2](state, batch, KEY)
    assert changed(first, hasty) == {"params/encoder"}


def test_the_shift_is_the_distance_that_a_step_moves_the_embedding():
    agent, state, update, batch = build(encoder__kind="deterministic", encoder__schedule="plain")
    new, metrics = update(state, batch, KEY)
    context = batch.map(lambda x: x[:, 12:].reshape(3, 4, 2, *x.shape[2:]))
    before, after = (agent.embed(agent.policy(x), context, KEY) for x in (state, new))
    expected = np.linalg.norm(after - before, axis=1).mean()
    assert metrics["encoder/shift"] == pytest.approx(expected, rel=1e-3) and expected > 0


@pytest.mark.parametrize(
    "changes",
    [
        {"cql__weight": 1},
        {"learner": "cql", "iql__expectile": 0.5},
        {"learner": "iql", "entropy__temperature": 0.5},
        {"learner": "sac", "brac__weight": 1},
        {"entropy__target": -1},
        {"exploration": 0.1},
        {"encoder__schedule": "plain", "encoder__period": 2},
        {"encoder__repeats": 2},
        {"encoder__objective": "metric", "encoder__members": 2},
        {"encoder__kind": "recurrent", "encoder__noisy_acting": True},
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(changes):
    key = list(changes)[-1].replace("__", ".")
    with pytest.raises(UserError, match=f"{key} would do nothing"):
        configure(**changes).require_effective(VECTORS)


def test_a_relabelled_context_has_another_tasks_steps_and_its_own_tasks_rewards():
    """Task 0 pays the next state's first entry, and task 1 the opposite."""
    relabeller = Relabeller(
        RelabelConfig(0.5, hidden=(32,), optimiser=OptimiserConfig(1e-2)), 2, "float32"
    )
    obs, action, next_obs = jax.random.uniform(KEY, (3, 4, 50, 1), minval=-1)
    task, sign = jnp.array([0, 1, 0, 1]), jnp.array([1, -1, 1, -1])[:, None, None]
    context = Context(obs, action, sign * next_obs, next_obs, obs > 9, jnp.ones((4, 50), bool))
    state = relabeller.init(TrainState.create(), context, KEY)
    state, _ = state.scan(lambda state, _: relabeller.fit(state, context, task), jnp.arange(500))

    mixed = relabeller.relabel(state, context, task)
    np.testing.assert_array_equal(mixed.next_obs, np.asarray(next_obs)[[1, 2, 2, 3]])
    assert np.abs(mixed.reward - sign * mixed.next_obs).mean() < 0.03
    np.testing.assert_array_equal(mixed.reward[2:], context.reward[2:])
    of_two = relabeller.relabel(state, context, task, sources=2).next_obs
    np.testing.assert_array_equal(of_two[1], np.r_[next_obs[2, :25], next_obs[3, 25:]])

    # Where the tasks pay alike, only their own steps can tell them apart.
    alike = context._replace(reward=next_obs)
    state, _ = state.scan(lambda state, _: relabeller.fit(state, alike, task), jnp.arange(500))
    np.testing.assert_array_equal(relabeller.relabel(state, alike, task).next_obs, next_obs)


def test_relabelling_reaches_the_encoder_and_a_share_of_no_context_is_refused():
    losses = []
    for share in (0, 0.7):
        always = {"relabel__least_change": None} if share else {}
        _, state, update, batch = build(relabel__share=share, encoder__schedule="plain", **always)
        new, metrics = update(state, batch, KEY)
        assert ("params/reward_model" in changed(state, new)) == (share > 0)
        losses.append(metrics["loss/encoder"])
    assert losses[0] != losses[1]
    with pytest.raises(UserError, match="would relabel no context"):
        configure(relabel__share=0.1)
