"""TD-MPC2's sizes, rules and masks, and what it learns through the real loop."""

import collections

import chex
import jax
import numpy as np
import pytest
from scipy import stats

import jaxwm
from jaxwm import UserError
from jaxwm.agents.tdmpc2.agent import Sequences
from jaxwm.agents.tdmpc2.model import mish
from jaxwm.envs.pool import Pool
from jaxwm.inference import exporting
from jaxwm.reporting.metrics import read_metrics, series
from jaxwm.training import doctor
from tests.helpers import QUIET, make_spec, random_rows

pytestmark = pytest.mark.usefixtures("without_pages")

SPEC = make_spec((3,), 2)
KEY = jax.random.key(0, impl="rbg")
TOY = QUIET | {
    "steps": 600,
    "eval_every": 600,
    "checkpoint_every": 600,
    "evaluation.episodes": 5,
    "env.count": 2,
    "env.workers": False,
    "schedule.random_steps": 200,
    "schedule.every": 20,
    "schedule.updates": 20,
    "schedule.batch_size": 16,
    "agent.discount": 0.8,
    "agent.target_rate": 0.1,
    "agent.model.hidden": 16,
    "agent.model.q_count": 2,
    "agent.model.bins": 21,
    "agent.model.bin_limit": 3.0,
    "agent.optimiser.learning_rate": 1e-2,
    "agent.prior.optimiser.learning_rate": 3e-3,
    "agent.planner.horizon": 1,
    "agent.planner.sharpness": 20.0,
}


def build(changes=(), spec=SPEC, source="tdmpc2:debug"):
    return jaxwm.load_config(source, dict(changes)).agent.build(spec)


def parameters(agent, *names):
    params = jax.eval_shape(agent.init, KEY).params
    return sum(x.size for name in names or params for x in jax.tree.leaves(params[name]))


def test_the_published_sizes():
    spec = make_spec((24,), 6)
    counts = {
        size: parameters(build({"agent.model.size": size}, spec, "tdmpc2"))
        for size in ("1M", "5M", "19M", "48M", "317M")
    }
    assert (counts["1M"], counts["5M"]) == (1_214_651, 4_960_618)
    for size in "19M", "48M", "317M":  # Their names count the inputs of 80 tasks too.
        assert counts[size] == pytest.approx(1e6 * int(size[:-1]), rel=0.07)
    pixels = build({"env.observation": "pixels"}, make_spec((64, 64, 3), 6), "tdmpc2")
    assert parameters(pixels, "encoder") == 58_272


@pytest.mark.parametrize(
    ("changes", "discount", "random_steps", "first_updates"),
    [
        ({}, 0.99, 5000, 2500),
        ({"env.action_repeat": 1}, 0.995, 5000, 5000),
        ({"env.time_limit": 100}, 0.95, 2000, 1000),
        ({"env.name": "gym/Hopper-v5"}, 0.99, 5000, 5000),
        ({"env.name": "gym/Pendulum-v1"}, 0.975, 1000, 1000),
        ({"env.name": "gym/gymnasium.envs:Pendulum"}, 0.975, 1000, 1000),
        ({"schedule.random_steps": 60}, 0.99, 60, 30),
        ({"updates": 5, "dataset.collect": "random"}, 0.99, 0, 0),
    ],
)
def test_the_rules_for_the_discount_and_the_start(changes, discount, random_steps, first_updates):
    config = jaxwm.load_config("tdmpc2", changes)
    assert config.agent.discount == pytest.approx(discount)
    assert config.schedule.random_steps == random_steps
    (job,) = config.agent.build(SPEC).phases(config.budget())[-1].jobs
    first = max(random_steps, job.every)
    due = [job.due(x) for x in (first - 1, first, first + job.every)]
    assert due == [0, first_updates + 1, first_updates + 2]


@pytest.mark.parametrize("side", [10, 28, 32, 33, 64])
def test_convolutions_never_squeeze_a_frame_below_the_latents_size(side):
    changes = {"env.name": "gym/Pendulum-v1", "env.observation": "pixels"}
    agent = build(changes, make_spec((side, side, 3)), "tdmpc2:cpu")
    encoder = jax.eval_shape(agent.init, KEY).params["encoder"]
    assert "out" not in encoder or encoder["out"]["kernel"].shape[0] >= 64


def test_the_doctors_dry_run_makes_one_update():
    config = doctor.shortened(jaxwm.load_config("tdmpc2"))
    (job,) = config.agent.build(SPEC).phases(config.budget())[-1].jobs
    assert job.due(config.steps) == 1


def test_discrete_actions_are_refused_by_name():
    config = jaxwm.load_config("tdmpc2:debug", {"env.name": "tests.toys:Bandit"})
    with Pool(config.env) as pool, pytest.raises(UserError, match="TD-MPC2 needs continuous"):
        config.agent.build(pool.spec)


def test_mish_and_its_slope():
    def plain(x):
        return x * np.tanh(np.logaddexp(0, x))

    x = np.array([-100, -5, -0.3, 0, 2, 19, 100])
    values, slopes = jax.vmap(jax.value_and_grad(mish))(x)
    np.testing.assert_allclose(values, plain(x), 1e-5, 1e-7)
    np.testing.assert_allclose(slopes, (plain(x + 1e-6) - plain(x - 1e-6)) / 2e-6, 1e-4, 1e-7)


def test_every_pair_of_different_members_is_as_likely():
    pairs = jax.vmap(build().model.draw_pair)(jax.random.split(jax.random.key(0), 3000))
    counts = collections.Counter(map(tuple, pairs.tolist()))
    assert counts.keys() == {(i, j) for i in range(3) for j in range(3) if i != j}
    assert stats.chisquare(list(counts.values())).pvalue > 0.01


@pytest.fixture(scope="module")
def following():
    """An agent with TD-M(PC)^2's term, a state in which it is on, and the compiled update."""
    agent = build({"agent.prior.follow_planner": 1.0, "agent.model.hidden": 64})
    state = jax.jit(agent.init)(KEY).with_entries(findings={"prior": np.float32(10)})
    batch = random_rows(SPEC, 4, 4, extras=agent.stored_extras)
    batch.extras["plan_std"][:] = 0.5
    return state, batch._replace(is_first=np.zeros((4, 4), bool)), jax.jit(agent.update)


def test_every_member_starts_from_the_published_distribution(following):
    members = following[0].params["q"]
    kernels = np.asarray(members["hidden"]["kernel"])
    np.testing.assert_allclose(kernels.std((1, 2)), 0.02, rtol=0.05)
    assert len(set(kernels[:, 0, 0])) == 3 and not members["out"]["kernel"].any()


def test_rows_of_the_next_episode_and_of_padding_change_nothing(following):
    state, batch, update = following
    batch = batch.map(np.copy)
    batch.is_first[0, 2] = True
    batch.valid[3] = False
    other = batch.map(np.copy)
    for x in *other.observation.values(), other.action, other.reward, other.extras["plan_mean"]:
        x[0, 2:] += 1
        x[3] += 1
    chex.assert_trees_all_equal(update(state, batch, KEY), update(state, other, KEY))
    other.reward[0, 1] += 1
    assert update(state, other, KEY)[0].params["reward"]["out"]["bias"].tolist() != (
        update(state, batch, KEY)[0].params["reward"]["out"]["bias"].tolist()
    )


def test_a_trace_sums_rewards_up_to_an_ending_or_the_last_step_of_the_episode():
    agent = build({"agent.trace": 1.0, "agent.discount": 0.5})
    agent.model.pair_values = lambda *_: np.full((2, 3, 3), 8.0)
    agent._prior_action = lambda *_: None
    steps = random_rows(SPEC, 3, 3)._replace(reward=np.ones((3, 3)))
    steps.is_terminal[:] = [[0, 0, 0], [0, 1, 0], [0, 0, 0]]
    steps.valid[1:, 2] = False
    state, noise = (
        jax.eval_shape(agent.init, KEY),
        jax.eval_shape(lambda: agent.update_noise(KEY, 3, 3)),
    )
    target = agent.td_target(state, Sequences(None, None, steps, None), noise)
    np.testing.assert_allclose(target[steps.valid], [2.75, 3.5, 5, 1.5, 1, 3.5, 5])


def test_the_cpu_variant_follows_no_trace_through_another_policys_steps():
    traces = [jaxwm.load_config("tdmpc2:cpu", {"dataset.path": x}).agent.trace for x in (None, "x")]
    assert traces == [1, 0]


@pytest.mark.parametrize(
    ("changes", "has_frames"),
    [
        ({"env.name": "tests.toys:Flash"}, True),
        ({"env.name": "gym/Pendulum-v1", "env.observation": "pixels"}, True),
        ({"env.name": "tests.toys:Cliff"}, False),
    ],
)
def test_the_cpu_variant_keeps_simnorm_and_a_wide_search_for_any_frames(changes, has_frames):
    config = jaxwm.load_config("tdmpc2:cpu", changes)
    with Pool(config.env) as pool:
        agent = config.knowing(pool.config).agent
    assert (agent.model.simnorm, agent.refines_prior) == (has_frames, not has_frames)


def test_the_cpu_variant_learns_a_task_that_terminates(tmp_path):
    """Falling pays most at once."""
    changes = {
        "env.name": "tests.toys:Cliff",
        "quick_compile": True,
        "evaluation.episodes": 40,
        "agent.first_updates": 200,
        "agent.model.encoder": (16,),
        "agent.model.latent": 12,
        "agent.model.bins": 21,
    }
    kept = {key: x for key, x in TOY.items() if not key.startswith("agent.planner")}
    rows = read_metrics(jaxwm.train(jaxwm.load_config("tdmpc2:cpu", kept | changes), tmp_path))
    assert rows[-1]["eval/length"] >= 9


def test_the_prior_follows_only_planned_steps_and_only_once_values_have_spread(following):
    state, batch, update = following

    def loss(std, scale):
        extras = {"plan_mean": np.zeros((4, 4, 2), np.float32)}
        extras["plan_std"] = np.full((4, 4, 2), std, np.float32)
        scaled = state.with_entries(findings={"prior": np.float32(scale)})
        return update(scaled, batch._replace(extras=extras), KEY)[1]["loss/prior"]

    # So wide a plan gives every action the same likelihood. The scale moves to 9.91.
    distance = 2 * -stats.norm.logpdf(0, scale=1000) * np.mean(0.7 ** np.arange(3))
    assert loss(1000, 10) - loss(0, 10) == pytest.approx(distance * 2**2 / 61 / 9.91, rel=1e-4)
    assert loss(1000, 1.5) == loss(0, 1.5)


def test_q_looks_past_the_horizon_and_the_prior_alone_can_be_exported(tmp_path):
    """Falling pays most at once, so a plan of one step avoids it only through Q."""
    # Plans seek the cliff's very edge, so the rate decays until the heads agree on where it is.
    changes = {
        "env.name": "tests.toys:Cliff",
        **dict.fromkeys(("steps", "eval_every", "checkpoint_every"), 1200),
        "schedule.random_steps": 800,
        "schedule.batch_size": 32,
        "agent.first_updates": 600,
        "agent.optimiser.decay_updates": 1100,
        "evaluation.episodes": 40,  # Of a few, one fall would decide.
    }
    config = jaxwm.load_config("tdmpc2:debug", TOY | changes)
    rows = read_metrics(jaxwm.train(config, tmp_path / "run"))
    assert series(rows, "train/length")[1][:20].mean() < 5
    assert rows[-1]["eval/length"] >= 9
    assert rows[-1]["eval/predicted_return"] == pytest.approx(rows[-1]["eval/return"], abs=1)

    exporting.export(tmp_path / "run", tmp_path / "prior", overrides={"agent.plans": False})
    alone = jaxwm.load_policy(tmp_path / "prior")
    (action,) = {alone.act(np.zeros(2), alone.initial_state(seed))[0].item() for seed in range(3)}
    assert action < 0.3
    stored = np.load(tmp_path / "prior/weights.npz")
    assert {name.split("/")[1] for name in stored if "scales/" not in name} == {"encoder", "prior"}
    with pytest.raises(UserError, match=r"agent\.discount cannot be changed in an export"):
        exporting.export(tmp_path / "run", tmp_path / "other", overrides={"agent.discount": 0.5})


@pytest.mark.slow
@pytest.mark.full
def test_it_learns_from_a_dataset_and_goes_on_online(tmp_path):
    changes = {
        "env.name": "tests.toys:Mirror",
        "updates": 600,
        "steps": 100,
        "dataset.collect": "random",
        "dataset.episodes": 40,
        "schedule.random_steps": 0,
        "agent.prior.follow_planner": 1.0,
        "agent.planner.candidates": 32,
    }
    rows = read_metrics(jaxwm.train(jaxwm.load_config("tdmpc2:debug", TOY | changes), tmp_path))
    steps, returns = series(rows, "eval/return")
    assert steps.tolist() == [0, 100]
    assert returns.min() > 7.5, "ten is the most, and the best constant action scores five"
