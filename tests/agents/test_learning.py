"""Each model-free agent learns a toy task through the real loop."""

import shutil

import numpy as np
import pytest

import jaxwm
from jaxwm import UserError
from jaxwm.data import rows
from jaxwm.data.dataset import Dataset
from jaxwm.data.formats import native
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.environment import Environment
from jaxwm.reporting.metrics import read_metrics, series
from jaxwm.runs.weights import read_weights
from tests.helpers import QUIET, stopping_at

pytestmark = pytest.mark.usefixtures("without_pages")

EXPERTS = {
    "Mirror": lambda seen: seen[:1],
    "Bandit": lambda seen: np.eye(2, dtype=np.float32)[int(seen[0] > 0)],
    "Cliff": lambda seen: np.full(1, -0.5, np.float32),
}
RATES = {f"agent.{part}.optimiser.learning_rate": 1e-2 for part in ("actor", "critic")}
OFF_POLICY = RATES | {
    "steps": 600,
    "schedule.random_steps": 100,
    "schedule.every": 20,
    "schedule.updates": 20,
    "schedule.batch_size": 32,
    "agent.discount": 0.5,
    "agent.critic.target_rate": 0.1,
    "agent.critic.hidden": (32,),
}
OFFLINE = RATES | {
    "updates": 500,
    "dataset.episodes": 40,
    "schedule.batch_size": 32,
    "agent.discount": 0.5,
    "agent.critic.target_rate": 0.1,
    "agent.critic.hidden": (32,),
}
ON_POLICY = {
    "steps": 3000,
    "env.count": 4,
    "env.workers": False,
    "schedule.every": 200,
    "agent.epochs": 5,
    "agent.minibatch": 50,
    "agent.discount": 0.3,
    "agent.optimiser.learning_rate": 2e-2,
}
JUDGE = {
    "agent.discriminator.hidden": (32,),
    "agent.discriminator.activation": "relu",
    "agent.discriminator.batch_size": 32,
    "agent.discriminator.gradient_penalty": 0.1,
    "agent.discriminator.optimiser.learning_rate": 1e-2,
}
SETTINGS = {
    **dict.fromkeys(("sac", "td3", "ddpg"), OFF_POLICY),
    "cql": OFFLINE | {"agent.cql.weight": 0.05, "agent.entropy.temperature": 0.03},
    "iql": OFFLINE,
    "ppo": ON_POLICY,
    "bc": {"updates": 300, "schedule.batch_size": 32, "agent.optimiser.learning_rate": 3e-2},
    "gail": ON_POLICY | JUDGE | {"agent.discriminator.steps": 20},
    "dac": OFF_POLICY | JUDGE | {"steps": 1000},
}


def demonstrations(folder, toy, count=8):
    config = EnvConfig(f"tests.toys:{toy}")
    env = Environment(config)
    native.write_header(folder, env.spec(), config)
    for number in range(count):
        episode = [rows.single(step := env.reset(number), None)]
        while not step.is_last:
            action = EXPERTS[toy](step.observation["state"])
            episode.append(rows.single(step := env.step(action), action))
        native.write_episode(folder, number, rows.stack(rows.layout(env.spec()), episode))
    return folder


def config(preset, toy, **changes):
    rarely = dict.fromkeys(("eval_every", "checkpoint_every"), 10**6) | {"log_every": 200}
    task = {"env.name": f"tests.toys:{toy}", "evaluation.episodes": 5, "agent.actor.hidden": (16,)}
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return jaxwm.load_config(f"{preset}:debug", QUIET | rarely | task | SETTINGS[preset] | changes)


def train(folder, preset, toy, **changes):
    if preset in ("bc", "gail", "dac") and "dataset__path" not in changes:
        changes["dataset__path"] = demonstrations(folder / "data", toy)
    return read_metrics(jaxwm.train(config(preset, toy, **changes), folder / "run"))


@pytest.mark.parametrize(
    ("preset", "toy"),
    [
        *((preset, "Mirror") for preset in SETTINGS),
        *((x, "Bandit") for x in ("ppo", "bc", "gail")),
        ("ppo", "Lock"),
    ],
)
def test_it_learns(tmp_path, preset, toy):
    """Ten is the most. The best constant action scores five on Mirror and on Bandit."""
    assert train(tmp_path, preset, toy)[-1]["eval/return"] > 8


def test_dqn_learns_and_explores_less_as_it_does(tmp_path):
    own = {key: x for key, x in OFF_POLICY.items() if "actor" not in key}
    own |= {"env.name": "tests.toys:Bandit", "agent.exploration_updates": 400}
    metrics = read_metrics(jaxwm.train(jaxwm.load_config("dqn:debug", QUIET | own), tmp_path))
    collected = series(metrics, "train/return")[1]
    assert metrics[-1]["eval/return"] > 8 and collected[10:20].mean() < 7.5 < collected[-10:].mean()


def test_sac_learns_from_a_stack_of_frames(tmp_path):
    """From the newest frame alone, it could expect no more than zero."""
    assert train(tmp_path, "sac", "Flash", agent__inputs__channels=4)[-1]["eval/return"] > 0.7


def test_a_terminal_is_avoided_for_what_would_follow_it(tmp_path):
    assert train(tmp_path, "sac", "Cliff", agent__discount=0.9)[-1]["eval/length"] == 10


def test_dac_stays_alive_although_its_reward_pays_for_ending(tmp_path):
    changes = {"agent__discriminator__reward": "negative", "agent__discount": 0.9}
    last = train(tmp_path, "dac", "Cliff", **changes)[-1]
    assert last["eval/length"] == 10 and last["eval/imitation_return"] < 0


def test_sac_learns_from_a_dataset_alone(tmp_path):
    data = {"dataset.collect": "random", "dataset.episodes": 30, "agent.inputs.normalise": True}
    offline = (
        config("sac", "Mirror")
        .with_defaults(lambda _: {})
        .override(data | {"steps": 0, "updates": 600})
    )
    last = read_metrics(jaxwm.train(offline, tmp_path))[-1]
    assert (last["env_steps"], last["updates"]) == (0, 600) and last["eval/return"] > 8
    assert read_weights(tmp_path, 600).arrays["normalisers/vector/rows"] == 300

    jaxwm.train(offline.override({"steps": 100}), tmp_path)
    assert read_weights(tmp_path).arrays["normalisers/vector/rows"] == 400
    with pytest.raises(UserError, match="moved on from its offline updates"):
        jaxwm.train(offline.override({"steps": 100, "updates": 700}), tmp_path)


@pytest.mark.parametrize(
    ("toy", "changes"),
    [
        ("Mirror", {"agent__initial_log_std": 1}),  # So that many samples are clipped.
        ("Lock", {}),
        ("Flash", {"agent__squash": True, "agent__inputs__random_crop": False}),
    ],
)
@pytest.mark.slow
def test_the_first_ratio_of_ppo_is_one(tmp_path, toy, changes):
    """Each update is one step on one minibatch, so its ratio is always a first."""
    once = {"steps": 600, "agent__epochs": 1, "agent__minibatch": 200}
    divergences = series(train(tmp_path, "ppo", toy, **once, **changes), "actor/kl")[1]
    assert len(divergences) == 3 and np.abs(divergences[1:]).max() < 1e-7
    assert divergences[0] < 1e-4  # That rollout came before there were any scales.


@pytest.fixture(scope="module")
def cloned(tmp_path_factory):
    folder, shared = tmp_path_factory.mktemp("bc"), {"agent__inputs__normalise": True}
    shared["scaling__observations"] = False
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxwm.training.reporter.write_page", lambda *_: None)
        train(folder, "bc", "Mirror", dataset__holdout=0.25, log_every=2, updates=200, **shared)
    return folder


def test_bc_validates_every_epoch_and_fits_its_normaliser_to_the_training_episodes(cloned):
    updates, losses = series(read_metrics(cloned / "run"), "loss/validation", "updates")
    assert updates.tolist() == list(range(2, 201, 2)) and losses[-1] < losses[0] / 10
    weights = read_weights(cloned / "run")
    sums = [
        x.observation["state"][:-1].sum(0) for x in Dataset(cloned / "data").blocks(weights.spec)
    ]
    held = sum(sums) - 60 * weights.arrays["normalisers/vector/mean"]
    assert any(np.allclose(held, a + b, atol=1e-4) for a in sums for b in sums)


@pytest.mark.parametrize("preset", ["sac", "dac", "gail"])
@pytest.mark.slow
def test_a_warm_start_from_bc_acts_as_bc_does(cloned, tmp_path, preset):
    changes = {"agent__actor__activation": "relu", "agent__inputs__normalise": True}
    changes |= {"agent__inputs__normalise_until": 0, "warm_start__path": cloned / "run"}
    last = train(tmp_path, preset, "Mirror", steps=4, **changes)[-1]
    assert last["eval/return"] == pytest.approx(read_metrics(cloned / "run")[-1]["eval/return"])
    arrays = read_weights(tmp_path / "run").arrays
    assert arrays["updates"] == 0
    if preset == "dac":
        np.testing.assert_equal(*(arrays[f"{x}/actor/mean/kernel"] for x in ("params", "targets")))


def test_a_warm_start_that_would_act_differently_is_refused(cloned, tmp_path):
    message = "activation is relu there and tanh here; agent.squash is True there and False here"
    with pytest.raises(UserError, match=message):
        train(tmp_path, "ppo", "Mirror", warm_start__path=cloned / "run")
    with pytest.raises(UserError, match="normalise is True there and False here"):
        train(tmp_path, "sac", "Mirror", warm_start__path=cloned / "run")


def test_resuming_wins_over_a_warm_start_and_needs_the_same_demonstrations(cloned, tmp_path):
    source = shutil.copytree(cloned, tmp_path / "source")
    changes = {"agent__inputs__normalise": True, "warm_start__path": source / "run"}
    changes |= {"dataset__path": source / "data"}
    with stopping_at(3), pytest.raises(jaxwm.Interrupted):
        train(tmp_path, "bc", "Mirror", **changes)
    shutil.rmtree(source / "run")
    assert train(tmp_path, "bc", "Mirror", **changes)[-1]["updates"] == 300
    (source / "data/episode-000003.npz").unlink()
    with pytest.raises(UserError, match="has changed since this run began"):
        train(tmp_path, "bc", "Mirror", updates=400, **changes)
