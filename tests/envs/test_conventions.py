"""What an environment says of itself: its time limit, an action mask, a privileged state."""

import numpy as np
import pytest

import jaxwm
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.pool import Pool
from jaxwm.envs.spec import ActionSpec, Choices
from jaxwm.inference import exporting
from jaxwm.runs.weights import read_weights
from tests import toys
from tests.helpers import QUIET, stopping_at

pytestmark = pytest.mark.usefixtures("without_pages")
DOORS = QUIET | {"env.name": "tests.toys:Doors"}
WIND = QUIET | {"env.name": "tests.toys:Wind"}


def settled(preset, changes):
    config = jaxwm.load_config(preset, changes)
    with Pool(config.env) as pool:
        return config.knowing(pool.config), pool.spec


@pytest.mark.parametrize(
    ("preset", "limit", "discount", "steps"),
    [
        ("tdmpc2:cpu", 50, 0.95, 20_000),
        ("tdmpc2:cpu", 200, 0.975, 80_000),
        ("dreamer:cpu", 200, 0.975, 80_000),
        ("dreamer:cpu", 10_000, 0.99, 200_000),
        ("sac:cpu", 5000, 0.99, 100_000),
        ("td3:cpu", 500, 0.98, 20_000),
    ],
)
def test_the_discount_and_the_budget_follow_the_time_limit(preset, limit, discount, steps):
    changes = {"env.name": "tests.toys:limited", "env.options.steps": limit, "env.workers": False}
    config, _ = settled(preset, changes)
    assert (config.env.episode_steps, config.agent.discount) == (limit, pytest.approx(discount))
    assert config.steps == steps
    own, _ = settled(preset, changes | {"steps": 7, "agent.discount": 0.5})
    assert (own.steps, own.agent.discount) == (7, 0.5)


def test_a_run_keeps_the_time_limit_that_it_began_with(tmp_path, monkeypatch):
    config = jaxwm.load_config("tdmpc2:debug", QUIET | {"env.name": "tests.toys:Echo"})
    config = config.override({"env.time_limit": None, "evaluation.max_steps": 20})
    with stopping_at(5), pytest.raises(jaxwm.Interrupted):
        jaxwm.train(config, tmp_path)
    monkeypatch.setattr(toys.Echo, "max_episode_steps", 10, raising=False)
    assert settled("tdmpc2:debug", {"env.name": "tests.toys:Echo"})[0].agent.discount == 0.95
    assert read_weights(jaxwm.train(config, tmp_path)).config.agent.discount == 0.99


def test_a_masked_sample_is_uniform_over_what_is_allowed():
    action = ActionSpec((2,), "int64", choices=Choices((3, 2), (1, 0)))
    rng, mask = np.random.default_rng(0), np.array([1, 0, 1, 0, 1])
    mean = np.mean([action.sample(rng, mask) for _ in range(2000)], 0)
    np.testing.assert_allclose(mean, [0.5, 0, 0.5, 0, 1], atol=0.04)


@pytest.mark.parametrize(
    ("preset", "source"),
    [
        ("dqn", "info"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("ppo", "method"),
                ("bc", "observation"),
                ("gail", "info"),
                ("planet", "observation"),
                ("dreamer", "info"),
            ]
        ),
        pytest.param("plan2explore", "method", marks=pytest.mark.full),
    ],
)
def test_no_agent_chooses_a_masked_action(preset, source, tmp_path):
    """The environment raises an error at a locked door."""
    changes = {"env.options.source": source, "report.diagnose": True, "env.repeatable": True}
    changes["report.episodes"] = 1
    run = jaxwm.train(jaxwm.load_config(f"{preset}:debug", DOORS | changes), tmp_path / "run")
    exporting.export(run, tmp_path / "export")
    policy, env = jaxwm.load_policy(tmp_path / "export"), toys.Doors(source)
    (observation, _), state = env.reset(seed=0), policy.initial_state()
    for only in range(4):
        mask = np.arange(4) == only
        if source == "observation":
            action, state = policy.act(observation | {"action_mask": mask}, state)
        else:
            action, state = policy.act(observation, state, action_mask=mask, stochastic=only > 1)
        assert action == only
    if source != "observation":
        with pytest.raises(jaxwm.UserError, match="needs action_mask="):
            policy.act(observation, state)


@pytest.mark.slow
def test_dqn_does_not_count_on_a_masked_action(tmp_path):
    """The best open door pays 2 in two steps of three, and otherwise 3."""
    changes = {"agent.discount": 0.5, "steps": 2000, "eval_every": 2000, "log_every": 250}
    changes |= {"agent.exploration_updates": 100, "agent.exploration": 0.0}
    rows = jaxwm.read_metrics(jaxwm.train(jaxwm.load_config("dqn:cpu", DOORS | changes), tmp_path))
    assert rows[-1]["eval/return"] > 22
    value = [row["critic/value"] for row in rows if "critic/value" in row][-1]
    assert 4.2 < value < 4.7


def test_a_mask_that_cannot_be_kept_is_refused():
    with pytest.raises(jaxwm.UserError, match=r"env\.action_repeat must be 1"):
        settled("dqn:debug", DOORS | {"env.action_repeat": 2})
    _, spec = settled("dqn:debug", DOORS | {"env.action_mask": False})
    assert [entry.key for entry in spec.entries] == ["action_mask", "locked"] and not spec.mask
    with Pool(EnvConfig("tests.toys:Doors", action_mask=True)) as pool:
        locked = pool.call("reset", {0: 0})[0].observation["locked"]
        with pytest.raises(jaxwm.UserError, match="is masked"):
            pool.call("step", {0: locked})


@pytest.mark.parametrize(
    ("keys", "inputs", "privileged"),
    [
        ((), ["debug/clock", "state"], ["privileged_state"]),
        ("state", ["state"], []),
        ("debug,priv*", ["debug/clock"], ["privileged_state"]),
        ("privileged_state", ["privileged_state"], []),
    ],
)
def test_one_key_chooses_the_entries(keys, inputs, privileged):
    _, spec = settled("sac:debug", WIND | {"env.observation_keys": keys})
    assert [[x.key for x in part] for part in (spec.entries, spec.privileged)] == [
        inputs,
        privileged,
    ]


def test_an_unknown_entry_is_refused():
    with pytest.raises(jaxwm.UserError, match=r"'stat'.*state"):
        settled("sac:debug", WIND | {"env.observation_keys": "stat"})


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["sac", "ppo", "dac", "iql", "mbpo", "dreamer", "core"])
def test_an_export_acts_without_the_privileged_state(preset, tmp_path):
    changes = {"env.observation_keys": "state,privileged_state", "report.episodes": 1}
    run = jaxwm.train(jaxwm.load_config(f"{preset}:debug", WIND | changes), tmp_path / "run")
    exporting.export(run, tmp_path / "export")
    policy = jaxwm.load_policy(tmp_path / "export")
    action, _ = policy.act({"state": np.zeros(2)}, policy.initial_state())
    assert np.abs(action) <= 1


@pytest.mark.slow
def test_critics_learn_from_the_privileged_state(tmp_path):
    """The wind is nearly all of a reward's variance."""

    def error(keys):
        changes = {"env.observation_keys": keys, "steps": 1500, "agent.discount": 0.0}
        changes |= {"log_every": 100, "quick_compile": True}
        run = jaxwm.train(jaxwm.load_config("sac:cpu", WIND | changes), tmp_path / keys)
        return [row["loss/critic"] for row in jaxwm.read_metrics(run) if "loss/critic" in row][-1]

    assert error("state,privileged_state") < 0.05 * error("state")
