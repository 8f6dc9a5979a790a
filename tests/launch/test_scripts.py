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
"""
EXIT = 'sys.exit(json.loads(os.environ.get("STATUSES", "{}")).get(sys.argv[-1], 0))'
# It takes a while to save, as the real one does.
TRAINER = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.2), print("saved"), sys.exit({status})))
print("ready", flush=True)
time.sleep(60)
"""
# Like the real srun, it kills its tasks on SIGTERM and exits with their highest status.
SRUN = """
import signal, subprocess
command = sys.argv[[word.startswith("-") for word in sys.argv].index(False, 1) :]
tasks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
signal.signal(signal.SIGTERM, lambda *_: [task.kill() for task in tasks])
with open("tasks", "w") as file:
    print(*(task.pid for task in tasks), file=file)
print("".join({task.stdout.readline() for task in tasks}), end="", flush=True)
print("".join(task.stdout.read() for task in tasks), end="")
sys.exit(max(task.wait() % 256 for task in tasks))
"""
SCANCEL = """
for pid in open("tasks").read().split():
    os.kill(int(pid), 15)
"""


@pytest.fixture
def calls(tmp_path, monkeypatch):
    programs = {"sbatch": EXIT, "scontrol": EXIT, "train": EXIT, "srun": SRUN, "scancel": SCANCEL}
    for name, rest in programs.items():
        (tmp_path / name).write_text(f"#!{sys.executable} -S{RECORDER}{rest}")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "calls").touch()
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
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


@pytest.mark.parametrize(
    ("variables", "options"),
    [
        ("JOB_NUM_NODES=2", []),
        ("NTASKS_PER_NODE=2 CPUS_PER_TASK=8", ["--cpus-per-task=8"]),
        ("NTASKS=2 JOB_GPUS=0,1", ["--gpu-bind=none"]),
    ],
)
def test_several_tasks_train_together_under_srun(calls, monkeypatch, variables, options):
    for variable in variables.split():
        monkeypatch.setenv(*f"SLURM_{variable}".split("="))
    assert launch("slurm_job.sh", "train", *AWKWARD).returncode == 0
    task = ["train", *AWKWARD, "--distributed"]
    assert calls() == [["srun", "--kill-on-bad-exit=0", *options, *task], task, task]


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_every_task_saves_and_only_the_time_limit_requeues(calls, monkeypatch, is_cancelled):
    monkeypatch.setenv("SLURM_NTASKS", "2")
    command = [LAUNCH / "slurm_job.sh", sys.executable, "-c", TRAINER.format(status=143)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGTERM if is_cancelled else signal.SIGUSR1)
        if is_cancelled:
            subprocess.run(["scancel", "7"], check=True)
        assert (process.wait(), process.stdout.read()) == (143 * is_cancelled, "saved\n" * 2)
    requeued = [["scancel", "--signal=TERM", "7"], ["scontrol", "requeue", "7"]]
    assert calls()[1:] == ([["scancel", "7"]] if is_cancelled else requeued)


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


@pytest.mark.parametrize("gap", ["\n", "\r\n", "\t", " ,\n\n", "\f"])
def test_a_sweeps_lists_may_have_any_separators(calls, gap):
    lists = "--tasks", f"{gap}a{gap}b{gap}", f"--seeds=0{gap}1{gap}2"
    assert launch("sweep.sh", "--dry-run", *lists, "--", "train").stdout.splitlines() == [
        f"train --config.env.name={task} --config.seed={seed} " for task in "ab" for seed in "012"
    ]
    assert "needs a list" in launch("sweep.sh", "--tasks", gap, "--", "train").stderr


def test_a_command_with_seeds_of_its_own_runs_once_for_each_task(calls):
    assert launch("sweep.sh", "--tasks=a,b", "--", "train", "--seeds=0,1").returncode == 0
    assert calls() == [["train", "--seeds=0,1", f"--config.env.name={task}"] for task in "ab"]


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
        ("sweep.sh --seeds 0 -- train --seeds 1,2", "not to both"),
        ("sweep.sh -- train --workdir=a", "one folder"),
        ("sweep.sh -- train --config.seed 3", "use --seeds"),
        ("sweep.sh --tasks a -- train --config.env.name=b", "beside --tasks"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(calls, command, message):
    result = launch(*command.split())
    assert result.returncode == 2 and message in result.stderr and not calls()
