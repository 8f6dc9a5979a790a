import dataclasses
import json
from collections.abc import Sequence

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxwm
from jaxwm import UserError, settings

BASE = jaxwm.load_config("planet")


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("steps", "1e5", 100_000),
        ("steps", " 20_000 ", 20_000),
        ("agent.exploration", "1", 1.0),
        ("agent.exploration", ".5", 0.5),
        ("report.live", "True", True),
        ("report.live", "false", False),
        ("env.time_limit", "None", None),
        ("env.time_limit", "7", 7),
        ("name", "007", "007"),
        ("agent.model.head", "3,4", (3, 4)),
        ("agent.model.head", "[3, 4]", (3, 4)),
        ("agent.model.head", "(3,)", (3,)),
        ("agent.model.head", "()", ()),
        ("env.options", "{'a': [1]}", {"a": [1]}),
        ("env.options", '{"a": true, "b": null}', {"a": True, "b": None}),
    ],
)
def test_text_is_read_as_the_declared_type(key, text, expected):
    value = settings.flatten(BASE.override({key: text}))[key]
    assert value == expected and type(value) is type(expected)


def test_an_entry_of_a_dict_is_set_alone():
    config = BASE.override({"env.options.a": "1", "env.options.b": "text"})
    assert config.env.options == {"a": 1, "b": "text"} and BASE.env.options == {}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("stpes", 1, "did you mean 'steps'"),
        ("learning_rate", 1, "'agent.optimiser.learning_rate'"),
        ("agent.planner", 1, "is a section"),
        ("steps", "1,000", "steps must be a whole number"),
        ("steps", 1.5, "steps must be a whole number"),
        ("steps", True, "steps must be a whole number"),
        ("steps", -1, "steps must be at least 0"),
        ("agent.exploration", "nan", "must be a number"),
        ("agent.exploration", "0,3", "must be a number"),
        ("report.live", "2", "true or false"),
        ("env.observation", "pixel", "did you mean 'pixels'"),
        ("env.options", "3", "dict of JSON values"),
        ("agent.planner.elites", 2000, "elites"),
        ("agent.loss.overshooting_kl", 1, "overshooting_distance"),
        ("schedule.updates_per_call", 0, "updates_per_call must be at least 1"),
    ],
)
def test_a_mistake_is_named(key, value, message):
    with pytest.raises(UserError, match=message):
        jaxwm.load_config("planet", {key: value})


@given(st.sampled_from(sorted(settings.flatten(BASE))), st.text(max_size=8))
def test_any_text_is_refused_or_survives_json(key, text):
    try:
        config = BASE.override({key: text})
    except UserError:
        return
    assert jaxwm.Config.from_json(json.loads(json.dumps(config.to_json()))) == config


@pytest.mark.parametrize(
    ("hint", "text", "expected"),
    [
        (Sequence[int], "1,2", (1, 2)),
        (list[str], "a", ("a",)),
        (tuple[float, int], "3,3", (3.0, 3)),
        (int | float, "0.5", 0.5),
        (None | int, "2", 2),
    ],
)
def test_the_types_that_a_users_own_config_may_declare(hint, text, expected):
    config = dataclasses.make_dataclass("Own", [("key", hint)], frozen=True)(None)
    assert repr(settings.override(config, {"key": text}).key) == repr(expected)


@pytest.mark.parametrize("hint", [tuple, set[int], tuple[int, int]])
def test_other_types_and_lengths_are_refused_by_key(hint):
    with pytest.raises(UserError, match=r"^key "):
        settings.checked(dataclasses.make_dataclass("Own", [("key", hint)])((1,)))
