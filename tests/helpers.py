"""What several test files share."""

import contextlib
import importlib.util
import itertools
import subprocess
import sys
from pathlib import Path
from unittest import mock

import chex
import jax
import numpy as np
import pytest
from gymnasium import spaces

import jaxwm
from jaxwm.data import chunks
from jaxwm.data.replay import Replay
from jaxwm.data.rows import Rows, layout
from jaxwm.envs.spaces import read_spec
from jaxwm.parallel.devices import Devices
from jaxwm.reporting.metrics import read_metrics
from jaxwm.runs import run_folder
from jaxwm.runs.checkpoints import Checkpoints
from jaxwm.runs.config_files import preset_names
from jaxwm.training.batches import Batches

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests/fixtures"
# The presets that act in an environment. tests/cli/test_fit.py holds sysid to the same promises.
ACTING_PRESETS = [name for name in preset_names() if name != "sysid"]
QUIET = {"report.episodes": 0, "report.tensorboard": False}
Q_AGENT = ROOT / "examples/custom_agent.py"
# A run of the example agent, which compiles in a moment: for tests of the loop.
SMALL = {
    "env.name": "tests.toys:Bandit",
    "env.repeatable": True,
    "report.diagnose": False,
    "steps": 120,
    "eval_every": 60,
    "checkpoint_every": 25,
    "log_every": 20,
    "replay.capacity": 60,
    "evaluation.episodes": 2,
    "schedule.random_steps": 20,
    "schedule.every": 8,
    "schedule.updates": 4,
    "schedule.updates_per_call": 2,
    "schedule.batch_size": 6,
}


def small(**changes):
    """The small run's config. In keywords, a double underscore stands for a dot."""
    return jaxwm.load_config(Q_AGENT, SMALL | {k.replace("__", "."): v for k, v in changes.items()})


def flags(overrides):
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def command(*arguments):
    return [sys.executable, "-m", "jaxwm", *map(str, arguments)]


def run_command(*arguments, status=0, **options):
    result = subprocess.run(command(*arguments), capture_output=True, text=True, **options)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def require_playground():
    """Importing it here would fix MuJoCo's back end before jaxwm has chosen one."""
    if not importlib.util.find_spec("mujoco_playground"):
        pytest.skip("needs the playground extra")


def some_devices(count):
    if jax.device_count() < count:
        pytest.skip(f"needs {count} devices")
    return jax.devices()[:count]


@contextlib.contextmanager
def using_devices(count):
    devices = some_devices(count)
    with mock.patch("jaxwm.training.train.Devices", lambda: Devices(devices)):
        yield


def make_spec(observation=(3,), actions=2):
    if isinstance(observation, tuple):
        is_image = len(observation) == 3
        observation = spaces.Box(0, 255, observation, np.uint8 if is_image else np.float32)
    return read_spec(observation, spaces.Box(-1, 1, (actions,)), None)


def random_rows(spec, *leading, seed=0, extras=None):
    rng = np.random.default_rng(seed)

    def draw(shape, dtype):
        if dtype == np.bool_:
            return rng.random(shape) < 0.2
        return rng.uniform(*((0, 256) if dtype == np.uint8 else (-1, 1)), shape).astype(dtype)

    rows = Rows.from_named({k: draw(leading + s, d) for k, (s, d) in layout(spec, extras).items()})
    return rows._replace(is_unseen=np.zeros(leading, bool))


def stored_replay(folder):
    """Each stream's rows in the newest checkpoint."""
    config, spec, *_ = run_folder.read_description(folder / "config.json")
    arrays, count = layout(spec, config.build_agent(spec).stored_extras), config.env.count
    manifest = Checkpoints(folder).all()[0].manifest()
    replay = Replay(arrays, manifest["ring_size"] * count, count)
    chunks.load(folder / "replay", Checkpoints(folder).all()[0].chunks(), replay)
    return [replay.read(i, replay.oldest[i], replay.written[i]) for i in range(count)]


def outcome(folder):
    """Everything that a run leaves, apart from times."""
    newest = Checkpoints(folder).all()[0]
    manifest = newest.manifest()
    return {
        "arrays": newest.arrays(),
        "replay": [rows.named() for rows in stored_replay(folder)],
        "counters": {
            name: manifest[name] for name in ("learner", "collector", "milestones", "scores")
        },
        "metrics": [
            {
                name: x
                for name, x in row.items()
                if name != "seconds" and not name.startswith(("time/", "time_share/"))
            }
            for row in read_metrics(folder)
        ],
    }


def assert_same_run(first, second):
    np.testing.assert_equal(outcome(first), outcome(second))


def pop_frames(result):
    """Takes the images out of an outcome's replay."""
    return [
        {name: rows.pop(name).astype(int) for name in list(rows) if rows[name].dtype == np.uint8}
        for rows in result["replay"]
    ]


def assert_close_runs(first, second):
    """The same schedule, with numbers that differ by rounding."""
    ours, theirs = outcome(first), outcome(second)
    assert ours["counters"]["learner"]["done"] == theirs["counters"]["learner"]["done"]
    # A rounded action can tip a stored pixel to the next level.
    chex.assert_trees_all_close(pop_frames(ours), pop_frames(theirs), rtol=0, atol=1)
    for part in ("arrays", "replay", "metrics"):
        pair = jax.tree.map(lambda x: np.asarray(x, float), (ours[part], theirs[part]))
        chex.assert_trees_all_close(*pair, rtol=5e-3, atol=5e-4)


def snapshot(folder):
    """Every file's content, to show that nothing was written."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in paths}


@contextlib.contextmanager
def stopping_at(check):
    """Stands in for a SIGTERM that the loop notices at its `check`-th look."""
    answers = itertools.chain([None] * (check - 1), itertools.repeat(jaxwm.Interrupted(15)))
    with mock.patch("jaxwm.training.loop.StopRequest.check", side_effect=answers):
        yield


@contextlib.contextmanager
def spoiling(is_bad):
    """Makes the rewards NaN in the batch of each update for which `is_bad(job's seed, number)`."""
    gather = Batches._gather

    def spoil(batches, draw, seed, updates, *others):
        rows = gather(batches, draw, seed, updates, *others)
        rows.reward[[i for i, number in enumerate(updates) if is_bad(seed, number)]] = np.nan
        return rows

    with mock.patch.object(Batches, "_gather", spoil):
        yield
