"""A StableHLO export, run by the manual's own code in a process that cannot import JAX."""

import json
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest

import jaxwm
from examples.custom_env import make
from jaxwm.main import main
from tests.helpers import QUIET, ROOT, small

pytestmark = pytest.mark.usefixtures("without_pages")

BEFORE = """
import pickle, sys
sys.modules.update(dict.fromkeys(["jax", "jaxlib", "jaxwm"]))
observations = pickle.load(sys.stdin.buffer)
"""
PUCK = {"env.name": make, "steps": 40, "schedule.random_steps": 20, "evaluation.episodes": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "planet",
        *(pytest.param(x, marks=pytest.mark.full) for x in ("tdmpc2", "dreamer", "core", "sac")),
    ],
)
def test_it_acts_under_iree_as_the_loaded_policy_does(tmp_path, name):
    pytest.importorskip("iree", reason="needs the dev extra")
    run = jaxwm.train(jaxwm.load_config(f"{name}:debug", QUIET | PUCK), tmp_path / "run")
    assert main(["export", str(run), str(tmp_path / "portable"), "--format=stablehlo"]) == 0
    policy, env = jaxwm.load_policy(run), make()
    observation, state = env.reset(seed=1)[0], policy.initial_state(seed=0)
    flat, expected = [], []
    for _ in range(4):
        sensors = {f"sensors/{key}": x for key, x in observation["sensors"].items()}
        flat.append({"camera": observation["camera"], **sensors})
        action, state = policy.act(observation, state)
        expected.append(action)
        observation = env.step(action)[0]

    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/exporting.md").read_text(), re.DOTALL)
    (code,) = (block for block in blocks if "iree" in block)
    command = [sys.executable, "-c", BEFORE + code]
    printed = subprocess.check_output(command, input=pickle.dumps(flat), cwd=tmp_path, text=False)
    actions = list(map(json.loads, printed.splitlines()))
    assert np.abs(expected).max() > 1e-4
    np.testing.assert_allclose(actions, expected, rtol=1e-3, atol=1e-6)


def test_an_export_does_not_pass_for_another_format(tmp_path, capsys):
    run = jaxwm.train(small(), tmp_path / "run")
    assert main(["export", str(run), str(tmp_path / "policy.onnx")]) == 2
    assert "not a .onnx file" in capsys.readouterr().err
    assert main(["export", str(run), str(tmp_path / "policy.v2")]) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"run", "policy.v2"}
