"""DreamerV3. The literal values are from danijar/dreamerv3 at e3f0224, given the same arrays."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jaxwm
from jaxwm import UserError
from jaxwm.agents.dreamer import networks
from jaxwm.agents.dreamer.agent import LaPropConfig
from jaxwm.agents.dreamer.model import SIZES
from jaxwm.agents.dreamer.networks import BlockDense
from jaxwm.agents.parts.train_state import TrainState
from jaxwm.envs.spaces import read_spec
from jaxwm.nn.losses import barlow_twins
from jaxwm.training import doctor
from tests.agents.dreamer.example import example
from tests.helpers import QUIET, make_spec, stored_replay

pytestmark = pytest.mark.usefixtures("without_pages")

KEY = jax.random.key(0)
NAMES = (
    "dynamics", "representation", "reward", "continuation", "observation", "actor", "critic",
    "replay_critic",
)  # fmt: skip
OF_VECTORS = (1.759354, 0.1759354, 6.630157, 1.00706, 6.475546, 0.05765104, 0.8990133, 1.750716)
WITH_IMAGE = (1.398172, 0.1398172, 6.312229, 0.6061195, 1350.2, 0.1743852, 2.039323, 1.426143)


@pytest.mark.parametrize(
    ("with_image", "losses", "return_range"),
    [(False, OF_VECTORS, (-1.932317, 6.982517)), (True, WITH_IMAGE, (-1.8969266, 7.0612397))],
)
def test_every_loss_equals_that_of_the_authors_code(with_image, losses, return_range):
    """The batch has both kinds of ending, and actions beyond the bounds."""
    agent, state, batch, noise = example(with_image)
    _, findings = jax.jit(agent.loss)(state.params, state, batch, noise)
    np.testing.assert_allclose([findings.metrics[f"loss/{x}"] for x in NAMES], losses, rtol=1e-4)
    np.testing.assert_allclose(findings.actor_critic.return_range, return_range, rtol=1e-5)


def test_the_optimiser_steps_as_the_authors_does():
    config = LaPropConfig(0.1, epsilon=1e-20)
    state = TrainState.create().add_params(config, x=jnp.array([3.0, -4.0]))
    step = jax.jit(lambda state, grad: state.apply_gradients(config, x=grad))
    for grad in [30.0, 40.0], [0.1, -0.2], [0.0, 0.0]:
        state = step(state, np.float32(grad))
    np.testing.assert_allclose(state.params["x"], [2.809334, -4.1572943], rtol=1e-6)


def test_the_sizes_are_the_published_ones():
    agent = jaxwm.load_config("dreamer").agent.build(make_spec((24,), 6))
    params = jax.eval_shape(agent.init, KEY).params
    assert sum(x.size for x in jax.tree.leaves(params)) == 640_867
    assert all(belief == 8 * hidden == 128 * depth for belief, hidden, _, depth in SIZES.values())


def test_a_block_layer_starts_from_the_fan_in_of_all_blocks():
    kernel = BlockDense(64).init(KEY, jnp.zeros((1, 8, 32)))["params"]["kernel"]
    assert kernel.std() == pytest.approx((8 * 32) ** -0.5, rel=0.03)


@pytest.mark.parametrize("through_model", [False, pytest.param(True, marks=pytest.mark.full)])
def test_each_loss_reaches_only_its_own_networks(through_model):
    agent, state, batch, noise = example(behaviour__through_model=through_model)

    def losses(params, task_shapes_model):
        metrics = agent.loss(params, state, batch, noise, task_shapes_model)[1].metrics
        return jnp.stack([metrics[f"loss/{name}"] for name in NAMES])

    def reached(task_shapes_model):
        grads = jax.jit(jax.jacrev(losses), static_argnums=1)(state.params, task_shapes_model)
        return {
            name: {k for k, x in grads.items() if any(y[i].any() for y in jax.tree.leaves(x))}
            for i, name in enumerate(NAMES)
        }

    shaped = reached(True)
    assert (shaped["actor"], shaped["critic"]) == ({"actor"}, {"critic"})
    assert shaped["replay_critic"] == {"critic", "encoder", "rssm"}
    assert shaped["reward"] == {"reward", "encoder", "rssm"}
    free = reached(False)
    assert (free["reward"], free["replay_critic"]) == ({"reward"}, {"critic"})


def test_a_sequence_starts_from_its_stored_latent_and_a_new_episode_forgets_all():
    agent, state, batch, noise = example(stores_latents=True)
    beliefs = jax.jit(lambda x: agent.loss(state.params, state, x, noise)[1].latents.belief)
    plain, *_ = example()
    from_zeros = jax.jit(plain.loss)(state.params, state, batch, noise)[1].latents.belief
    np.testing.assert_allclose(before := beliefs(batch), from_zeros, atol=1e-6)
    batch.extras["belief"][0, 0] = 0.5
    batch.action[0, 2] = 0.9
    has_moved = np.any(beliefs(batch) != before, -1)
    assert has_moved.tolist() == [[True, True, False, False, False], [False] * 5]


def test_a_discrete_actor_keeps_its_uniform_share():
    agent, state, _, _ = example(with_image=True, behaviour__uniform=0.01)
    state.params["actor"]["out"]["bias"][:] = 100, -100
    (log_probabilities,) = agent.task.policy(state.params, np.zeros(22)).log_probabilities
    np.testing.assert_allclose(np.exp(log_probabilities), [0.995, 0.005], rtol=1e-5)


def test_vectors_are_decoded_to_their_own_units():
    agent, state, _, _ = example()
    out = state.params["decoder"]["vectors"]["out"]
    out["kernel"][:], out["bias"][:] = 0, (np.log(101), 0, -np.log(3))
    decoded = jax.jit(agent.model.decode)(state.params, agent.model.rssm.initial())
    np.testing.assert_allclose(decoded["state"], [100, 0, -2], rtol=1e-5)


@pytest.mark.parametrize("form", ["native", "auto"])
def test_the_joined_convolutions_equal_their_plain_definitions(form):
    rng = np.random.default_rng(0)
    x, kernel, bias = (rng.normal(size=x).astype("f") for x in [(2, 4, 6, 3), (5, 5, 3, 2), 2])

    def same(x):
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(x, ((0, 0), (2, 2), (2, 2), (0, 0))), (5, 5), (1, 2)
        )
        return np.einsum("nhwcab,abcd->nhwd", windows, kernel) + bias

    def apply(layer):
        return jax.jit(lambda x: layer(x, kernel, bias, form))(x)

    pooled = apply(networks.convolve_and_pool)
    np.testing.assert_allclose(pooled, same(x).reshape(2, 2, 2, 3, 2, 2).max((2, 4)), atol=1e-4)
    grown = apply(networks.upsample_and_convolve)
    np.testing.assert_allclose(grown, same(x.repeat(2, 1).repeat(2, 2)), atol=1e-4)


def test_the_coders_give_the_same_values_in_either_form():
    rng = np.random.default_rng(0)
    frames = {"image": rng.integers(256, size=(2, 16, 18, 3), dtype=np.uint8)}
    spec = make_spec((16, 18, 3))
    models = [
        jaxwm.load_config("dreamer:debug", {"agent.model.convolution": form})
        .agent.build(spec)
        .model
        for form in ("native", "matmul")
    ]
    # At first all scales are 1, which would hide one that is applied along the wrong axis.
    shapes = jax.eval_shape(models[0].init, KEY)
    params = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype("f"), shapes)
    latent = jax.tree.map(lambda x: rng.normal(size=x.shape), models[0].rssm.initial(2))

    embeddings = [jax.jit(model.encode)(params, frames) for model in models]
    np.testing.assert_allclose(*embeddings, atol=1e-5)
    images = [jax.jit(model.decode)(params, latent)["image"].astype(int) for model in models]
    np.testing.assert_allclose(*images, atol=1)


@pytest.mark.parametrize("shape", [(10, 10, 4), (84, 84, 1), (9, 40, 3)])
def test_an_image_of_any_size_is_decoded_to_its_own(shape):
    model = jaxwm.load_config("dreamer:debug").agent.build(make_spec(shape)).model
    decoded = jax.eval_shape(lambda: model.decode(model.init(KEY), model.rssm.initial(2)))
    assert decoded["image"].shape == (2, *shape)


def test_without_a_decoder_the_loss_is_that_of_barlow_twins():
    x, y = np.random.default_rng(0).normal(size=(2, 9, 3)).astype("f")
    correlations = np.corrcoef(x[:7].T, y[:7].T)[:3, 3:]
    diagonal = np.diag(correlations)
    expected = np.sum((diagonal - 1) ** 2) + 0.2 * (np.sum(correlations**2) - np.sum(diagonal**2))
    assert barlow_twins(x, y, np.arange(9) < 7, 0.2) == pytest.approx(expected, rel=1e-5)
    agent, state, batch, noise = example(model__decoder=False)
    metrics = jax.eval_shape(agent.loss, state.params, state, batch, noise)[1].metrics
    assert "loss/correlation" in metrics and "decoder" not in state.params


@pytest.mark.parametrize(
    ("changes", "size", "steps_per_update"),
    [
        ({}, "1M", 1),
        ({"env.observation": "pixels"}, "200M", 4),
        ({"env.name": "atari/pong"}, "200M", 16),
        ({"env.name": "crafter/reward"}, "200M", 2),
        ({"agent.replay_ratio": 512, "env.action_repeat": 2}, "1M", 4),
    ],
)
def test_the_published_settings_follow_the_task(changes, size, steps_per_update):
    config = jaxwm.load_config("dreamer", changes)
    agent = config.agent.build(make_spec())
    (job,) = agent.phases(config.budget())[-1].jobs
    assert config.agent.model.size == size
    assert job.due(26_000) - job.due(10_000) == 16_000 // steps_per_update
    short = doctor.shortened(config)
    (job,) = short.agent.build(make_spec()).phases(short.budget())[-1].jobs
    assert job.due(short.steps) == 1


@pytest.mark.parametrize("observation", ["state", "pixels"])
def test_on_a_cpu_the_learning_rate_decays_over_the_whole_run(observation):
    config = jaxwm.load_config("dreamer:cpu", {"env.observation": observation})
    (job,) = config.agent.build(make_spec()).phases(config.budget())[-1].jobs
    assert config.agent.optimiser.decay_updates == pytest.approx(job.due(config.steps), rel=0.02)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (128, 8, 0.98, 4)),
        ({"env.name": "gym/CartPole-v1"}, (128, 8, 0.99, 8)),
        ({"env.observation": "pixels"}, (192, 2, 0.98, 4)),
    ],
)
def test_the_cpu_settings_follow_the_observation_and_the_action_repeat(changes, expected):
    agent = jaxwm.load_config("dreamer:cpu", changes).agent
    weight, horizon = agent.loss.observation, agent.behaviour.horizon
    assert (agent.replay_ratio, weight, agent.discount, horizon) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({"env.name": "atari/pong"}, (4, 40)), ({"env.observation": "pixels"}, (8, 8))],
)
def test_only_dm_controls_frames_get_wider_convolutions_and_less_reward_weight(changes, expected):
    agent = jaxwm.load_config("dreamer:cpu", changes).agent
    assert (agent.model.depth, agent.loss.reward) == expected


def test_the_usual_keys_for_the_rate_of_updates_point_to_the_replay_ratio():
    config = jaxwm.load_config("dreamer", {"schedule.updates": 3})
    with pytest.raises(UserError, match=r"set agent\.replay_ratio"):
        config.require_effective(read_spec(spaces.Discrete(2), spaces.Discrete(2), None))


TOY = QUIET | {
    **dict.fromkeys(("steps", "eval_every", "checkpoint_every", "log_every"), 1000),
    "evaluation.episodes": 10,
    "schedule.random_steps": 100,
    "schedule.batch_size": 8,
    "agent.replay_ratio": 40,
    "agent.discount": 0.5,
    "agent.sample_actions": False,
    "agent.loss.observation": 10.0,
    "agent.model.belief": 16,
    "agent.model.hidden": 32,
    "agent.model.variables": 8,
    "agent.optimiser.learning_rate": 5e-3,
    "agent.optimiser.warmup_updates": 10,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("toy", "changes"),
    [
        (
            "Mirror",
            {
                "agent.behaviour.through_model": True,
                "agent.replay_ratio": 80,
                "agent.loss.reward": 30.0,
                "agent.loss.observation": 30.0,
                "agent.behaviour.entropy": 0.03,
                "agent.optimiser.decay_updates": 2000,
            },
        ),
        *(pytest.param(toy, {}, marks=pytest.mark.full) for toy in ("Mirror", "Bandit")),
    ],
)
def test_it_learns_and_stores_the_latents_that_it_acted_on(tmp_path, toy, changes):
    """Ten is the most. The best constant action scores five."""
    config = jaxwm.load_config("dreamer:debug", TOY | changes | {"env.name": f"tests.toys:{toy}"})
    run = jaxwm.train(config, tmp_path)
    assert jaxwm.read_metrics(run)[-1]["eval/return"] > 7.5
    (rows,) = stored_replay(run)
    chex.assert_type([rows.extras["belief"], rows.extras["classes"]], [np.float16, np.uint8])
    np.testing.assert_array_equal(rows.extras["belief"][200:].any(-1), ~rows.is_first[200:])
