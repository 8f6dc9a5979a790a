"""Whatever a user types is taken or refused by name, before anything is allocated or started."""

import contextlib
import functools
import subprocess
import typing
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

import jaxwm
from jaxwm import UserError, errors, machine, settings
from jaxwm.cli import arguments
from jaxwm.main import main
from jaxwm.runs.config_files import preset_names
from tests.helpers import command

SAC = "--config sac:debug --config."
TOO_LARGE = [
    (f"{SAC}env.count=100000", "env.count must be at most 65,536"),
    (f"{SAC}evaluation.envs=100000", "evaluation.envs must be at most 65,536"),
    (f"{SAC}env.count=4000", "workers need about .* lower env.count"),
    (f"--config sac:debug --seeds {','.join(map(str, range(5000)))}", "at most 1,024 seeds"),
    (f"{SAC}schedule.batch_size=1e8", "schedule.batch_size must be at most 1,000,000"),
    (f"{SAC}schedule.batch_size=1e12", "schedule.batch_size must be at most"),
    ("--config planet --config.agent.planner.candidates=1e10", "candidates must be at most"),
    (f"{SAC}agent.critic.hidden=1e6,1e6", "agent.critic.hidden must be at most 65,536"),
    (f"{SAC}agent.critic.hidden=6e4,6e4", "the agent's state needs .*critic"),
    ("--config planet:debug --config.schedule.batch_size=1e6", "lower schedule.batch_size"),
    (f"{SAC}env.timeout=1e30", "env.timeout must be at most"),
    ("plot run --out a.png --bins 1000000000000", "--bins: expected a whole number from 1 to"),
    ("evaluate run --episodes 1e12", "--episodes: expected a whole number from 1 to"),
]
ODD_TEXTS = [
    "", " ", "0", "-1", "1", "2", "1e6", "1e18", "1e400", "nan", "inf", "0.5", "true", "none", "[]",
    "1,2", "((1,),)", "{}", "{1: 2}", "9" * 5000, "(" * 500, "\0", "\udcff", "é", "²", "a:b", "gs://",
]  # fmt: skip
FLAGS = [
    "--config", "--config.", "--config.steps", "--seeds", "--hosts", "--host-index", "--episodes",
    "--bins", "--out", "--step", "--episode-length", "--workdir", "--json", "--",
]  # fmt: skip
TEXTS = st.sampled_from(ODD_TEXTS) | st.text(max_size=8)

preset = functools.cache(lambda name: jaxwm.load_config(name, {"dataset.path": "data"}))


@pytest.mark.parametrize(("words", "message"), TOO_LARGE, ids=[x[:60] for x, _ in TOO_LARGE])
def test_too_large_a_size_is_refused_before_any_worker_or_file(
    words, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "memory_limit", lambda: 4 * 10**9)
    with mock.patch("jaxwm.envs.pool.Worker") as worker, pytest.raises(UserError, match=message):
        options = arguments.parse(words.split())
        options.handler(options)
    assert not worker.called and not any(tmp_path.iterdir())


@pytest.mark.slow
def test_a_real_cap_on_memory_counts(tmp_path):
    capped = ["bash", "-c", 'ulimit -d 4000000 && exec "$@"', "-"]
    words = command(*f"{SAC}agent.critic.hidden=1e4,1e4".split())
    result = subprocess.run([*capped, *words], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 2 and "the agent's state needs" in result.stderr


def has_unbounded_count(hint):
    if typing.get_origin(hint) is typing.Annotated:
        inner, *notes = typing.get_args(hint)
        is_bounded = any(note.high <= 10**18 for note in notes if isinstance(note, settings.Range))
        return not is_bounded if inner is int else has_unbounded_count(inner)
    return hint is int or any(map(has_unbounded_count, typing.get_args(hint)))


def test_every_count_of_every_preset_has_a_limit():
    assert not {
        prefix + name
        for config in map(preset, preset_names())
        for prefix, section in settings.sections(config)
        for name, hint in typing.get_type_hints(type(section), include_extras=True).items()
        if prefix + name in settings.flatten(config) and has_unbounded_count(hint)
    }


@examples(max_examples=300)
@given(st.sampled_from(preset_names()), st.data())
def test_any_text_for_any_key_is_refused_or_gives_a_config_that_can_be_stored(name, data):
    keys = st.sampled_from(sorted(settings.flatten(preset(name)).keys() - {"env.name"}))
    changes = data.draw(st.dictionaries(keys | TEXTS, TEXTS, min_size=1, max_size=2))
    with contextlib.suppress(UserError):
        config = preset(name).override(changes).checked()
        config.places()
        assert jaxwm.Config.from_json(config.to_json()) == config


@examples(max_examples=300)
@given(
    st.sampled_from(
        ["train", "evaluate x", "export x y", "plot x", "dataset info x", "dataset", ""]
    ),
    st.lists(TEXTS | st.sampled_from(FLAGS), max_size=4),
)
def test_any_command_line_is_parsed_or_refused(command, words):
    if command or words:
        with contextlib.suppress(UserError):
            assert callable(arguments.parse([*command.split(), *words]).handler)


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("--config SAC", "'sac'"),
        ("--config Planet:cpu", "'planet'"),
        ("--config sac:CPU", "'cpu'"),
        (f"{SAC}env.name=dmc/WALKER-WALK", "'dmc/walker-walk'"),
        (f"{SAC}env.name=walker_walk", "'dmc/walker-walk'"),
        (f"{SAC}env.name=gym/pendulum-v1", "'gym/Pendulum-v1'"),
        (f"{SAC}env.name=ALE/Breakout-v5", "'gym/ALE/Breakout-v5'"),
        ("--config planet --config.lr=1", "'agent.optimiser.learning_rate'"),
        ("--config planet --config.batch-size=1", "'schedule.batch_size'"),
        ("Train", "'train'"),
    ],
)
def test_the_name_that_was_meant_is_suggested(words, meant, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(words.split()) == 2
    assert f"did you mean {meant}?" in capsys.readouterr().err


def test_nothing_is_suggested_when_nothing_is_near():
    assert errors.nearest_names("muzero", preset_names()) == []
    assert errors.nearest_names("banana", settings.flatten(preset("sac"))) == []
