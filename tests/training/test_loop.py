import gc
import os

import numpy as np
import psutil
import pytest

import jaxwm
from jaxwm import RunError, UserError
from jaxwm.evaluation import evaluate
from jaxwm.reporting.metrics import read_metrics, series
from jaxwm.runs.checkpoints import Checkpoints, Saver
from tests.helpers import (
    Q_AGENT,
    SMALL,
    assert_same_run,
    flags,
    outcome,
    run_command,
    small,
    spoiling,
    stored_replay,
)

pytestmark = pytest.mark.usefixtures("without_pages")


def counting(options, **changes):
    changes = {"env__workers": False} | changes
    return small(env__name="tests.toys:DiscreteCounter", env__options=options, **changes)


def last(folder, name):
    return series(read_metrics(folder), name)[1][-1]


def test_steps_count_the_simulator_and_evaluation_adds_none(tmp_path):
    """Half an update per decision is three updates for every 24 steps at a repeat of 4."""
    schedule = {"random_steps": 0, "every": 24, "updates": 3, "updates_per_call": 3}
    config = counting({"lengths": [12]}, env__action_repeat=4, env__count=3, eval_every=24)
    jaxwm.train(config.override({f"schedule.{k}": v for k, v in schedule.items()}), tmp_path)
    assert (last(tmp_path, "env_steps"), last(tmp_path, "updates")) == (120, 15)
    assert len(series(read_metrics(tmp_path), "eval/return")[0]) == 5


def test_a_reset_is_a_row_but_never_a_step(tmp_path):
    jaxwm.train(counting({"lengths": [2, 3]}, env__count=2, steps=20), tmp_path)
    first, second = stored_replay(tmp_path)
    assert first.observation["count"][:, 2].tolist() == [0, 1, 2, 0, 1, 2, 3] * 2
    assert first.reward.tolist() == [0, 1, 1, 0, 1, 1, 1] * 2
    np.testing.assert_array_equal(first.is_first, first.reward == 0)
    np.testing.assert_array_equal(first.is_last, np.roll(first.is_first, -1))
    assert not first.is_terminal.any() and not first.action[first.is_first].any()
    assert first.observation["count"][0, 0] != second.observation["count"][0, 0]


def test_evaluation_episodes_start_apart_in_any_number_of_environments(tmp_path):
    run = jaxwm.train(counting({"lengths": [3]}, steps=30), tmp_path / "run")
    starts = []
    for envs in (1, 4, 10):
        record = tmp_path / str(envs)
        evaluate.score(evaluate.Request(run, {"evaluation.envs": envs}, 10, record=record))
        paths = sorted(record.glob("*.npz"))
        starts.append([np.load(path)["observation/count"][0, 0] for path in paths])
    assert starts[0] == starts[1] == starts[2] and len(set(starts[0])) == 10


@pytest.mark.parametrize("at", [0, 4], ids=["reset", "step"])
def test_a_rare_physics_error_truncates_and_is_counted(tmp_path, at):
    options = {"fault": "physics", "at": at, "during": [1]}
    # Otherwise the check of its seeding would use up the evaluation's faulty episode.
    jaxwm.train(counting(options, steps=40, env__repeatable=False), tmp_path)
    assert last(tmp_path, "faults/physics_errors") == last(tmp_path, "eval/physics_errors") == 1
    (rows,) = stored_replay(tmp_path)
    lengths = rows.observation["count"][rows.is_last, 2].tolist()
    assert lengths == ([10, 3, 10, 10] if at else [10] * 4) and not rows.is_terminal.any()


@pytest.mark.parametrize(
    ("fault", "at", "message"),
    [
        ("physics", 2, "physics failed in 10 episodes in a row"),
        ("nan reward", 7, "step 7: reward"),
    ],
)
def test_a_lasting_fault_stops_the_run_after_saving_clean_data(tmp_path, fault, at, message):
    with pytest.raises(UserError, match=message):
        jaxwm.train(counting({"fault": fault, "at": at}), tmp_path)
    assert np.isfinite(stored_replay(tmp_path)[0].reward).all()


def test_a_non_finite_update_is_skipped_counted_and_told(tmp_path, capsys):
    with spoiling(lambda _, number: number == 9):
        result = outcome(jaxwm.train(small(), tmp_path))
    assert last(tmp_path, "faults/skipped_updates") == 1
    assert result["arrays"]["state/optimiser/0/count"] == last(tmp_path, "updates") - 1
    assert all(np.isfinite(array).all() for array in result["arrays"].values())
    assert all(np.isfinite(list(row.values())).all() for row in result["metrics"])
    assert "Skipped 1 of the updates up to number 12 of online/update" in capsys.readouterr().err


def test_a_streak_of_them_ends_the_run_with_a_good_checkpoint(tmp_path):
    message = r"20 updates in a row.*loss/q"
    with spoiling(lambda _, number: number >= 8), pytest.raises(RunError, match=message):
        jaxwm.train(small(), tmp_path)
    assert all(np.isfinite(x).all() for x in Checkpoints(tmp_path).all()[0].arrays().values())


def test_seeds_share_no_stream(tmp_path):
    runs = [
        jaxwm.train(small(seed=seed, env__count=2, env__workers=False), tmp_path / str(seed))
        for seed in (0, 1)
    ]
    seen = [set(rows.observation["state"][:, 0]) for run in runs for rows in stored_replay(run)]
    assert len(set.union(*seen)) == sum(map(len, seen))


@pytest.mark.slow
def test_hash_seeds_and_slow_workers_change_nothing(tmp_path):
    for name, pause in (("1", 0), ("2", 0.01)):
        overrides = SMALL | {"env.count": 2, "env.options.pause": pause}
        arguments = ("--config", Q_AGENT, *flags(overrides), "--workdir", tmp_path / name)
        run_command(*arguments, env=os.environ | {"PYTHONHASHSEED": name})
    assert_same_run(tmp_path / "1", tmp_path / "2")


@pytest.mark.slow
@pytest.mark.full
def test_handles_processes_and_disk_level_off(tmp_path, monkeypatch):
    """Twenty-five evaluations, and five times the replay's capacity."""
    process, samples, prune = psutil.Process(), [], Checkpoints.prune
    earlier = set(process.children())  # Such as the service that a test of W&B has started.

    def measure(self, keep):
        prune(self, keep)
        gc.collect()
        # Orbax spreads its arrays over a number of files that depends on timing.
        files = sum("arrays" not in path.parts for path in tmp_path.rglob("*") if path.is_file())
        samples.append((process.num_fds(), len(process.children()), files))

    monkeypatch.setattr(Checkpoints, "prune", measure)
    start = Saver.start  # Training would go on opening files while they are counted.
    monkeypatch.setattr(Saver, "start", lambda saver, x: (start(saver, x), saver.wait()))
    config = counting({}, steps=300, eval_every=12, checkpoint_every=60, evaluation__envs=2)
    jaxwm.train(config.override({"env.workers": True}), tmp_path)
    assert (np.array(samples[-1]) <= np.add(np.max(samples[:5], 0), [2, 0, 2])).all(), samples
    assert len(list(tmp_path.glob("videos/*"))) <= config.report.keep
    assert set(process.children()) <= earlier


def test_random_actions_are_not_timed_as_the_agents(tmp_path):
    rows = read_metrics(jaxwm.train(small(steps=40), tmp_path))
    assert series(rows, "time/act")[0].tolist() == [40]


def test_evaluation_leaves_the_global_generators_as_it_found_them(tmp_path):
    replays = []
    for every in (7, 40):
        config = small(env__name="tests.toys:GlobalNoise", steps=40, eval_every=every)
        replays.append(stored_replay(jaxwm.train(config, tmp_path / str(every)))[0].named())
    np.testing.assert_equal(*replays)


def test_an_environment_that_never_worked_leaves_its_folder_free_for_the_fix(tmp_path):
    for fault, message in (("physics", "physics failed in 10 episodes"), ("shape", "expected")):
        with pytest.raises(UserError, match=message):
            jaxwm.train(counting({"fault": fault}), tmp_path)
    assert last(jaxwm.train(counting({}, steps=10), tmp_path), "eval/return") == 10
