"""The ensemble, imagination, the rate, and the runs that are made of them."""

from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxwm
from jaxwm import UserError
from jaxwm.agents.mbpo.agent import MixConfig
from jaxwm.agents.mbpo.dynamics import (
    Dynamics,
    DynamicsConfig,
    Examples,
    ImaginationConfig,
    Imagined,
    imagine,
)
from jaxwm.agents.parts.train_state import OptimiserConfig, TrainState
from jaxwm.agents.ptgood import Mixture, Novelty, NoveltyConfig, bottleneck_loss
from jaxwm.inference import exporting
from jaxwm.nn.distributions import Gaussian
from jaxwm.nn.normalisers import Normaliser
from jaxwm.reporting.metrics import read_metrics, series
from jaxwm.runs import resuming, weights
from jaxwm.runs.weights import Weights, read_weights
from tests.helpers import QUIET, make_spec, random_rows, stopping_at

pytestmark = pytest.mark.usefixtures("without_pages")

KEY = jax.random.key(0, impl="rbg")


def fixed_model(means, raw=-30.0, elites=(0, 1)):
    """An ensemble over one state and one action, whose members predict `means`, [M, 2]."""
    config = DynamicsConfig(len(means), len(elites), hidden=(), weight_decay=0)
    dynamics = Dynamics(config, 1, 1, "float32")
    state = dynamics.init(TrainState.create(), KEY)
    bias = jnp.c_[jnp.array(means, float), jnp.full((len(means), 2), raw)][:, None]
    params = state.params["model"] | {"out_bias": bias, "out_kernel": jnp.zeros((len(means), 2, 4))}
    return dynamics, state.with_entries(
        params={"model": params}, findings={"model": jnp.array(elites)}
    )


def test_the_log_variance_is_bounded_softly_and_the_loss_is_the_surprise():
    for raw, expected in ((-99, -10), (99, 0.5), (-4, -4.0086)):
        dynamics, state = fixed_model([[1, 2], [0, 0]], raw)
        assert 2 * np.log(dynamics.predict(state, jnp.zeros((1, 2))).std) == pytest.approx(
            expected, abs=1e-3
        )
    batch = Examples(jnp.zeros((2, 1, 2)), jnp.ones((2, 1, 2)), jnp.ones((2, 1, 2)))
    surprise = -2 * stats.norm([[1, 2], [0, 0]], np.exp(-4.0086 / 2)).logpdf(1) - np.log(2 * np.pi)
    loss = dynamics.loss(state.params["model"], state.normalisers["model"], batch)
    assert loss == pytest.approx(surprise.mean(1).sum() + 0.01 * 4 * 10.5, rel=1e-3)


def test_an_unseen_state_is_left_out_and_its_reward_is_not():
    agent = jaxwm.load_config("mbpo:debug").agent.build(spec := make_spec((2,), 1))
    batch = random_rows(spec, 2, 2)
    batch.is_unseen[0, 1] = True
    examples = agent.examples(batch)
    assert examples.known.tolist() == [[0, 0, 1], [1, 1, 1]]
    change = np.diff(batch.observation["state"], axis=1)[:, 0]
    np.testing.assert_allclose(examples.targets, np.c_[change, batch.reward[:, 1]])


def test_each_row_is_sampled_from_an_elite_at_its_own_input():
    dynamics, state = fixed_model([[0, 1], [0, 2], [0, 3]], elites=(0, 2))
    kernel = state.params["model"]["out_kernel"].at[:, 0, 0].set(1)
    state = state.with_entries(params={"model": state.params["model"] | {"out_kernel": kernel}})
    samples = np.round(dynamics.sample(state, jnp.c_[jnp.arange(101), jnp.zeros(101)], KEY))
    assert samples[:, 0].tolist() == list(range(101))
    assert set(samples[:, 1].tolist()) == {1, 3} and 10 < (samples[:50, 1] == 1).sum() < 40


def test_a_fit_stops_on_its_holdout_restores_the_best_and_keeps_its_scaler():
    options = {"hidden": (16,), "batch_size": 16, "epoch_batches": 20, "patience": 2}
    dynamics = Dynamics(
        DynamicsConfig(3, 2, **options, optimiser=OptimiserConfig(1e-2)), 1, 1, "float32"
    )
    state, epoch = dynamics.init(TrainState.create(), KEY), jax.jit(dynamics.epoch)
    x = jax.random.normal(KEY, (64, 2))
    pool = Examples(5 * x + 9, x, jnp.ones((64, 2)))

    def fit(state, pool, holdout):
        for count in range(1, 200):
            state, metrics = epoch(state, pool, holdout, jax.random.fold_in(KEY, count))
            if metrics["done"]:
                return state, count

    fitted, epochs = fit(state, pool, pool)
    errors = ((dynamics.predict(fitted, pool.inputs).mean - x) ** 2).mean((1, 2))
    assert epochs > 3 and errors.max() < 0.05
    assert fitted.findings["model"].tolist() == errors.argsort()[:2].tolist()

    # Training on other targets can only hurt on the holdout.
    again, epochs = fit(fitted, Examples(pool.inputs + 1, -x, pool.known), pool)
    assert epochs == 2
    chex.assert_trees_all_equal(
        (again.params, again.normalisers), (fitted.params, fitted.normalisers)
    )


def test_a_first_fit_keeps_what_it_learned_and_its_rate_follows_its_own_steps():
    optimiser = OptimiserConfig(1e-5, warmup_updates=10**4)
    dynamics = Dynamics(
        DynamicsConfig(1, 1, (), "elu", 4, 100, 1, optimiser=optimiser, standardise_targets=False),
        1,
        1,
        "float32",
    )
    state, pool = dynamics.init(TrainState.create(), KEY), Examples(*jnp.ones((3, 8, 2)))
    fitted, _ = dynamics.epoch(state, pool, pool, KEY)
    # Under a steady gradient, Adam moves by the sum of its rates.
    moved = fitted.params["model"]["out_bias"][0, 0, 0]
    assert moved == pytest.approx(1e-9 * sum(range(101)), rel=1e-2)


def test_targets_of_any_size_are_learned_alike_even_one_that_was_constant_at_first():
    options = {"hidden": (32,), "batch_size": 32, "epoch_batches": 300, "epochs": 1}
    config = DynamicsConfig(1, 1, **options, optimiser=OptimiserConfig(1e-2))
    dynamics = Dynamics(config, 3, 1, "float32")
    state, epoch = dynamics.init(TrainState.create(), KEY), jax.jit(dynamics.epoch)
    x = jax.random.normal(KEY, (256, 4))
    for sizes in ([1e4, 1e-3, 1, 0], [1e4, 1e-3, 1, 100]):
        sizes = np.array(sizes)
        pool = Examples(x, sizes * (x + 5), jnp.ones_like(x))
        for _ in range(3):
            state, _ = epoch(state, pool, pool, KEY)
        mean, std = dynamics.predict(state, x)
        assert (np.abs(mean[0] - pool.targets).mean(0) < 0.1 * sizes + 1e-6).all()
        assert (std[0].mean(0) < 0.3 * sizes + 1e-6).all()


def test_the_pretrained_policy_is_evaluated_once_before_fine_tuning(tmp_path):
    config = jaxwm.load_config("ptgood:debug", QUIET | {"steps": 0, "eval_every": 6})
    evaluations = [x for x in read_metrics(jaxwm.train(config, tmp_path)) if "eval/return" in x]
    assert [(row["updates"], "eval/rate" in row) for row in evaluations] == [(6, False), (12, True)]


def test_a_constant_input_is_not_magnified():
    values = jnp.c_[jnp.full(999, 70.1), jnp.linspace(0, 1e-3, 999)]
    scaler = Normaliser.create((2,)).update(values, jnp.ones(999, bool))
    scaled = scaler.normalise_varying(scaler.mean + jnp.array([0.5, 12**-0.5 * 1e-3]))
    assert scaled.tolist() == pytest.approx([0.5, 1], abs=0.01)


def test_without_a_dataset_nothing_is_imagined_or_learned_before_the_first_fit():
    config = jaxwm.load_config("mbpo:cpu", {"schedule.random_steps": 250})
    (phase,) = config.agent.build(make_spec((2,), 1)).phases(config.budget())
    assert [(job.due(399), job.due(400) > 0) for job in phase.jobs[1:]] == [(0, True)] * 3


@pytest.mark.parametrize(
    ("components", "untrained", "changes", "skipped"),
    [
        ((), [], {}, {"model", "offline", "encoders", "marginal"}),
        ((), ["encoders", "marginal"], {}, {"model", "offline"}),
        (("actor", "normalisers"), [], {}, set()),
        (("marginal",), [], {}, set()),
        (("model",), [], {"agent.actor.hidden": (3,)}, {"model"}),
        (("actor",), [], {"agent.model.activation": "tanh"}, set()),
        (("critic",), [], {"agent.critic.activation": "tanh"}, None),
        (("actor",), [], {"agent.entropy.log_std_range": (-3, 1)}, None),
    ],
)
def test_a_warm_start_skips_only_what_came_whole_and_trained(
    monkeypatch, components, untrained, changes, skipped
):
    def blank(config):
        shapes = jax.eval_shape(config.agent.build(spec).init, KEY)
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)

    spec, theirs = make_spec((2,), 1), jaxwm.load_config("ptgood:debug")
    arrays = weights.named_arrays(blank(theirs))
    source = Weights(Path("source"), theirs, spec, {}, 0, arrays, untrained, False, True, False)
    monkeypatch.setattr(resuming, "read_weights", lambda *_, **__: source)
    ours = theirs.override({"warm_start.path": "x", "warm_start.components": components} | changes)
    if skipped is None:
        with pytest.raises(UserError, match=f"would act differently: {next(iter(changes))}"):
            resuming.warm_start(blank(ours), ours, spec)
        return
    _, loaded = resuming.warm_start(blank(ours), ours, spec)
    phases = ours.agent.build(spec).phases(ours.budget())
    assert {phase.name for phase in phases if phase.is_covered_by(loaded)} == skipped


def rollouts(means=((1, 5), (1, 5), (1, 11)), **options):
    """From 0 and from 2, moving by 1, and terminal beyond 2.5. The members' disagreement is 8/3."""
    dynamics, state = fixed_model(means)
    config = ImaginationConfig(starts=2, horizon=3, **options)
    starts, policy = jnp.array([[0.0], [2]]), lambda states, key: 0 * states
    return imagine(
        config, dynamics, state, policy, lambda x: (x[:, 0] > 2.5) & (x[:, 0] < 3.5), starts, KEY
    )


def test_a_rollout_keeps_its_terminal_step_and_drops_what_follows():
    steps, metrics = rollouts()
    assert steps.weight.reshape(3, 2).T.tolist() == [[1, 1, 1], [1, 0, 0]]
    assert steps.is_terminal[steps.weight > 0].tolist() == [False, True, False, True]
    assert metrics["imagination/length"] == 2 and "imagination/disagreement" not in metrics
    assert not rollouts(((0, 5),) * 3)[0].is_terminal.any()


def test_the_penalties():
    steps, metrics = rollouts(reward_penalty=1.5, weight_penalty=3, threshold=2.7)
    assert (steps.reward[0], steps.weight[0]) == pytest.approx((5 - 4, 1 / 9), abs=0.03)
    assert metrics["imagination/disagreement"] == pytest.approx(8 / 3)
    assert not rollouts(threshold=2.6)[0].weight.any()


def test_a_diverged_model_gives_no_steps_and_is_counted():
    steps, metrics = rollouts(((np.nan, 5),) * 3)
    assert not steps.weight.any() and metrics["imagination/diverged"] == 2
    chex.assert_tree_all_finite((steps, metrics))


def test_the_buffer_keeps_the_newest_live_steps():
    buffer, steps = Imagined.empty(ImaginationConfig(2, 3), 1, 1), rollouts()[0]
    assert not buffer.sample(5, KEY).weight.any()
    buffer = buffer.extended(steps._replace(reward=jnp.arange(6.0)))
    assert set(buffer.sample(200, KEY).reward.tolist()) == {0, 1, 2, 4}
    buffer = buffer.extended(steps._replace(reward=10 + jnp.arange(6.0)))
    assert set(buffer.sample(200, KEY).reward.tolist()) == {10, 11, 12, 14, 0, 1}


def test_a_batch_keeps_its_size_in_every_mix():
    thirds = MixConfig(1, 1, 1)
    assert thirds.sizes(768, ("offline", "online")) == {"offline": 256, "online": 256, "model": 256}
    assert thirds.sizes(768, ("offline",)) == {"offline": 384, "model": 384}
    assert MixConfig(online=0).sizes(7, ("online",)) == {"model": 7}
    assert sum(MixConfig().sizes(101, ("offline", "online")).values()) == 101


def test_the_bottleneck_and_the_mixture_against_scipy():
    rng = np.random.default_rng(0)
    means, stds, noise = (
        rng.normal(size=(2, 3, 2)),
        rng.uniform(0.5, 2, (2, 3, 2)),
        rng.normal(size=(3, 2)),
    )
    codes = means[0] + stds[0] * noise
    scores = np.array(
        [
            [stats.norm(m, s).logpdf(z).sum() for m, s in zip(means[1], stds[1], strict=True)]
            for z in codes
        ]
    )
    residual = stats.norm(means[0], stds[0]).logpdf(codes).sum(1) - scores.diagonal()
    contrast = special.logsumexp(scores, 1) - scores.diagonal()
    found = bottleneck_loss(
        *map(Gaussian, jnp.array(means), jnp.array(stds)), jnp.array(noise), 0.3
    )
    assert found == pytest.approx(
        ((0.3 * residual + contrast).mean(), np.log(3) - contrast.mean()), rel=1e-4
    )

    mixture = Mixture(jnp.log(jnp.array([1.0, 2, 5])), jnp.array(means[1]), jnp.log(stds[1]))
    expected = special.logsumexp(scores, 1, np.array([1, 2, 5]) / 8)
    np.testing.assert_allclose(mixture.log_probability(jnp.array(codes)), expected, rtol=5e-3)


def test_the_rate_is_high_where_there_was_no_data():
    config = NoveltyConfig((16,), 2, components=4, optimiser=OptimiserConfig(1e-2))
    novelty, keys = Novelty(config, 2), jax.random.split(KEY, 300)
    state = novelty.init(fixed_model([[0, 0]] * 2)[1], KEY)

    def data(key):
        return jax.random.normal(key, (64, 2)) * 0.3 + jnp.resize(jnp.array([[-2], [2]]), (64, 1))

    state, _ = state.scan(lambda state, key: novelty.fit_encoders(state, data(key), key), keys)
    state, _ = state.scan(lambda state, key: novelty.fit_marginal(state, data(key)), keys)
    unseen = jnp.array([[0.0, 0], [5, 5], [-2, 2]])
    assert novelty.rate(state, unseen).min() > np.quantile(novelty.rate(state, data(KEY)), 0.95)


TOY = QUIET | {
    "env.name": "tests.toys:Cliff",
    "agent.termination": "tests.toys:has_fallen",
    "steps": 0,
    "updates": 600,
    **dict.fromkeys(("eval_every", "checkpoint_every", "log_every"), 1000),
    "dataset.collect": "random",
    "dataset.episodes": 60,
    "agent.discount": 0.9,
    "agent.mix.offline": 0,
    "agent.model.hidden": (16,),
    "agent.model.batch_size": 32,
    "agent.model.epoch_batches": 50,
    "agent.model.epochs": 99,
    "agent.model.optimiser.learning_rate": 1e-2,
    "agent.imagination.starts": 200,
    "agent.imagination.period": 100,
    "agent.critic.hidden": (32,),
    "agent.critic.target_rate": 0.1,
    **{f"agent.{part}.optimiser.learning_rate": 1e-2 for part in ("actor", "critic")},
}


def test_mbpo_learns_from_imagined_steps_alone_to_avoid_a_terminal_that_pays(tmp_path):
    rows = read_metrics(jaxwm.train(jaxwm.load_config("mbpo:debug", TOY), tmp_path))
    assert rows[-1]["eval/length"] == 10 and rows[-1]["eval/state_error"] < 0.01
    assert 5 < series(rows, "model_phase/loss/model", "phase_step")[0][-1] < 99


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"agent.termination": "builtins:len"}, "must give one bool for each state"),
        ({"agent.termination": "builtins:abs"}, "fails: TypeError"),
        ({"env.observation": "pixels"}, "cannot read the image"),
        ({"agent.model.elites": 4}, "exceeds agent.model.members"),
        ({"agent.mix.model": 0, "agent.mix.offline": 0}, "gives no share"),
        ({"dataset.collect": None, "updates": 0}, "fine-tunes from a dataset"),
        ({"agent.planner.depth": 99}, "max_nodes"),
        ({"agent.planner.probability": 0, "agent.planner.noise": 1}, "would do nothing"),
    ],
)
def test_a_mistake_is_refused_before_any_phase(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        jaxwm.train(jaxwm.load_config("ptgood:debug", changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.full
def test_each_phase_loads_from_another_run_and_an_export_plans_as_its_run_does(tmp_path, capsys):
    def train(name, changes):
        return jaxwm.train(jaxwm.load_config("ptgood:debug", QUIET | changes), tmp_path / name)

    with stopping_at(2), pytest.raises(jaxwm.Interrupted):
        train("first", {"steps": 0})
    assert read_weights(tmp_path / "first").untrained == ["model", "critic", "encoders", "marginal"]
    first = train("first", {"steps": 0})
    evaluations = [row for row in read_metrics(first) if "eval/return" in row]
    assert [(x["env_steps"], "eval/rate" in x) for x in evaluations] == [(0, True)]
    exporting.export(first, tmp_path / "export")
    run, export = jaxwm.load_policy(first), jaxwm.load_policy(tmp_path / "export")
    actions = [
        loaded.act([1, 0, 0], loaded.initial_state(3), stochastic=stochastic)[0]
        for loaded, stochastic in ((run, True), (export, True), (export, False))
    ]
    assert actions[0] == actions[1] != actions[2]

    parts = {"warm_start.parts.encoders": first, "warm_start.parts.model": tmp_path / "export"}
    later = {"agent.model.refit_period": 99, "agent.novelty.refresh_period": 40}
    capsys.readouterr()
    second = train("second", {"seed": 1} | {key: str(x) for key, x in parts.items()} | later)
    output = capsys.readouterr()
    assert output.out.count("Skipping") == 2 and not output.err
    phases = {
        name.partition("_phase/")[0]
        for row in read_metrics(second)
        for name in row
        if "_phase/" in name
    }
    assert phases == {"imagination", "offline", "rollouts", "marginal", "baseline"}
    before, after = (read_weights(run).arrays for run in (first, second))
    for name in (
        "params/model/out_kernel",
        "normalisers/model/mean",
        "findings/model",
        "normalisers/encoders/mean",
    ):
        np.testing.assert_array_equal(before[name], after[name])
    assert after["optimisers/encoders/1/count"] == 3  # The refresh.


@pytest.mark.parametrize("rule", [None, "tests.toys:has_fallen"])
def test_terminal_states_are_learned_or_ruled_in_the_tasks_own_units(tmp_path, rule):
    changes = {"env.name": "tests.toys:Cliff", "agent.termination": rule, "steps": 200}
    changes |= {"schedule.random_steps": 200, "agent.model.refit_period": 200}
    changes |= {"agent.model.batch_size": 32, "agent.model.epoch_batches": 200}
    changes |= {"agent.model.optimiser.learning_rate": 1e-2, "report.page": False}
    model = jaxwm.load_model(
        jaxwm.train(jaxwm.load_config("mbpo:debug", QUIET | changes), tmp_path)
    )
    future = model.imagine(model.observe(np.zeros(2)), [[[-0.5]], [[0.9]]])
    assert future.continues.tolist() == [[1], [0]]
    np.testing.assert_allclose(future.rewards, [[1], [2]], atol=0.3)
