"""The launch scripts, against stand-in programs that record their arguments."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest

from tests.helpers import ROOT

LAUNCH = ROOT / "launch"
AWKWARD = ["--config", "my configs/a.py:cpu", '--config.name=it\'s "$(touch ran)"; *', ""]
RECORDER = """
import json, os, sys
with open(os.environ["CALLS"], "a") as file:
    print(json.dumps([os.path.basename(sys.argv[0]), *sys.argv[1:]]), file=file)
sys.exit(json.loads(os.environ.get("STATUSES", "{}")).get(sys.argv[-1], 0))
"""
# It takes a while to save, as the real one does.
TRAINER = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.2), print("saved"), sys.exit({status})))
print("ready", flush=True)
time.sleep(60)
"""


@pytest.fixture
def calls(tmp_path, monkeypatch):
    for name in ("sbatch", "scontrol", "train"):
        (tmp_path / name).write_text(f"#!{sys.executable} -S{RECORDER}")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "calls").touch()
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.chdir(tmp_path)
    return lambda: list(map(json.loads, (tmp_path / "calls").read_text().splitlines()))


def launch(script, *arguments):
    return subprocess.run([LAUNCH / script, *arguments], capture_output=True, text=True)


def test_slurm_gets_every_argument_unchanged_and_a_dry_run_prints_the_same(calls):
    printed = launch("slurm.sh", "--time=5", "--dry-run", "--comment=a b", "--", *AWKWARD).stdout
    assert not calls()
    assert launch("slurm.sh", "--time=5", "--comment=a b", "--", *AWKWARD).returncode == 0
    (call,) = calls()
    scripts = [str(LAUNCH / "slurm_job.sh"), str(LAUNCH / "train.sh")]
    assert call[-8:] == ["--time=5", "--comment=a b", *scripts, *AWKWARD]
    assert "--requeue" in call and shlex.split(printed) == call


@pytest.mark.parametrize(
    ("number", "trainer", "job", "requeues"),
    [
        (signal.SIGUSR1, 143, 0, True),
        (signal.SIGUSR1, 0, 0, False),
        (signal.SIGUSR1, 1, 1, False),
        (signal.SIGTERM, 143, 143, False),
    ],
)
def test_a_job_waits_for_the_save_and_requeues_only_if_time_stopped_it(
    calls, number, trainer, job, requeues
):
    command = [LAUNCH / "slurm_job.sh", sys.executable, "-c", TRAINER.format(status=trainer)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        assert (process.wait(), process.stdout.read()) == (job, "saved\n")
    assert calls() == [["scontrol", "requeue", "7"]] * requeues


def test_a_job_that_ends_by_itself_passes_on_its_status(calls):
    assert launch("slurm_job.sh", "sh", "-c", "exit 2").returncode == 2 and not calls()


def test_a_sweep_runs_each_task_and_seed_and_goes_on_after_a_failure(calls, monkeypatch):
    monkeypatch.setenv("STATUSES", '{"--config.seed=4": 2}')
    arguments = "--tasks", "dmc/a, gym/B-v1,", "--seeds=4,5", "--", "train", *AWKWARD
    printed = launch("sweep.sh", "--dry-run", *arguments).stdout
    result = launch("sweep.sh", *arguments)
    expected = [
        ["train", *AWKWARD, f"--config.env.name={task}", f"--config.seed={seed}"]
        for task in ("dmc/a", "gym/B-v1")
        for seed in (4, 5)
    ]
    assert calls() == expected == list(map(shlex.split, printed.splitlines()))
    assert result.returncode == 1
    assert result.stderr == "failed: dmc/a seed 4\nfailed: gym/B-v1 seed 4\n"


def test_a_stopped_run_stops_the_sweep(calls, monkeypatch):
    monkeypatch.setenv("STATUSES", '{"--config.seed=1": 143}')
    assert launch("sweep.sh", "--", "train").returncode == 143
    assert calls() == [["train", "--config.seed=0"], ["train", "--config.seed=1"]]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("slurm.sh --config planet", "go after --"),
        ("sweep.sh --seeds 0,1", "goes after --"),
        ("sweep.sh --seeds -- train", "--seeds needs a list"),
        ("sweep.sh --seeds 0-3 -- train", "not 0-3"),
        ("sweep.sh --task a -- train", "unknown option --task"),
        ("sweep.sh -- train --workdir=a", "one folder"),
        ("sweep.sh -- train --config.seed 3", "use --seeds"),
        ("sweep.sh --tasks a -- train --config.env.name=b", "beside --tasks"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(calls, command, message):
    result = launch(*command.split())
    assert result.returncode == 2 and message in result.stderr and not calls()
