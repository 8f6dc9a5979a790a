"""`jaxwm config`."""

import dataclasses
import re

import pytest

import jaxwm
from jaxwm import settings
from jaxwm.cli import commands
from jaxwm.main import main
from jaxwm.runs.config_files import preset_names

OWN_FILE = '''
import dataclasses
from typing import Literal

import jaxwm


@dataclasses.dataclass(frozen=True)
class Base(jaxwm.AgentConfig):
    """A docstring."""

    # Is inherited,
    # over two lines.
    inherited: int = 1
    # Outlives a new default.
    redeclared: int = 2
    # Is replaced.
    explained_again: int = 3

    def build(self, spec):
        # Belongs to a local variable.
        bare: int = 0


@dataclasses.dataclass(frozen=True)
class Own(Base):
    redeclared: int = 20
    # Replaces.
    explained_again: int = 30
    bare: tuple[int, ...] = (4, 5)
    # Picks one.
    kind: Literal["a", "b"] | None = None


def get_config():
    return jaxwm.Config(Own())
'''


@pytest.fixture
def listing(tmp_path, monkeypatch, capsys):
    """Runs the command, and gives each key's value and meaning."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        assert main(["config", *arguments]) == 0
        lines = capsys.readouterr().out.splitlines()
        found = [re.fullmatch(r"([\w.]+)=(.*?)(?:  +(.*))?", line) for line in lines]
        return {match[1]: (match[2], match[3]) for match in found}

    return call


@pytest.mark.parametrize("preset", preset_names())
def test_every_key_has_a_meaning_and_a_value_that_can_be_typed(listing, tmp_path, preset):
    rows = listing(f"{preset}:cpu")
    config = jaxwm.load_config(f"{preset}:cpu")
    assert list(rows) == list(settings.flatten(config))
    assert [key for key, (_, meaning) in rows.items() if not meaning] == []
    assert settings.override(config, {key: value for key, (value, _) in rows.items()}) == config
    assert not any(tmp_path.iterdir())


def test_defaults_follow_an_override(listing):
    rows = listing("planet:cpu", "--config.env.name=dmc/quadruped-walk")
    assert rows["env.action_repeat"][0] == "2"
    assert rows["env.camera"][0] == "2"


def test_no_environment_is_started(listing):
    assert listing("sac", "--config.env.name=absent:make")["env.name"][0] == "absent:make"


def test_an_offline_preset_is_shown_without_its_dataset(listing):
    assert listing("cql")["dataset.path"][0] == "REQUIRED"
    assert listing("cql", "--config.dataset.path=data")["dataset.path"][0] == "data"


def test_a_users_own_agent(listing, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "commented_agent.py").write_text(OWN_FILE)
    rows = listing("commented_agent.py", "--config.agent.inherited=7")
    assert {key: row for key, row in rows.items() if key.startswith("agent.")} == {
        "agent.inherited": ("7", "Is inherited, over two lines."),
        "agent.redeclared": ("20", "Outlives a new default."),
        "agent.explained_again": ("30", "Replaces."),
        "agent.bare": ("4,5", None),
        "agent.kind": ("none", "Picks one. Choices: `a`, `b`."),
    }


def test_a_class_without_source_has_no_meanings():
    made = dataclasses.make_dataclass("Made", [("size", int, 1)])
    assert commands.key_meanings(made()) == {"size": ""}
