"""What a run says before it spends any time: what its networks see, and what would be wasted."""

import dataclasses
from unittest import mock

import pytest

import jaxwm
from examples.custom_agent import QConfig
from jaxwm import UserError
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.pool import Pool
from jaxwm.envs.rendering import Renderer
from jaxwm.evaluation import evaluator
from jaxwm.parallel.devices import Devices
from jaxwm.training import forecast, introduction
from jaxwm.training.run import Run
from tests.helpers import make_spec, small

pytestmark = pytest.mark.usefixtures("without_pages")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (
            {"steps": 19},
            "first update falls due at step 24. Raise steps, or lower schedule.random_",
        ),
        ({"schedule.every": 500}, "at step 500. Raise steps, or lower schedule.every"),
        ({"schedule.batch_length": 300, "replay.capacity": 999}, "whole sequence of 300 rows"),
        ({"agent.learning_rate": 0}, "every learning rate is 0. Raise agent.learning_rate"),
        ({"steps": 24}, None),
    ],
)
def test_a_run_that_cannot_learn_is_told_which_key_to_change(changes, reason):
    config = small(**changes)
    with Pool(config.env) as pool:
        found = introduction.why_it_cannot_learn(Run(config, pool, Devices(), None))
    assert reason in found if reason else found is None


def test_it_is_told_at_the_start(tmp_path, capsys):
    jaxwm.train(small(steps=10), tmp_path)
    first, last = capsys.readouterr().err.splitlines()
    assert "will not learn" in first and "without a single update" in last


@pytest.mark.parametrize(
    ("source", "env", "shape", "seen"),
    [
        ("planet:cpu", "a:b", (48, 48, 3), "(16, 16, 3), blurred and shrunk from 48x48"),
        ("planet:cpu", "a:b", (10, 10, 4), "(10, 10, 4)"),
        ("dqn:cpu", "a:b", (10, 10, 4), "(10, 10, 12), 3 frames stacked"),
        ("rad", "dmc/cheetah-run", (100, 100, 3), "(84, 84, 9), cropped from 100x100"),
    ],
)
def test_the_summary_shows_what_the_networks_see(source, env, shape, seen):
    agent = jaxwm.load_config(source, {"env.name": env}).agent
    line, _ = make_spec(shape).describe(agent.describe_image).values()
    assert line.startswith(f"{shape} -> image {seen}")


@pytest.mark.parametrize("name", ["tests.toys:Unseeded", "tests.toys:Echo", "dmc/cartpole-swingup"])
def test_an_environment_that_ignores_its_seed_gives_a_warning(name, capsys):
    with Pool(EnvConfig(name, "state")) as pool:
        evaluator.check_seeding(pool)
    assert ("evaluation will not repeat" in capsys.readouterr().err) == ("Unseeded" in name)


@pytest.mark.parametrize(("toy", "wrong"), [("Flash", "state"), ("Echo", "pixels")])
def test_a_factory_refuses_an_observation_that_it_does_not_show(toy, wrong, tmp_path):
    changes = {"env.name": f"tests.toys:{toy}", "env.observation": wrong}
    with pytest.raises(UserError, match=r"env\.observation would do nothing"):
        jaxwm.train(jaxwm.load_config("planet:cpu", changes), tmp_path)


def test_the_quadruped_gets_the_camera_of_pixel_benchmarks_unless_one_is_set():
    config = jaxwm.load_config("planet", {"env.name": "dmc/quadruped-walk"})
    assert config.env.camera == 2
    assert config.override({"env.name": "dmc/walker-walk"}).env.camera == 0
    assert config.override({"env.camera": 0}).env.camera == 0


@pytest.mark.parametrize(("source", "advice"), [("rad", "rad:cpu is"), ("rad:cpu", "lower steps")])
def test_only_a_run_that_is_not_the_cpu_variant_is_advised_to_be(source, advice):
    assert advice in forecast.advice_for_a_long_run(jaxwm.load_config(source))


def test_an_agent_that_no_other_process_could_load_gives_a_warning(tmp_path, capsys):
    notebook = type("Mine", (QConfig,), {"__module__": "__main__"})
    jaxwm.train(dataclasses.replace(small(steps=24), agent=notebook()), tmp_path)
    assert "Mine is defined in a script, a notebook or a function" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("platform", "backend", "name", "warns"),
    [
        ("gpu", "egl", "llvmpipe", True),
        ("gpu", "egl", "NVIDIA H100", False),
        ("gpu", "osmesa", "llvmpipe", False),
        ("tpu", "egl", "llvmpipe", False),
    ],
)
def test_a_gpu_that_does_not_draw_the_frames_is_pointed_out(platform, backend, name, warns, capsys):
    pool = mock.Mock(spec=["renderer", "spec"], renderer=Renderer(backend, None, name))
    pool.spec = make_spec((64, 64, 3))
    run = mock.Mock(config=jaxwm.load_config("planet"), pool=pool)
    run.devices.platform = platform
    introduction._describe_environment(run)
    assert ("libnvidia-gl" in capsys.readouterr().err) == warns
