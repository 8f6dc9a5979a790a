import sys

import pytest

import jaxwm
from jaxwm import UserError, settings
from jaxwm.training.config import ScheduleConfig
from tests.helpers import ROOT


def test_planet_defaults_to_the_papers_settings():
    expected = {
        "steps": 1_000_000,
        "env.image_size": 64,
        "env.action_repeat": 4,
        "schedule.random_steps": 5000,
        "schedule.updates": 100,
        "schedule.batch_size": 50,
        "schedule.batch_length": 50,
        "agent.exploration": 0.3,
        "agent.model.image_bits": 5,
        "agent.loss.free_nats": 3,
        "agent.optimiser.learning_rate": 1e-3,
        "agent.optimiser.epsilon": 1e-4,
        "agent.optimiser.clip": 1000,
        "agent.planner.horizon": 12,
        "agent.planner.iterations": 10,
        "agent.planner.candidates": 1000,
        "agent.planner.elites": 100,
    }
    assert expected.items() <= settings.flatten(jaxwm.load_config("planet")).items()


@pytest.mark.parametrize("variant", ["", ":cpu", ":debug", ":accelerator"])
def test_a_preset_equals_its_file(variant):
    from_file = jaxwm.load_config(f"{ROOT}/configs/planet.py{variant}")
    assert from_file == jaxwm.load_config(f"planet{variant}")


def test_task_defaults_follow_the_task_unless_set_by_hand():
    walker = {"env.name": "dmc/walker-walk"}
    assert jaxwm.load_config("planet:cpu", walker).env.action_repeat == 2
    chosen = jaxwm.load_config("planet:cpu", {"env.action_repeat": 8})
    assert chosen.override(walker).env.action_repeat == 8
    assert jaxwm.load_config("planet:cpu", {"env.observation": "state"}).steps == 50_000
    assert jaxwm.load_config("planet:cpu", {"env.name": "gym/Hopper-v5"}).agent.model.continuation


def test_a_users_file_builds_on_a_preset_however_it_was_saved(tmp_path):
    text = """from jaxwm.configs import planet
def get_config():  # Größer
    return planet.get_config("cpu").override({"agent.model.belief": 77})
"""
    (tmp_path / "my run.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
    config = jaxwm.load_config(tmp_path / "my run.py", {"env.name": "dmc/finger-spin"})
    assert (config.agent.model.belief, config.env.action_repeat) == (77, 2)


@pytest.mark.parametrize(
    ("text", "variant", "message"),
    [
        ("x = 1", "", "no get_config"),
        ("def get_config(:", "", "SyntaxError"),
        ("def get_config(): return {}", "", "returned dict"),
        ("def get_config(): return 1 / 0", "", r"ZeroDivisionError.*broken.py:1"),
        ("def get_config(): pass", ":cpu", "has no variants"),
    ],
)
def test_a_broken_file_is_named(tmp_path, text, variant, message):
    (tmp_path / "broken.py").write_text(text)
    with pytest.raises(UserError, match=message):
        jaxwm.load_config(f"{tmp_path}/broken.py{variant}")


def test_a_file_named_like_a_module_does_not_hide_it(tmp_path):
    (tmp_path / "json.py").write_text("from jaxwm.configs.planet import get_config")
    assert jaxwm.load_config(tmp_path / "json.py").name == "json-default"
    assert hasattr(sys.modules["json"], "loads")


def test_the_first_round_follows_the_random_steps():
    due = ScheduleConfig().updates_due
    assert [due(n) for n in (0, 4999, 5000, 5999, 6000)] == [0, 0, 100, 100, 200]


def test_every_key_is_documented():
    text = "".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    keys = settings.flatten(jaxwm.load_config("planet"))
    assert [key for key in keys if f"| `{key}` |" not in text] == []
