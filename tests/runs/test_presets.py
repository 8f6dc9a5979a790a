"""A preset's defaults for one task must not reach another."""

import importlib
import pickle

import pytest

import jaxwm
from jaxwm import settings
from jaxwm.cli import arguments
from jaxwm.runs.config_files import preset_names

NAMES = (
    "gym/CartPole-v1", "gym/Pendulum-v1", "gym/Hopper-v5", "dmc/cheetah-run", "atari/pong",
    "meta/grid", "meta/ant-dir", "playground/CartpoleSwingup", "mine:make",
)  # fmt: skip


@pytest.mark.parametrize("preset", preset_names())
def test_no_default_is_left_behind_by_another_task(preset):
    module = importlib.import_module(f"jaxwm.configs.{preset}")
    for variant in "", "cpu":
        config = module.get_config(variant)
        wanted = config.override({"env.name": "mine:make"})
        for name in NAMES:
            assert config.override({"env.name": name}).override({"env.name": "mine:make"}) == wanted


@pytest.mark.parametrize("preset", ["offline_meta", "planet", "sac", "core"])
def test_the_name_of_a_users_module_changes_nothing(preset):
    def settings_for(module):
        config = jaxwm.load_config(f"{preset}:cpu", {"env.name": f"{module}:make"})
        return settings.flatten(config) | {"env.name": None}

    for module in ("grid_battery", "grid", "cartpole_rig", "point-robot"):
        assert settings_for(module) == settings_for("mine")


@pytest.mark.parametrize("preset", ["dqn", "ppo", "dreamer", "planet", "bc:debug"])
def test_every_agent_plays_atari_as_published(preset):
    env = jaxwm.load_config(preset, {"env.name": "atari/pong", "dataset.path": "data"}).env
    assert (env.observation, env.action_repeat) == ("pixels", 4)
    assert env.image_size == (12 if "debug" in preset else 64)
    chosen = {"env.name": "atari/pong", "env.observation": "state", "dataset.path": "data"}
    assert jaxwm.load_config(preset, chosen).env.observation == "state"


def test_playground_gets_the_published_repeats():
    repeats = {"CartpoleSwingup": 8, "BallInCup": 4, "FingerTurnEasy": 2, "ReacherHard": 4}
    for task, repeat in repeats.items():
        changes = {"env.name": f"playground/{task}", "env.observation": "state"}
        assert jaxwm.load_config("planet", changes).env.action_repeat == repeat


@pytest.mark.parametrize("preset", ["sac", "core", "rad:cpu"])
def test_only_a_body_that_the_camera_follows_is_cropped(preset):
    def crop(task, **changes):
        changes |= {"env.name": f"dmc/{task}", "env.observation": "pixels"}
        values = settings.flatten(jaxwm.load_config(preset, changes))
        return values.get("agent.inputs.crop") or values["agent.view.crop"]

    assert crop("point_mass-easy") == crop("cartpole-swingup") == 1 > crop("walker-walk")
    assert crop("walker-walk", **{"env.camera": 1}) == 1


def test_a_value_that_equals_its_default_is_still_kept():
    config = jaxwm.load_config("tdmpc2:cpu").preset({"env.action_repeat": 2})
    assert config.override({"env.name": "gym/Hopper-v5"}).env.action_repeat == 2


@pytest.mark.parametrize("preset", preset_names())
def test_a_config_can_be_pickled(preset):
    config = jaxwm.load_config(f"{preset}:cpu")
    copy, task = pickle.loads(pickle.dumps(config)), {"env.name": "dmc/walker-walk"}
    assert copy == config and copy.override(task) == config.override(task)


@pytest.mark.parametrize("source", ["iql", "iql:cpu"])
def test_iqls_decay_follows_the_budget(source):
    config = jaxwm.load_config(source, {"updates": 2e6, "dataset.path": "data"})
    assert config.agent.actor.optimiser.rate(1_500_000) > 0
    assert config.agent.actor.optimiser.decay_updates == 2_000_000


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("runs/seed[01]", ("runs/seed[01]",)),
        ("[ab]/x,y/[01]", ("[ab]/x", "y/[01]")),
        ("['runs/seed[01]', 'b (2)']", ("runs/seed[01]", "b (2)")),
        ("run (2)", ("run (2)",)),
    ],
)
def test_a_list_keeps_the_brackets_of_its_items(typed, value):
    config = jaxwm.load_config("offline_meta:cpu", {"evaluation.policies": typed, "seed": "01"})
    assert (config.evaluation.policies, config.seed) == (value, 1)


@pytest.mark.parametrize("command", ["train --config", "doctor --config", "sweep --configs"])
def test_a_second_config_is_refused(command):
    name, option = command.split()
    with pytest.raises(jaxwm.UserError, match="given twice"):
        arguments.parse([name, option, "sac:debug", option, "td3:debug"])
