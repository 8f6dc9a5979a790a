"""CoRe and its baselines: losses against values worked out by hand, and where gradients go."""

import dataclasses
import functools
import math
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces

import jaxwm
from jaxwm.agents.core.agent import transitions
from jaxwm.agents.core.model import CoreLossConfig, balanced_kl, contrastive_loss
from jaxwm.nn.distributions import Gaussian, OneHots
from jaxwm.parallel.devices import Devices
from jaxwm.reporting.metrics import read_metrics
from tests.helpers import QUIET, make_spec, random_rows, some_devices

KEY = jax.random.key(0)
FRAME = spaces.Box(0, 255, (12, 12, 3), np.uint8)
SPEC = make_spec(spaces.Dict(image=FRAME, joints=spaces.Box(-1, 1, (2,))))
SHARED = {"encoder", "vectors", "embedding", "cell", "posterior"}
OPTIMISERS = {
    "optimiser": SHARED | {"prior", "predictor", "reward", "inverse"},
    "scale_optimiser": {"logit_scale"},
    "encoder_optimiser": SHARED,
    "curl.optimiser": {"encoder", "bilinear"},
    "critic.optimiser": {"critic"},
    "actor.optimiser": {"actor"},
    "entropy.optimiser": {"log_temperature"},
}


def agent_with(name="core", spec=SPEC, **changes):
    changes = {f"agent.{key.replace('__', '.')}": value for key, value in changes.items()}
    return jaxwm.load_config(f"{name}:debug", changes).agent.build(spec)


def build(*arguments, **changes):
    agent = agent_with(*arguments, **changes)
    return agent, jax.jit(agent.init)(jax.random.key(0, impl="rbg"))


def batch_for(agent, size=3, length=5):
    return random_rows(agent.spec, size, agent.perception.lead + length)


def model_gradients(agent, state, batch=None):
    rows = agent.perception.viewed(batch or batch_for(agent), KEY)
    return jax.jit(jax.grad(agent.model.loss, has_aux=True))(state.params, rows, KEY)


def nonzero(tree):
    return {name for name, part in tree.items() if any(np.any(x) for x in jax.tree.leaves(part))}


class TestInfoNCE:
    # Two sequences of two steps. The logits are i * j for i in 1, 2, 0, 1 and j in 1, 0, 2, 1.
    features, predicted = np.array([[[1.0], [2]], [[0], [1]]]), np.array([[[1.0], [0]], [[2], [1]]])
    logits = np.outer([1, 2, 0, 1], [1, 0, 2, 1])

    def by_hand(self, logits, choices):
        return np.mean(
            [
                math.log(sum(math.exp(logits[i, j]) for j in own)) - logits[i, i]
                for i, own in choices.items()
            ]
        )

    @pytest.mark.parametrize(
        ("negatives", "choices"),
        [
            ("all", dict.fromkeys(range(4), range(4))),
            ("same_sequence", {0: (0, 1), 1: (0, 1), 2: (2, 3), 3: (2, 3)}),
            ("other_sequences", {0: (0, 2, 3), 1: (1, 2, 3), 2: (0, 1, 2), 3: (0, 1, 3)}),
        ],
    )
    def test_values(self, negatives, choices):
        rows, columns = self.by_hand(self.logits, choices), self.by_hand(self.logits.T, choices)
        for over, expected in {
            "predictions": rows,
            "features": columns,
            "both": (rows + columns) / 2,
        }.items():
            loss = contrastive_loss(
                self.features, self.predicted, np.ones((2, 2), bool), over, negatives
            )
            assert loss == pytest.approx(expected, rel=1e-5)

    def test_a_masked_step_is_no_negative_and_both_sides_get_softmax_gradients(self):
        counts = np.array([[True, True], [False, False]])
        loss = functools.partial(
            contrastive_loss, counts=counts, over="predictions", negatives="all"
        )
        value, (by_features, by_predicted) = jax.value_and_grad(loss, (0, 1))(
            self.features, self.predicted
        )
        assert value == pytest.approx(self.by_hand(self.logits, {0: (0, 1), 1: (0, 1)}))
        first, second = (
            1 / (1 + math.exp(-1)),
            1 / (1 + math.exp(-2)),
        )  # Each row's share of column 0.
        np.testing.assert_allclose(
            by_features.ravel(), [(first - 1) / 2, second / 2, 0, 0], rtol=1e-5
        )
        pull = (first - 1 + 2 * second) / 2
        np.testing.assert_allclose(by_predicted.ravel(), [pull, -pull, 0, 0], rtol=1e-5)

    def test_large_logits_stay_finite(self):
        loss = contrastive_loss(
            99 * self.features, 99 * self.predicted, np.ones((2, 2), bool), "both", "all"
        )
        assert np.isfinite(loss)


class TestBalancedKL:
    posterior, prior = (
        Gaussian(jnp.array([3.0]), jnp.array([1.0])),
        Gaussian(jnp.array([1.0]), jnp.array([2.0])),
    )

    def result(self, **options):
        loss = functools.partial(balanced_kl, config=CoreLossConfig(**options))
        return jax.value_and_grad(loss, (0, 1))(self.posterior, self.prior)

    def test_the_value_is_the_kl_and_each_side_gets_its_share_of_the_gradient(self):
        value, (by_posterior, by_prior) = self.result(kl_posterior_share=0.2, free_nats=0.5)
        assert value == pytest.approx(math.log(2) + (1 + 4) / 8 - 0.5)
        np.testing.assert_allclose(
            np.ravel(by_posterior), [0.2 * 0.5, 0.2 * (-1 + 1 / 4)], rtol=1e-6
        )
        np.testing.assert_allclose(
            np.ravel(by_prior), [0.8 * -0.5, 0.8 * (1 / 2 - 5 / 8)], rtol=1e-6
        )

    def test_free_nats_have_no_gradient(self):
        value, gradients = self.result(free_nats=1)
        assert value == 1 and not np.any(jax.tree.leaves(gradients))

    def test_the_likelihood_form(self):
        assert self.result(divergence="likelihood")[0] == pytest.approx(math.log(2) + 4 / 8)

    def test_discrete_states_sum_over_blocks_and_pass_gradients_straight_through(self):
        ours, theirs = (OneHots(jnp.log(jnp.array([x, x]))) for x in ([0.5, 0.5], [0.25, 0.75]))
        assert ours.kl(theirs) == pytest.approx(math.log(2) + math.log(2 / 3), rel=1e-5)
        many = OneHots(jnp.broadcast_to(theirs.log_probabilities, (4000, 2, 2)))
        samples = many.sample(jax.random.normal(KEY, (4000, 4)))
        assert set(np.unique(samples)) == {0, 1}
        np.testing.assert_allclose(samples.mean(0), [0.25, 0.75] * 2, atol=0.03)
        gradient = jax.grad(lambda x: x.sample(jnp.zeros(4)).sum())(theirs)
        np.testing.assert_allclose(gradient.log_probabilities.ravel(), theirs.mean, rtol=1e-6)


def replaced(section, path, value):
    name, _, rest = path.partition(".")
    value = replaced(getattr(section, name), rest, value) if rest else value
    return dataclasses.replace(section, **{name: value})


@pytest.mark.slow
def test_each_optimiser_changes_only_what_it_owns_at_its_own_rate():
    agent, state = build(curl__enabled=True)

    @jax.jit
    def update(rates):
        config = agent.config
        for name, rate in rates.items():
            config = replaced(config, f"{name}.learning_rate", rate)
        return config.build(SPEC).update(state, batch_for(agent), KEY)

    for chosen, owned in OPTIMISERS.items():
        new, metrics = update({name: 0.01 * (name == chosen) for name in OPTIMISERS})
        steps = jax.tree.map(np.subtract, state.params, new.params)
        assert nonzero(steps) == owned
        # Adam's first step is its learning rate.
        assert max(np.abs(x).max() for x in jax.tree.leaves(steps)) == pytest.approx(0.01, rel=1e-2)
    assert {"loss/curl", "model/logit_scale", "critic/encoder_gradient_norm"} <= metrics.keys()


def test_the_critics_gradient_into_the_encoder_is_clipped():
    agent, state = build("rsac", encoder_optimiser__clip=1e-4)
    new, metrics = jax.jit(agent.update)(state, batch_for(agent), KEY)
    (adam,) = (x for name, x in new.optimisers.items() if "encoder" in name)
    assert metrics["critic/encoder_gradient_norm"] > 1e-2
    assert optax.tree.norm(optax.tree.get(adam, "mu")) == pytest.approx(0.1 * 1e-4, rel=1e-3)
    assert state.params.keys() == SHARED | {"gate", "actor", "critic", "log_temperature"}


def test_weight_decay_reaches_kernels_only():
    silent = {f"loss__{name}": 0 for name in ("contrastive", "reward", "inverse")}
    agent, state = build(weight_decay=1, loss__free_nats=1e9, **silent)
    state = state._replace(params=jax.tree.map(lambda x: x + 0.5, state.params))
    new, _ = jax.jit(agent.fit_model)(state, agent.perception.viewed(batch_for(agent), KEY), KEY)
    old, new = state.params["cell"]["hidden0"], new.params["cell"]["hidden0"]
    np.testing.assert_array_equal(new["bias"], old["bias"])
    np.testing.assert_allclose(
        new["kernel"], old["kernel"] - 3e-4 * np.sign(old["kernel"]), atol=1e-6
    )


@pytest.mark.parametrize(
    ("changes", "reached"),
    [
        ({}, SHARED | {"prior", "predictor", "decoder"}),
        ({"loss__predict_from": "posterior"}, SHARED | {"predictor", "decoder"}),
        ({"loss__pixels_as_probe": True}, {"predictor", "decoder"}),
    ],
)
@pytest.mark.slow
def test_where_the_pixel_loss_reaches(changes, reached):
    silent = {f"loss__{name}": 0 for name in ("contrastive", "reward", "inverse", "kl")}
    assert nonzero(model_gradients(*build(loss__pixels=1, **silent, **changes))[0]) == reached


SWITCHES = [
    {
        "model__kind": "memoryless",
        "model__classes": 2,
        "model__decode_means": True,
        "loss__reward_from": "prior",
        "loss__negatives": "same_sequence",
        "encoder__padded": 1,
        "view__same_crop_over_time": False,
        "critic_trains_encoder": False,
    },
    {
        "model__propagate_means": True,
        "loss__divergence": "likelihood",
        "model__control_means": False,
        "encoder__gate": "bounded",
        "view__frames": 2,
        "precision": "bfloat16",
        "entropy__mean_limit": 0.001,
        "entropy__max_temperature": 0.05,
    },
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "switches",
    [SWITCHES[0], pytest.param(SWITCHES[1], marks=pytest.mark.full)],
    ids=["discrete", "deterministic"],
)
def test_each_switch_changes_the_update_and_together_they_learn_and_act(switches):
    programs = set()
    for count in range(len(switches) + 1):
        agent = agent_with(**dict(list(switches.items())[:count]))
        traced = jax.jit(agent.update).trace(jax.eval_shape(agent.init, KEY), batch_for(agent), KEY)
        programs.add(traced.lower().as_text())
    assert len(programs) == len(switches) + 1

    agent, state = build(**switches)
    state, metrics = jax.jit(agent.update)(state, batch_for(agent), KEY)
    inputs = agent.initial_carry(2), random_rows(SPEC, 2).observation, jax.random.split(KEY)
    action = jax.jit(agent.act, static_argnums=4)(agent.policy(state), *inputs, False)[0]
    chex.assert_tree_all_finite((state, metrics, action))
    assert np.abs(action).max() <= agent.config.entropy.mean_limit
    assert np.exp(state.params["log_temperature"]) <= agent.config.entropy.max_temperature + 1e-6


def test_the_loss_is_the_same_on_one_and_four_devices_and_has_every_negative():
    agent, state = build()
    batch = batch_for(agent, 6)._replace(is_first=np.zeros((6, 5), bool)).map(lambda x: x[None])

    @jax.jit
    def losses(params, batch):
        return agent.model.loss(
            params, agent.perception.viewed(batch.map(lambda x: x[0]), KEY), KEY
        )[1]

    sharded = Devices(some_devices(4)).join(batch.padded(8, axis=1))
    chex.assert_trees_all_close(
        *jax.device_get([losses(state.params, x) for x in (batch, sharded)]), rtol=1e-4
    )
    guessing = losses(state.params | {"logit_scale": jnp.float32(-50)}, sharded)
    assert guessing["loss/contrastive"] == pytest.approx(math.log(6 * 4))


def test_acting_filters_as_training_does_and_an_episode_starts_with_no_belief():
    agent, state = build(model__propagate_means=True, view__frames=2)
    batch = batch_for(agent, 1)._replace(is_first=np.arange(6)[None] < 2)
    rows = agent.perception.viewed(batch, None)
    expected = agent.states(state.params, rows, KEY)
    assert not expected[0, 0, 4:].any() and expected[0, 1, 4:].all()
    carry = agent.initial_carry(1)
    for t in range(5):
        observation = {name: x[:, t + 1] for name, x in batch.observation.items()}
        carry = carry._replace(action=rows.action[:, t])
        _, carry, _ = agent.act(agent.policy(state), carry, observation, KEY[None], False)
        np.testing.assert_allclose(np.hstack(carry.latent[::-1]), expected[:, t], atol=1e-4)


def test_a_step_pairs_states_with_the_action_between_them_and_keeps_its_terminal():
    rows = random_rows(SPEC, 1, 4)._replace(
        reward=np.arange(4.0)[None],
        is_first=np.arange(4)[None] == 2,
        is_terminal=np.arange(4)[None] == 1,
    )
    steps = transitions(np.arange(4.0).reshape(1, 4, 1), rows)
    assert (steps.obs.vector.ravel().tolist(), steps.next_obs.vector.ravel().tolist()) == (
        [0, 1, 2],
        [1, 2, 3],
    )
    assert steps.reward.tolist() == [1, 2, 3] and steps.weight.tolist() == [1, 0, 1]
    assert steps.is_terminal.tolist() == [True, False, False]
    np.testing.assert_array_equal(steps.action, rows.action[0, 1:])


def test_the_open_loop_starts_from_posteriors_and_applies_each_action_on_time():
    agent, state = build("recon")
    state = state._replace(params=jax.tree.map(lambda x: 3 * x, state.params))
    batch = batch_for(agent, 1, 6)._replace(is_first=np.zeros((1, 6), bool))

    def clips(batch):
        drawn = jax.jit(agent.illustrate)(state, batch, np.arange(6)[None] < 2, None)
        return {title.partition(" ")[2]: np.asarray(x[0]) for title, x in drawn.items()}

    def changed_steps(other):
        return np.flatnonzero(
            (clips(other)["open loop"] != base["open loop"]).any((1, 2, 3))
        ).tolist()

    base, later = clips(batch), np.arange(6)[None, :, None] >= 2
    np.testing.assert_array_equal(base["open loop"][:2], base["posterior"][:2])
    hidden = batch.observation | {"image": batch.observation["image"] * ~later[..., None, None]}
    assert changed_steps(batch._replace(observation=hidden)) == []
    assert changed_steps(batch._replace(action=batch.action + (np.arange(6) == 3)[:, None]))[0] == 3


def test_targets_and_clean_frames_are_cropped_as_the_input_is_once_for_each_sequence():
    spec = make_spec(spaces.Dict(image=FRAME, clean_image=FRAME))
    agent, state = build("recon", spec, view__padding=2)
    ramp = np.broadcast_to(np.arange(144, dtype=np.uint8).reshape(12, 12, 1), (8, 3, 12, 12, 3))
    batch = batch_for(agent, 8, 3)._replace(observation={"image": ramp, "clean_image": ramp + 100})
    view = agent.perception.viewed(batch, KEY).observation
    np.testing.assert_array_equal(view["target0"], view["image0"] + 100)
    assert (view["image0"] == view["image0"][:, :1]).all() and len(
        np.unique(view["image0"][:, 0, 5, 5])
    ) > 3
    assert list(state.params["encoder"]) == ["image0"], "the clean frame is no input"


def test_curl_encodes_two_different_crops_on_one_scale_and_its_slow_encoder_follows():
    agent, state = build("curl", curl__target_rate=0.25)
    with mock.patch.object(
        agent.perception, "_encoder", wraps=agent.perception._encoder
    ) as encoder:
        new, _ = agent.fit_curl(state, batch_for(agent), KEY)
    first, second = (call.args[1] for call in encoder.call_args_list)
    assert 0.9 < first.max() <= 1 and 0.9 < second.max() <= 1 and (first != second).any()
    expected = jax.tree.map(
        lambda a, b: 0.75 * a + 0.25 * b, state.params["encoder"], new.params["encoder"]
    )
    chex.assert_trees_all_close(new.targets["encoder"], expected, atol=1e-6)


@pytest.mark.parametrize(("gate", "floor"), [("free", 0), ("bounded", 1 / (1 + math.e))])
def test_the_gate_masks_each_frame_of_a_stack_and_closes_unless_bounded(gate, floor):
    agent, state = build("rad", encoder__gate=gate)
    params, stacks = state.params["gate"]["image0"], jax.random.uniform(KEY, (2, 11, 11, 9))
    masks = agent.perception.masks(params, stacks)
    other = agent.perception.masks(params, stacks.at[..., :3].set(0))
    assert (masks != other).any((0, 1, 2)).tolist() == [True] * 3 + [False] * 6
    shut = params | {"out": params["out"] | {"bias": jnp.array([-99.0])}}
    np.testing.assert_allclose(agent.perception.masks(shut, stacks), floor, atol=1e-6)


def test_the_published_networks_have_the_published_shapes():
    agent = jaxwm.load_config("core").agent.build(make_spec((100, 100, 3), 6))
    params = jax.tree.map(lambda x: x.shape, jax.eval_shape(agent.init, KEY).params)
    assert params["encoder"]["image0"]["out"]["kernel"] == (35 * 35 * 32, 50)
    assert params["cell"]["gates"] == {"kernel": (400 + 200, 600)}
    assert params["prior"]["norm"]["scale"] == (128,) and params["predictor"]["hidden0"][
        "kernel"
    ] == (264, 256)


@pytest.mark.slow
@pytest.mark.usefixtures("without_pages")
@pytest.mark.parametrize("name", ["core", "rad"])
def test_it_learns_to_act_on_a_frame_that_is_gone(tmp_path, name):
    changes = QUIET | {
        "env.name": "tests.toys:Flash",
        "steps": 800,
        "eval_every": 800,
        "checkpoint_every": 800,
        "evaluation.episodes": 10,
        "schedule.every": 20,
        "schedule.updates": 20,
        "schedule.batch_size": 16,
        "agent.entropy.initial_log_std": -0.5,
        **{f"agent.{part}.hidden": (32,) for part in ("actor", "critic")},
        **{
            f"agent.{part}optimiser.learning_rate": 5e-3
            for part in ("actor.", "critic.", "encoder_")
        },
    }
    folder = jaxwm.train(jaxwm.load_config(f"{name}:debug", changes), tmp_path)
    assert read_metrics(folder)[-1]["eval/return"] > 0.7


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("rad", {"agent.critic_trains_encoder": False}, "nothing would train the encoder"),
        ("curl", {"agent.view.random_crop": False}, "needs agent.view.random_crop"),
        ("core", {"agent.loss.divergence": "likelihood"}, "needs agent.model.propagate_means"),
        (
            "rsac",
            {"agent.critic_trains_encoder": False, "agent.curl.enabled": True},
            "nothing would",
        ),
        ("rad", {"agent.activation": "relu"}, "would do nothing"),
        (
            "core",
            {"agent.loss.negatives": "same_sequence", "schedule.batch_length": 2},
            "no negatives",
        ),
        ("core", {"agent.model.classes": 3}, "must divide"),
        ("core", {"agent.encoder.padded": 9}, "more layers"),
        ("core", {"env.distraction.paired": True}, "needs agent.loss.pixels"),
        (
            "planet",
            {"env.distraction.difficulty": "easy", "env.distraction.paired": True},
            "clean frame",
        ),
        ("recon", {"env.observation": "state"}, "needs an image"),
        ("core", {"schedule.batch_length": 1}, "at least 2"),
        ("rad", {"agent.model.belief": 3}, "would do nothing: agent.model.kind is none"),
        ("rsac", {"agent.optimiser.clip": 3}, "would do nothing: the model has no loss"),
        ("recon", {"agent.loss.negatives": "all"}, "would do nothing: agent.loss.contrastive is 0"),
        ("core", {"agent.curl.target_rate": 1}, "would do nothing: agent.curl.enabled is false"),
        (
            "core",
            {"env.name": "gym/CartPole-v1", "env.observation": "state"},
            "needs continuous actions",
        ),
    ],
)
def test_a_setting_that_cannot_work_or_would_do_nothing_is_refused(
    tmp_path, name, changes, message
):
    with pytest.raises(jaxwm.UserError, match=message):
        jaxwm.train(jaxwm.load_config(f"{name}:debug", changes), tmp_path)
