"""A preset with no variant follows the devices, and a run keeps what it began with."""

import contextlib
from unittest import mock

import jax
import pytest

import jaxwm
from benchmarks.stand_in import cpu_as_gpu
from jaxwm import files, settings
from jaxwm.main import main
from jaxwm.runs import resuming, run_folder
from jaxwm.runs.config_files import preset_names
from jaxwm.runs.weights import read_weights
from jaxwm.training import dataset_maker
from tests.helpers import ACTING_PRESETS, QUIET, flags, make_spec

pytestmark = pytest.mark.usefixtures("without_pages")

# The plain `sac`, made brief by keys that its `accelerator` variant leaves alone, or nearly.
BRIEF = QUIET | {
    "env.name": "tests.toys:Echo",
    "env.count": 2,
    "evaluation.envs": 1,
    "evaluation.episodes": 1,
    "steps": 20,
    "schedule.random_steps": 10,
    "schedule.batch_size": 4,
    "agent.actor.hidden": "4",
    "agent.critic.hidden": "4",
}


def values(config):
    return {k: x for k, x in settings.flatten(config).items() if k not in ("name", "device")}


@pytest.mark.parametrize("task", [{}, {"env.name": "dmc/cartpole-swingup"}], ids=["own", "other"])
@pytest.mark.parametrize("preset", ACTING_PRESETS)
def test_the_plain_preset_is_one_variant_on_a_cpu_and_another_elsewhere(preset, task):
    plain, paper, fast = (
        jaxwm.load_config(preset + x, task | {"dataset.path": "data"})
        for x in ("", ":paper", ":accelerator")
    )
    asked = {"device": "accelerator"}
    assert values(plain) == values(plain.arranged(False)) == values(paper) != values(fast)
    assert values(plain.arranged(True)) == values(plain.override(asked)) == values(fast)
    assert values(paper.arranged(True)) == values(paper.override(asked)) == values(paper)
    assert values(fast.override({"device": "any"}).arranged(False)) == values(fast)


@pytest.mark.parametrize("preset", preset_names())
def test_a_cpu_variant_is_the_same_on_an_accelerator(preset):
    config = jaxwm.load_config(f"{preset}:cpu", {"dataset.path": "data"})
    assert values(config.override({"device": "accelerator"}).arranged(True)) == values(config)


@pytest.mark.parametrize(
    ("preset", "chosen", "expected"),
    [
        ("planet", {"env.count": 1}, {"env.count": 1, "agent.model.precision": "bfloat16"}),
        ("planet", {"schedule.updates": 200}, {"schedule.every": 1000, "env.count": 8}),
        ("planet", {"schedule.every": 500}, {"schedule.updates": 100}),
        ("core", {"schedule.updates": 200}, {"schedule.every": 1000}),
        ("core", {"schedule.every": 400}, {"schedule.updates": 50}),
        ("sac", {"env.workers": False}, {"schedule.overlap": False, "env.count": 8}),
    ],
)
def test_keys_that_were_set_by_hand_keep_their_meaning(preset, chosen, expected):
    config = jaxwm.load_config(preset, chosen).arranged(True).checked()
    assert (chosen | expected).items() <= values(config).items()


def test_a_users_file_that_builds_on_a_plain_preset_follows_the_devices(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from jaxwm.configs import planet\n"
        "def get_config():\n"
        "    return planet.get_config().override({'env.count': 1}).with_defaults(lambda _: {})"
    )
    config = jaxwm.load_config(tmp_path / "mine.py").arranged(True)
    assert config.env.count == 1 and config.schedule.overlap


def test_a_behaviour_policy_is_the_same_on_any_device():
    behaviour = dataset_maker.behaviour(jaxwm.load_config("sac"), "expert")
    assert behaviour.arranged(True).env.count == 1


@pytest.mark.parametrize("is_on_gpu", [False, True])
def test_the_config_command_shows_what_a_run_would_use(is_on_gpu, capsys):
    with cpu_as_gpu() if is_on_gpu else contextlib.nullcontext():
        assert main(["config", "planet", *["--config.device=accelerator"] * (not is_on_gpu)]) == 0
    shown = capsys.readouterr()
    assert "agent.model.precision=bfloat16" in shown.out and "env.count=8" in shown.err


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="begins or ends on a CPU")
@pytest.mark.parametrize("begins_on_gpu", [True, False])
def test_a_run_keeps_its_arrangement_wherever_it_resumes(begins_on_gpu, tmp_path, capsys):
    for is_on_gpu, steps in (begins_on_gpu, 20), (not begins_on_gpu, 30):
        further = {"steps": steps, "device": "accelerator" if is_on_gpu and steps > 20 else "any"}
        with cpu_as_gpu() if is_on_gpu else contextlib.nullcontext():
            assert main(["--config=sac", f"--workdir={tmp_path}", *flags(BRIEF | further)]) == 0
        assert ("Arranged for a GPU or TPU" in capsys.readouterr().out) == begins_on_gpu
        run = read_weights(tmp_path)
        assert run.step == steps and run.config.schedule.overlap == begins_on_gpu
        assert run.config.agent.precision == ("bfloat16" if begins_on_gpu else "float32")
        if not begins_on_gpu:  # As an earlier release has stored it.
            stored = files.read_json(tmp_path / "config.json")
            del stored["for_accelerator"]
            files.write_json(tmp_path / "config.json", stored)


@pytest.mark.parametrize(
    ("devices", "chosen", "expected"),
    [
        ({}, {}, "warp"),
        ({}, {"env.options.impl": "jax"}, "jax"),
        ({}, {"deterministic": True}, None),
        ({"is_cuda": False}, {}, None),
        ({"count": 2}, {}, None),
        ({"runs": 2}, {}, None),
    ],
)
def test_playground_takes_warp_on_one_gpu_and_keeps_it(devices, chosen, expected, tmp_path):
    gpu = {"is_cpu": False, "is_cuda": True, "count": 1, "runs": 1}
    config = jaxwm.load_config("ppo:on_device", chosen)
    begun, _ = resuming.settle(tmp_path, config, mock.Mock(**gpu | devices))
    run_folder.describe_run(tmp_path, begun, make_spec())
    (tmp_path / run_folder.DATASET).mkdir()  # It ties the run down, as a checkpoint would.
    later = [resuming.settle(tmp_path, config, x)[0] for x in (None, mock.Mock(**gpu))]
    assert [x.env.options.get("impl") for x in (begun, *later)] == [expected] * 3


@pytest.mark.parametrize(
    ("key", "option"),
    [
        ("deterministic", "xla_gpu_deterministic_ops"),
        ("report.profile", "xla_enable_command_buffers_during_profiling"),
    ],
)
def test_a_key_reaches_the_compiler_of_updates_and_decisions(key, option, tmp_path):
    with mock.patch.object(jax, "jit", wraps=jax.jit) as jit:
        jaxwm.train(jaxwm.load_config("sac:paper", BRIEF | {key: True, "env.count": 1}), tmp_path)
    names = {
        call.args[0].__name__
        for call in jit.call_args_list
        if (call.kwargs.get("compiler_options") or {}).get(option)
    }
    assert {"run_updates", "divided"} <= names
