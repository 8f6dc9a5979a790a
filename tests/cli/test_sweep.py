"""`jaxwm sweep`. Its submissions to Slurm are tested beside the launch scripts."""

import os
import shlex
import signal
import sys

import pytest

from jaxwm.cli import sweep
from jaxwm.errors import Interrupted, RunError
from jaxwm.main import main
from jaxwm.runs import status
from tests.helpers import Q_AGENT, QUIET, SMALL, flags

BRIEF = QUIET | {k: x for k, x in SMALL.items() if k != "env.name"} | {"report.page": False}


def dry_run(capsys, *arguments):
    assert main(["sweep", "--dry-run", *arguments]) == 0
    return [shlex.split(line)[4:] for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("gap", [",", "\n", "\r\n", "\t", " ,\n\n"])
def test_the_grid_has_every_combination_however_its_lists_are_separated(gap, capsys, tmp_path):
    lists = f"--configs={gap}sac:cpu{gap}td3:cpu", f"--tasks=dmc/a-b{gap}gym/C-v1{gap}"
    commands = dry_run(capsys, *lists, f"--seeds=4{gap}5", f"--workdir={tmp_path}")
    assert commands == [
        [
            *(f"--config={agent}:cpu", f"--config.env.name={task}", f"--config.seed={seed}"),
            f"--workdir={tmp_path}/{agent}-cpu-{task.replace('/', '-')}-seed{seed}",
        ]
        for seed in (4, 5)
        for task in ("dmc/a-b", "gym/C-v1")
        for agent in ("sac", "td3")
    ]


@pytest.mark.slow
def test_it_goes_on_after_a_failure_and_then_skips_what_is_finished(tmp_path, capsys):
    grid = [f"--configs={Q_AGENT}", "--seeds=0", f"--workdir={tmp_path}", *flags(BRIEF)]
    grid.append("--tasks=tests.toys:Echo,tests.toys:Bandit")
    assert main(["sweep", *grid]) == 1
    assert "1 of 2 runs failed" in capsys.readouterr().err
    (run,) = status.runs_in(tmp_path)
    assert status.read(run)[1:3] == ("finished", 120)

    (left,) = dry_run(capsys, *grid)
    assert "--config.env.name=tests.toys:Echo" in left
    assert len(dry_run(capsys, *grid, "--config.steps=200")) == 2
    assert main(["sweep", *grid, "--config.agent.discount=0.5"]) == 2
    assert "cannot resume" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--configs=sac:cpu,sca:cpu", "sca"),
        ("--configs=,", "expected a list"),
        ("--configs=sac:cpu --seeds=0-3", "whole numbers"),
        ("--configs=sac:cpu --seeds=1,1", "two runs would share"),
        ("--configs=sac:cpu,td3:cpu --config.name=same", "two runs would share"),
        ("--configs=sac:cpu --config.seed=3", "use --seeds"),
        ("--configs=sac:cpu --tasks=gym/A --config.env.name=gym/B", "use --tasks"),
        ("--configs=sac:cpu,planet:cpu --config.agent.discount=0.9", "agent.discount"),
        ("--configs=sac:cpu --slurm", "needs sbatch"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(
    arguments, message, capsys, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["sweep", *arguments.split(), f"--workdir={tmp_path}"]) == 2
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())


def cells(tmp_path, *programs):
    return [
        sweep.GridPoint(tmp_path, [sys.executable, "-c", program], None) for program in programs
    ]


def test_a_signal_reaches_the_run_and_ends_the_sweep_once_that_has_saved(tmp_path):
    saving = f"""
import os, pathlib, signal, sys, time
signal.signal(15, lambda *_: (time.sleep(0.2), pathlib.Path({str(tmp_path / "saved")!r}).touch(),
    sys.exit(143)))
time.sleep(0.2)
os.kill({os.getpid()}, 15)
time.sleep(60)
"""
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(Interrupted):
        sweep.run(cells(tmp_path, saving, f"open({str(tmp_path / 'next')!r}, 'w')"), None, False)
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_run_that_is_killed_counts_as_failed(tmp_path):
    with pytest.raises(RunError, match="1 of 2 runs failed"):
        sweep.run(cells(tmp_path, "import os; os.kill(os.getpid(), 9)", "pass"), None, False)
