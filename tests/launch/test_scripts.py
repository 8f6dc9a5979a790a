"""The launch scripts, against stand-in programs that record their arguments."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest

from jaxwm.main import main
from tests.helpers import ROOT

LAUNCH = ROOT / "launch"
SLURM_JOB = ROOT / "jaxwm/cli/slurm_job.sh"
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
    scripts = [str(SLURM_JOB), str(LAUNCH / "train.sh")]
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
    command = [SLURM_JOB, sys.executable, "-c", TRAINER.format(status=trainer)]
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
    assert launch(SLURM_JOB, "train", *AWKWARD).returncode == 0
    task = ["train", *AWKWARD, "--distributed"]
    assert calls() == [["srun", "--kill-on-bad-exit=0", *options, *task], task, task]


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_every_task_saves_and_only_the_time_limit_requeues(calls, monkeypatch, is_cancelled):
    monkeypatch.setenv("SLURM_NTASKS", "2")
    command = [SLURM_JOB, sys.executable, "-c", TRAINER.format(status=143)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGTERM if is_cancelled else signal.SIGUSR1)
        if is_cancelled:
            subprocess.run(["scancel", "7"], check=True)
        assert (process.wait(), process.stdout.read()) == (143 * is_cancelled, "saved\n" * 2)
    requeued = [["scancel", "--signal=TERM", "7"], ["scontrol", "requeue", "7"]]
    assert calls()[1:] == ([["scancel", "7"]] if is_cancelled else requeued)


def test_a_job_that_ends_by_itself_passes_on_its_status(calls):
    assert launch(SLURM_JOB, "sh", "-c", "exit 2").returncode == 2 and not calls()


def test_slurm_says_where_the_arguments_go(calls):
    result = launch("slurm.sh", "--config", "planet")
    assert result.returncode == 2 and "go after --" in result.stderr and not calls()


def test_a_sweep_submits_each_run_under_a_name_of_its_own(calls, tmp_path):
    grid = ["sweep", "--configs=sac:debug,td3:debug", "--seeds=4"]
    assert main([*grid, "--slurm=--time=5 --comment='a b'"]) == 0
    first, second = calls()
    assert first[1] != second[1] and {"--dependency=singleton", "--requeue"} < set(first)
    assert first[first.index("--time=5") :] == [
        *("--time=5", "--comment=a b", str(SLURM_JOB), sys.executable, "-m", "jaxwm", "train"),
        *("--config=sac:debug", "--config.seed=4"),
        f"--workdir={tmp_path}/runs/sac-debug-gym-Pendulum-v1-seed4",
    ]
