"""What users of a release hold: runs, exports, and their own copies of presets and examples."""

import json
import re
import shutil
from unittest import mock

import jax
import numpy as np
import pytest

import jaxwm
from jaxwm import files, settings
from jaxwm.cli import arguments
from jaxwm.main import main
from jaxwm.reporting.metrics import read_metrics
from jaxwm.runs import resuming, weights
from jaxwm.runs.checkpoints import Checkpoints
from jaxwm.runs.config_files import preset_names
from jaxwm.runs.weights import STATE, read_weights, under
from jaxwm.training.loop import Loop
from tests.helpers import FIXTURES, QUIET, ROOT, SMALL, flags, run_command, stored_replay
from tests.make_goal_fixture import actions_of

RELEASES = sorted(FIXTURES.glob("release-*"))
MODELS = "planet", "core", "mbpo", "ptgood", "dreamer", "plan2explore", "tdmpc2"
pytestmark = pytest.mark.usefixtures("without_pages")


def in_releases(pattern):
    paths = [path for release in RELEASES for path in sorted(release.glob(pattern))]
    return [pytest.param(x, id=f"{x.parents[1].name}-{x.stem}") for x in paths]


def test_the_first_release_has_a_run_of_each_of_its_agent_classes():
    presets = (FIXTURES / "release-0.1.0/configs").glob("*.py")
    classes = {type(jaxwm.load_config(f"{path}:debug").agent) for path in presets}
    stored = FIXTURES.glob("release-0.1.0/agents/*/export")
    assert len(classes) == 14
    assert classes < {type(read_weights(path).config.agent) for path in stored}


def test_every_shipped_agent_class_has_a_stored_run():
    classes = {type(jaxwm.load_config(f"{name}:debug").agent) for name in preset_names()}
    stored = [*FIXTURES.glob("release-*/agents/*/export"), *FIXTURES.glob("*-[0-9]/run")]
    assert classes < {type(read_weights(path).config.agent) for path in stored}


@pytest.mark.parametrize("agent", in_releases("agents/*"))
def test_an_export_acts_as_it_did_and_its_run_holds_the_same_weights(agent):
    policy, record = jaxwm.load_policy(agent / "export"), np.load(agent / "actions.npz")
    state = policy.initial_state(0)
    for step, observation in enumerate(record["observation"]):
        explored, _ = policy.act(observation, state, stochastic=True)
        action, state = policy.act(observation, state)
        np.testing.assert_allclose(action, record["action"][step], atol=1e-4)
        np.testing.assert_allclose(explored, record["stochastic_action"][step], atol=1e-4)
    exported, whole = (read_weights(agent / kind).arrays for kind in ("export", "run"))
    np.testing.assert_equal({name: whole[name] for name in exported}, exported)


@pytest.mark.parametrize("agent", [x for name in MODELS for x in in_releases(f"agents/{name}")])
def test_the_world_model_of_a_run_opens(agent):
    model, record = jaxwm.load_model(agent / "run"), np.load(agent / "actions.npz")
    latent = model.observe(record["observation"][0])
    own, still = (model.imagine(latent, x * record["action"]).rewards for x in (1, 0))
    assert np.isfinite(own).all() and (own != still).any()


@pytest.mark.slow
@pytest.mark.parametrize("agent", in_releases("agents/*"))
def test_the_command_that_made_a_run_resumes_all_of_it(agent, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    run, resumed, finish = shutil.copytree(agent / "run", tmp_path / "run"), {}, Loop.finish
    stored, replay, metrics = Checkpoints(run).all()[0], stored_replay(run), read_metrics(run)
    state, counters = under(STATE, stored.arrays()), stored.manifest()["learner"]
    by_job = counters.get("job_moments") or {"": counters.get("moments", {})}
    pending = {name for moments in by_job.values() for name in moments}

    def noting(loop):
        resumed.update(weights.named_arrays(jax.tree.map(np.array, loop._run.learner.state)))
        finish(loop)

    with mock.patch.object(Loop, "finish", noting):
        assert main([*json.loads((agent / "command.json").read_text()), f"--workdir={run}"]) == 0
    assert f"Resuming at step {stored.step} " in (output := capsys.readouterr()).out
    # The first release let the aim of Gymnasium's camera depend on a process's first episode.
    expected = "are generated| went from " + "|did not repeat" * (agent.name == "planet-gymnasium")
    assert all(re.search(expected, line) for line in output.err.splitlines())
    np.testing.assert_equal(resumed, state)

    config, now = read_weights(run).config, read_metrics(run)
    assert config == read_weights(agent / "run").config
    assert now[: len(metrics)] == metrics and now[-1]["updates"] > metrics[-1]["updates"]
    assert pending <= {name for row in now[len(metrics) :] for name in row}
    assert read_weights(run).step == (config.steps or config.updates)
    for before, after in zip(replay, stored_replay(run), strict=True):
        # A small ring has since overwritten its oldest rows.
        assert not len(before.reward) or (after.action == before.action[-1]).all(-1).any()
        assert len(after.reward) >= len(before.reward)


@pytest.mark.slow
@pytest.mark.parametrize("stored", sorted(FIXTURES.glob("goals-*")), ids=lambda x: x.name)
def test_a_stored_run_that_takes_goals_acts_as_it_did_and_resumes(stored, tmp_path, capsys):
    run = shutil.copytree(stored / "run", tmp_path / "run")
    np.testing.assert_allclose(actions_of(run), np.load(stored / "actions.npy"), atol=1e-3)
    assert main([*json.loads((stored / "command.json").read_text()), f"--workdir={run}"]) == 0
    assert "Resuming at step" in capsys.readouterr().out and read_metrics(run)[-1]["updates"] == 40


def test_a_dataset_that_is_now_read_otherwise_does_not_end_an_old_run(tmp_path, capsys):
    agent = FIXTURES / "release-0.1.0/agents/bc"
    run = shutil.copytree(agent / "run", tmp_path / "run")
    newest = Checkpoints(run).all()[0]
    files.write_json(newest.path / "manifest.json", newest.manifest() | {"dataset_checksum": 1})
    assert main([*json.loads((agent / "command.json").read_text()), f"--workdir={run}"]) == 0
    assert "reads it more correctly" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "key", "old", "new"),
    [
        ("sac-factory", "agent.inputs.crop", 0.84, 1),
        ("rad-factory", "agent.view.crop", 32 / 36, 1),
        ("planet-gymnasium", "agent.model.coder.keep_edges", False, True),
        ("planet-quadruped", "env.camera", 0, 2),
    ],
)
def test_a_changed_default_is_for_new_runs_and_not_for_old_weights(name, key, old, new, tmp_path):
    agent = FIXTURES / "release-0.1.0/agents" / name
    options = arguments.parse(json.loads((agent / "command.json").read_text()))
    config = jaxwm.load_config(options.config, options.overrides)
    warm = config.override({"warm_start.path": agent / "export"})
    cases = [(tmp_path, config), (agent / "run", config), (tmp_path, warm)]
    assert [settings.flatten(resuming.settle(*case)[0])[key] for case in cases] == [new, old, old]


def test_a_warm_start_keeps_the_kind_of_latent_and_of_bins_that_tdmpc2_had(tmp_path):
    source = {"warm_start.path": FIXTURES / "release-0.1.0-0156b18/agents/tdmpc2/export"}
    agent = resuming.settle(tmp_path, jaxwm.load_config("tdmpc2:cpu", source))[0].agent
    assert (agent.model.simnorm, agent.model.linear_bins, agent.model.bins) == (True, False, 11)
    assert agent.loss.consistency == 20


def test_a_warm_start_keeps_the_activation_and_the_reward_head_that_planet_had(tmp_path):
    source = {"warm_start.path": FIXTURES / "release-0.1.0/agents/planet-gymnasium/run"}
    walker = {"env.name": "dmc/walker-walk", "env.observation": "state"}
    configs = (jaxwm.load_config("planet:cpu", walker | x) for x in ({}, source))
    models = [resuming.settle(tmp_path, x)[0].agent.model for x in configs]
    assert [(x.activation, x.reward_bins) for x in models] == [("silu", 17), ("elu", None)]


@pytest.mark.parametrize("preset", in_releases("configs/*.py"))
def test_every_variant_of_a_copied_preset_loads(preset, tmp_path):
    copy = shutil.copy(preset, tmp_path / "mine.py")
    has_accelerator = re.search(r"ACCELERATOR|import core", preset.read_text())
    for variant in ("", ":cpu", ":debug", *([":accelerator"] if has_accelerator else [])):
        config = jaxwm.load_config(f"{copy}{variant}", {"dataset.path": "data"})
        shipped = jaxwm.load_config(f"{preset.stem}{variant}", {"dataset.path": "data"})
        assert type(config.agent) is type(shipped.agent)


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset",
    [
        # The others build the same agents as the shipped presets, which the contract trains.
        x if x.values[0].stem == "sac" else pytest.param(*x.values, id=x.id, marks=pytest.mark.full)
        for x in in_releases("configs/*.py")
    ],
)
def test_a_copied_preset_trains(preset, tmp_path):
    config = jaxwm.load_config(f"{shutil.copy(preset, tmp_path / 'mine.py')}:debug", QUIET)
    assert "eval/return" in read_metrics(jaxwm.train(config, tmp_path / "run"))[-1]


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_copied_examples_train_in_a_folder_of_their_own(release, tmp_path):
    for example in release.glob("examples/*.py"):
        # The changelog's upgrade step.
        upgraded = example.read_text().replace("class QLearner:", "class QLearner(jaxwm.Agent):")
        (tmp_path / example.name).write_text(upgraded)
    brief = QUIET | {"report.page": False, "steps": 40}
    commands = {
        "agent": ["--config=custom_agent.py", *flags(SMALL | brief)],
        "env": ["--config=sac:debug", *flags(brief | {"env.name": "custom_env:make"})],
    }
    for name, command in commands.items():
        run_command("train", *command, f"--workdir={name}", cwd=tmp_path)
        assert read_metrics(tmp_path / name)[-1]["updates"] > 0
