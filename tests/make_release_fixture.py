"""Stores what a user of this release may hold: python -m tests.make_release_fixture [NAME ...]

That is a stopped run and an export of every agent class, or of the named cases, and copies of the
presets and examples.
"""

import contextlib
import json
import shutil
import signal
import sys
from unittest import mock

import numpy as np

import jaxwm
from jaxwm.envs.simulators import make_simulator
from jaxwm.main import main
from jaxwm.runs.weights import read_weights
from jaxwm.training.loop import Loop
from tests.helpers import FIXTURES, QUIET, ROOT, SMALL, flags

PRESETS = (
    "bc", "core", "cql", "dac", "dqn", "dreamer", "gail", "iql", "mbpo", "offline_meta",
    "plan2explore", "planet", "ppo", "ptgood", "sac", "td3", "tdmpc2",
)  # fmt: skip
CHANGES = {
    "sac": {"agent.inputs.normalise": True, "schedule.overlap": True},
    "ppo": {"env.name": "gym/CartPole-v1", "env.count": 2, "env.workers": False},
    "td3": {"updates": 30, "dataset.collect": "random"},
}
JAX_CARTPOLE = {"env.name": "examples.jax_env:CartPole", "env.count": 2, "env.workers": False}
# Runs whose defaults or stored arrays depend on the environment.
OTHER_TASKS = {
    "sac-factory": {"env.name": "tests.toys:Flash"},
    "rad-factory": {"env.name": "tests.toys:Flash"},
    "planet-gymnasium": {"env.name": "gym/InvertedPendulum-v5", "env.workers": True, "steps": 240},
    "planet-quadruped": {"env.name": "dmc/quadruped-walk", "steps": 240},
    "dreamer-pixels": {"env.name": "tests.toys:Flash"},
    "tdmpc2-pixels": {"env.name": "tests.toys:Flash"},
    "ppo-jax": JAX_CARTPOLE,
    "dqn-jax": JAX_CARTPOLE,  # Its updates are made inside the environment's compiled loop.
}
BRIEF = QUIET | {"report.page": False, "keep_checkpoints": 1}
DECISIONS = 4


def commands():
    for name in PRESETS:
        yield name, ["train", f"--config={name}:debug", *flags(BRIEF | CHANGES.get(name, {}))]
    for name, changes in OTHER_TASKS.items():
        preset = name.partition("-")[0]
        yield name, ["train", f"--config={preset}:debug", *flags(BRIEF | changes)]
    yield "custom_agent", ["train", "--config=examples/custom_agent.py", *flags(SMALL | BRIEF)]


def train_most_of(command, run):
    """Stops the run late in its budget, and so after some updates of its last phase."""
    check = Loop._check

    def stopping(loop, phase, activity):
        is_late = loop._run.position(phase) > 0.7 * phase.length
        # Runs that share the process collect meta-RL's dataset.
        if is_late and phase is loop._run.phases[-1] and loop._run.devices.runs == 1:
            raise jaxwm.Interrupted(signal.SIGTERM)
        check(loop, phase, activity)

    with mock.patch.object(Loop, "_check", stopping):
        assert main([*command, f"--workdir={run}"]) == 128 + signal.SIGTERM


def record_actions(export, path):
    """What the policy does in one episode, with and without exploration."""
    env, policy = read_weights(export).config.evaluation_env, jaxwm.load_policy(export)
    record = {"observation": [], "action": [], "stochastic_action": []}
    with contextlib.closing(make_simulator(env, env.image_size)) as simulator:
        observation, state = simulator.reset(0), policy.initial_state(0)
        for _ in range(DECISIONS):
            seen = simulator.render(env.image_size) if env.renders_observations else observation
            record["observation"].append(np.array(seen))
            record["stochastic_action"].append(policy.act(seen, state, stochastic=True)[0])
            action, state = policy.act(seen, state)
            record["action"].append(action)
            observation = simulator.step(action)[0]
    np.savez(path, **record)


def store_agent(command, folder):
    train_most_of(command, folder / "run")
    assert main(["export", str(folder / "run"), str(folder / "export")]) == 0
    record_actions(folder / "export", folder / "actions.npz")
    (folder / "command.json").write_text(json.dumps(command, indent=2) + "\n")
    strip_this_machine(folder)


def strip_this_machine(folder):
    """Removes locks, paths and signatures from the runs and exports in a folder."""
    for path in [*folder.rglob(".lock"), *folder.rglob(".status.json")]:
        path.unlink()
    for marker in folder.rglob("commit_success.txt"):
        marker.write_text("")  # Orbax puts the folder's absolute path in it.
    for path in [*folder.rglob("config.json"), *folder.rglob("policy.json")]:
        content = json.loads(path.read_text())
        kept = {key: x for key, x in content.items() if key not in ("places", "made_by")}
        path.write_text(json.dumps(kept, indent=2))


if __name__ == "__main__":
    release = FIXTURES / f"release-{jaxwm.__version__}"
    release.mkdir()
    for name in ("configs", "examples"):
        shutil.copytree(ROOT / name, release / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name, command in commands():
        if name in sys.argv[1:] or not sys.argv[1:]:
            store_agent(command, release / "agents" / name)
