"""Two real processes of two simulated devices each."""

import contextlib
import functools
import signal
import subprocess
import sys
import time

import chex
import jax
import numpy as np
import pytest

import jaxwm
from jaxwm import files
from jaxwm.agents.base import phases
from jaxwm.evaluation import evaluate
from jaxwm.parallel import hosts
from jaxwm.reporting.metrics import read_metrics
from jaxwm.runs import run_folder
from jaxwm.runs.checkpoints import Checkpoints
from jaxwm.training.updates import run_updates
from tests import bucket, helpers, host, on_hosts
from tests.helpers import Q_AGENT, QUIET, SMALL, assert_close_runs, assert_same_run, outcome

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_pages")]

TWO = {"env.count": 2, "env.workers": False}
AGENTS = {
    "planet:debug": QUIET | TWO | {"steps": 640, "env.observation": "state"},
    "ppo:debug": QUIET | TWO,
    "mbpo:debug": QUIET | TWO | {"steps": 80},
}
# Its rollouts also meet two hosts in the comparison with one.
CASES = [
    "planet:debug",
    pytest.param("ppo:debug", marks=pytest.mark.full),
    pytest.param("mbpo:debug", marks=pytest.mark.full),
]
PAIR = SMALL | QUIET | TWO


@pytest.fixture(scope="module")
def on_both():
    with host.cluster() as call:
        yield call


def succeeded(results):
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


@pytest.fixture(scope="module", params=CASES)
def run(request, on_both, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("hosts")
    return name, folder, succeeded(on_both(on_hosts.train_and_record, name, AGENTS[name], folder))


def test_replicas_agree_and_each_host_holds_and_saves_its_own_rows(run):
    _, folder, results = run
    for copy in [copy for result in results for copy in result["copies"]]:
        np.testing.assert_equal(copy, results[0]["copies"][0])
    stops = {chunk.stream: chunk.stop for chunk in sorted(Checkpoints(folder).all()[0].chunks())}
    assert [result["rows"] for result in results] == [[stops[0]], [stops[1]]]
    first, second = (rows.action for rows in helpers.stored_replay(folder))
    assert not np.array_equal(first, second)


def test_each_job_equals_one_process_on_the_same_global_batch(run):
    _, folder, results = run
    config, spec, *_ = run_folder.read_description(folder / "config.json")
    (phase,) = phases(config.build_agent(spec), config.budget())
    done = outcome(folder)["counters"]["learner"]["done"]
    for job in phase.jobs:
        (state, batches, counters), expected = results[0]["calls"][f"online/{job.name}"]
        drawn = [batches] if isinstance(batches, jaxwm.Rows) else map(batches.get, job.draws)
        for draw, batch in zip(job.listed_draws, drawn, strict=True):
            valid = batch.valid[0, :, -1]
            assert valid.sum() == draw.size or (draw.kind == "survey" and valid.any())
            assert draw.kind == "windows" or valid[: valid.sum()].all()
        alone = jax.jit(functools.partial(run_updates, job, len(batch.valid)))
        chex.assert_trees_all_close(alone(state, batches, counters), expected, rtol=1e-3, atol=1e-5)
        assert done[f"online/{job.name}"] == job.due(config.steps), "as many as on one host"


@pytest.mark.thorough
def test_a_stop_on_either_host_saves_both_and_resumes_exactly(run, on_both, tmp_path):
    name, folder, _ = run
    for stop in ([None, 25], [20, None]):
        results = on_both(on_hosts.train, name, AGENTS[name], tmp_path, stop)
        assert [result.signal for result in results] == [signal.SIGTERM] * 2
    # The rest of the run also shows that each host's copy of its shard changes nothing.
    succeeded(on_both(on_hosts.train, name, AGENTS[name] | {"replay.on_device": True}, tmp_path))
    assert_same_run(tmp_path, folder)


@pytest.mark.full
def test_a_stop_among_overlapping_updates_resumes_exactly(on_both, tmp_path):
    changes = SMALL | QUIET | {"schedule.overlap": True, "schedule.every": 1, "steps": 23}
    # So many calls that the hosts meet between them.
    changes |= {"schedule.updates": 20, "schedule.updates_per_call": 1}
    stopped = on_both(on_hosts.train, Q_AGENT, changes, tmp_path / "stopped", [None, 45])
    assert all(isinstance(result, jaxwm.Interrupted) for result in stopped)
    assert "decision/actions" in outcome(tmp_path / "stopped")["arrays"]
    for name in ("stopped", "unbroken"):
        succeeded(on_both(on_hosts.train, Q_AGENT, changes, tmp_path / name))
    assert_same_run(tmp_path / "stopped", tmp_path / "unbroken")


@pytest.mark.full
def test_a_tick_takes_one_exchange_and_its_updates_none(on_both, tmp_path):
    rarely = dict.fromkeys(("eval_every", "checkpoint_every"), 1000) | {"schedule.every": 2}
    short, long = (
        succeeded(on_both(on_hosts.count_exchanges, Q_AGENT, PAIR | rarely | {"steps": n}, folder))
        for n, folder in ((40, tmp_path / "short"), (140, tmp_path / "long"))
    )
    assert np.subtract(long, short).tolist() == [50 + 5] * 2  # The ticks, and their resets.


@pytest.mark.parametrize(
    ("failure", "failed"),
    [
        ("fail_before_an_update", 1),
        pytest.param("fail_behind_a_queued_call", 1, marks=pytest.mark.full),
        pytest.param("fail_unheard", 0, marks=pytest.mark.full),
    ],
)
def test_a_failure_that_strands_a_host_ends_both_with_the_error(failure, failed, tmp_path, capfd):
    arguments = (Q_AGENT, PAIR, tmp_path) if failure == "fail_before_an_update" else ()
    start = time.monotonic()
    with host.cluster() as call:
        assert call(getattr(on_hosts, failure), *arguments) == [1, 1]
    assert capfd.readouterr().err.count(f"error: host {failed}: a bad disk\n") == 2
    assert time.monotonic() - start < hosts._FAILURE_SECONDS


@pytest.mark.parametrize(("how", "statuses"), [("killed", [1, -9]), ("finished", [0, 0])])
@pytest.mark.full
def test_a_busy_host_tells_a_lost_host_from_a_finished_one(how, statuses, capfd):
    with host.cluster() as call:
        assert call(on_hosts.outlive, how) == statuses
    assert ("host 1 has been silent" in capfd.readouterr().err) == (how == "killed")


def test_a_call_that_fails_on_both_hosts_strands_neither(on_both):
    assert list(map(str, on_both(on_hosts.fail_within_a_call))) == ["a bad shape"] * 2


def test_the_result_evaluates_on_one_device(run, tmp_path):
    _, folder, _ = run
    result = evaluate.score(evaluate.Request(folder, out=tmp_path))
    assert result["mean_return"] == pytest.approx(read_metrics(folder)[-1]["eval/return"], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("ppo:debug", AGENTS["ppo:debug"]),
        ("bc:debug", QUIET),
        (Q_AGENT, SMALL | QUIET),
        (Q_AGENT, PAIR | {"env.count": 3, "env.workers": None, "schedule.overlap": True}),
    ],
)
def test_without_draws_from_shards_the_whole_run_equals_one_hosts(on_both, tmp_path, name, changes):
    """Rollouts are joined in order, and every host has all of a dataset or of an uneven replay."""
    succeeded(on_both(on_hosts.train, name, changes, tmp_path / "two"))
    alone = jaxwm.train(jaxwm.load_config(name, changes), tmp_path / "one")
    assert_close_runs(tmp_path / "two", alone)


def test_replay_is_dealt_out_again_when_the_number_of_hosts_changes(on_both, tmp_path):
    changes, before = PAIR | {"env.count": 4, "replay.capacity": 2000}, []
    for steps, count in ((44, 1), (92, 2), (132, 1)):
        changes["steps"] = steps
        if count == 1:
            jaxwm.train(jaxwm.load_config(Q_AGENT, changes), tmp_path)
        else:
            succeeded(on_both(on_hosts.train, Q_AGENT, changes, tmp_path))
        streams = helpers.stored_replay(tmp_path)
        assert [(~rows.is_first).sum() for rows in streams] == [steps // 4] * 4
        for old, new in zip(before, streams, strict=False):
            np.testing.assert_equal(
                new.observation["state"][: len(old.reward)], old.observation["state"]
            )
        before = streams


@pytest.mark.full
def test_damage_to_one_hosts_rows_sends_both_back_a_checkpoint(on_both, tmp_path):
    folder = tmp_path / "damaged"
    for each in (folder, tmp_path / "whole"):
        succeeded(on_both(on_hosts.train, Q_AGENT, PAIR, each))
    (folder / "replay" / max(Checkpoints(folder).all()[0].chunks()).file_name).write_text("cut")
    succeeded(on_both(on_hosts.train, Q_AGENT, PAIR, folder))
    assert any(folder.glob("checkpoints/damaged-*"))
    assert_same_run(folder, tmp_path / "whole")


@pytest.mark.full
def test_hosts_share_a_bucket(on_both, tmp_path):
    arguments = on_hosts.train, Q_AGENT, PAIR, "gs://lab/run"
    stopped = on_both(*arguments, [None, 40], tmp_path / "store")
    assert all(isinstance(result, jaxwm.Interrupted) for result in stopped)
    succeeded(on_both(*arguments, None, tmp_path / "store"))
    succeeded(on_both(on_hosts.train, Q_AGENT, PAIR, tmp_path / "local"))
    with bucket.serving(tmp_path / "store"):
        assert_same_run(files.as_path("gs://lab/run"), tmp_path / "local")


@pytest.mark.full
def test_hosts_divide_the_seeds(on_both, tmp_path):
    succeeded(on_both(on_hosts.train_seeds, Q_AGENT, PAIR, [0, 1, 2], tmp_path))
    for seed in range(3):
        alone = jaxwm.train(jaxwm.load_config(Q_AGENT, PAIR | {"seed": seed}), tmp_path / f"{seed}")
        assert_close_runs(tmp_path / f"seed{seed}", alone)


def test_mistakes_are_told_by_every_host_and_none_hangs(on_both, tmp_path):
    def messages(changes, folder):
        results = on_both(on_hosts.train, Q_AGENT, changes, folder)
        assert all(isinstance(result, jaxwm.UserError) for result in results), results
        return list(map(str, results))

    for message in messages([PAIR, PAIR | {"seed": 4}], tmp_path / "a"):
        assert "host 0 has 0 for seed, and host 1 has 4" in message
    first, second = messages(PAIR, [tmp_path / "b", tmp_path / "c"])
    assert first == f"host 1: {second}" and "not shared by all hosts" in second
    faulty = {"env.name": "tests.toys:DiscreteCounter", "env.options.fault": "raise"}
    changes = PAIR | faulty | {"env.count": 1, "env.options.at": 4}
    first, second = messages(changes, tmp_path / "d")
    assert second == f"host 0: {first}" and "gripper" in first
    assert Checkpoints(tmp_path / "d").all()[0].step == 3


def test_hosts_that_fail_at_once_agree_on_the_graver_error(on_both):
    results = on_both(on_hosts.fail, [jaxwm.Interrupted(15), jaxwm.RunError("disk full")])
    assert [(type(x), str(x)[-9:]) for x in results] == [(jaxwm.RunError, "disk full")] * 2


def test_a_dataset_is_dealt_to_every_host_or_refused(on_both, tmp_path):
    changes = QUIET | TWO | {"env.count": 4, "steps": 0, "updates": 4, "dataset.collect": "random"}
    enough, few = (changes | {"dataset.episodes": count} for count in (2, 1))
    results = succeeded(on_both(on_hosts.train, "sac:debug", enough, tmp_path / "two"))
    assert [result["rows"] for result in results] == [[21, 0]] * 2
    assert read_metrics(tmp_path / "two")[-1]["updates"] == 4
    for result in on_both(on_hosts.train, "sac:debug", few, tmp_path / "one"):
        assert isinstance(result, jaxwm.UserError) and "too small" in str(result)


def test_messages_of_any_length_arrive(on_both):
    for size in (0, 100, 10_000_000):
        values = [b"a" * size, "short"]
        assert on_both(on_hosts.gather, values) == [values, values]


LONG = PAIR | {"steps": 500, "eval_every": 250, "report.page": False, "env.options.pause": 0.004}


@contextlib.contextmanager
def training(folder):
    cluster = ["--coordinator", host.free_address(), "--hosts=2", "--workdir", folder]
    command = [sys.executable, "-m", "tests.host", "--config", Q_AGENT, *helpers.flags(LONG)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with contextlib.ExitStack() as stack:
        processes = []
        for index in range(2):
            process = subprocess.Popen([*command, *cluster, f"--host-index={index}"], **options)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


@pytest.mark.full
def test_real_signals_and_lost_hosts_end_both_and_the_run_resumes_exactly(on_both, tmp_path):
    folder = tmp_path / "run"
    for victim, number in ((1, signal.SIGTERM), (1, signal.SIGKILL), (0, signal.SIGKILL)):
        before = set(Checkpoints(folder).all())
        with training(folder) as processes:
            while not set(Checkpoints(folder).all()) - before:
                assert processes[0].poll() is None, processes[0].stdout.read()
                time.sleep(0.01)
            processes[victim].send_signal(number)
            outputs = [process.communicate(timeout=host.SECONDS)[0] for process in processes]
        statuses, told = [process.returncode for process in processes], outputs[1 - victim]
        if number == signal.SIGTERM:
            assert statuses == [143, 143] and "4 x cpu (cpu) on 2 hosts" in told
            assert "Saved at step" in told and "Saved" not in outputs[1]
        elif victim:
            assert statuses[0] == 1 and "contact with another host is lost" in told
        else:  # JAX may notice first that its coordinator has gone.
            assert statuses[1] != 0 and ("host is lost" in told or "Terminating process" in told)
    for each in (folder, tmp_path / "unbroken"):
        succeeded(on_both(on_hosts.train, Q_AGENT, LONG, each))
    assert_same_run(folder, tmp_path / "unbroken")


@pytest.mark.full
def test_hosts_divide_the_copies_of_a_jax_environment_and_resume(on_both, tmp_path):
    changes = {"env.name": "tests.jax_envs.toys:JaxWalk", "env.count": 4, "env.workers": False}
    changes |= helpers.QUIET
    results = on_both(on_hosts.train, "ppo:debug", changes, tmp_path / "whole")
    succeeded(results)
    assert [len(result["rows"]) for result in results] == [2, 2]
    alone = jaxwm.train(jaxwm.load_config("ppo:debug", changes), tmp_path / "alone")
    first, second = (helpers.stored_replay(x)[3].reward[:5] for x in (tmp_path / "whole", alone))
    np.testing.assert_allclose(first, second, atol=1e-5)
    stopped = on_both(on_hosts.train, "ppo:debug", changes, tmp_path / "parts", 4)
    assert all(isinstance(result, jaxwm.Interrupted) for result in stopped)
    succeeded(on_both(on_hosts.train, "ppo:debug", changes, tmp_path / "parts"))
    helpers.assert_same_run(tmp_path / "parts", tmp_path / "whole")
