"""A researcher's week, through documented commands alone."""

import csv
import functools
import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.helpers import ROOT, command, run_command

DEPLOY = """
import json, sys
sys.modules["mujoco"] = sys.modules["dm_control"] = None  # A policy needs no simulator.
import jaxwm, puck

env, policy, seed = puck.make(), jaxwm.load_policy("policy"), int(sys.argv[1])
(observation, _), state, done, actions = env.reset(seed=seed), policy.initial_state(seed), False, []
while not done:
    action, state = policy.act(observation, state)
    observation, _, terminated, truncated, _ = env.step(action)
    actions.append(action.tolist())
    done = terminated or truncated
print(json.dumps(actions))
"""


@pytest.mark.slow
@pytest.mark.full
def test_own_environment_two_seeds_a_kill_a_plot_and_a_policy_to_hand_on(tmp_path):
    shutil.copy(ROOT / "examples/custom_env.py", tmp_path / "puck.py")
    jaxwm = functools.partial(run_command, cwd=tmp_path)
    train = ("train", "--config", "planet:debug", "--config.env.name=puck:make")
    train += ("--config.report.episodes=0", "--config.report.page=false")
    runs = [tmp_path / f"runs/planet-debug-puck-make-seed{seed}" for seed in (0, 1)]

    jaxwm(*train, "--config.steps=320")
    with subprocess.Popen(command(*train, "--config.seed=1"), cwd=tmp_path) as process:
        while process.poll() is None and not any(runs[1].glob("checkpoints/*/manifest.json")):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -9
    for seed in (0, 1):
        assert "Resuming at step" in jaxwm(*train, f"--config.seed={seed}").stdout

    jaxwm("plot", *runs, "--out", "returns.pdf")
    with (tmp_path / "returns.csv").open() as file:
        points = [(float(row["env_steps"]), row["runs"]) for row in csv.DictReader(file)]
    assert points == [(320, "2"), (480, "2")]

    result = json.loads(jaxwm("evaluate", runs[1], "--record", "episodes", "--json").stdout)
    jaxwm("export", runs[1], "policy")
    shutil.rmtree(tmp_path / "runs")
    deploy = [sys.executable, "-c", DEPLOY, str(result["seeds"][0])]
    actions = json.loads(subprocess.check_output(deploy, cwd=tmp_path))
    recorded = np.load(tmp_path / "episodes/episode-000000.npz")["action"][1:]
    np.testing.assert_allclose(actions, 0.1 * recorded, rtol=1e-6)
