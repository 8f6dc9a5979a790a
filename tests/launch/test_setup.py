"""launch/setup.sh, with a Python that only records what it is asked to install."""

import os
import shlex
import subprocess

import pytest

from tests.helpers import ROOT

# It goes on printing after a reader of its first line has gone.
TWO_GPUS = "echo 'GPU 0: H100 (UUID: GPU-a)'; sleep 0.05; echo 'GPU 1: H100 (UUID: GPU-b)'"
NO_LOCKS = "echo 'flock: 9: Function not implemented' >&2; exit 71"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Runs a script of launch/ beside these programs. Returns what pip got, and the messages."""
    monkeypatch.setenv("JAXWM_VENV", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.delenv("JAXWM_DEVICE", raising=False)
    (tmp_path / "bin").mkdir()
    python = f'[ "$2" != pip ] || echo "${{!#}}" >>"{tmp_path}/installs"'

    def run(programs, script="setup.sh", *arguments):
        for name, text in ({"python": python, "pip": "", "nvidia-smi": ""} | programs).items():
            (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{text}\n")
            (tmp_path / "bin" / name).chmod(0o755)
        command = [ROOT / "launch" / script, *arguments]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return (tmp_path / "installs").read_text().split(), result.stderr

    return run


@pytest.mark.parametrize(
    ("listing", "expected"),
    [
        (TWO_GPUS, ".[cuda]"),
        (f"{TWO_GPUS}; echo 'Unable to determine the device handle'; exit 15", ".[cuda]"),
        ("echo 'Failed to initialize NVML: GPU access blocked'; exit 255", "."),
    ],
    ids=["slow", "one has fallen off", "none"],
)
def test_cuda_is_installed_where_a_gpu_is_listed(install, listing, expected):
    assert install({"nvidia-smi": listing})[0] == [expected]


def driver(*gpus):
    return f'if [ "$1" = -L ]; then {TWO_GPUS}; else printf "%s\\n" {shlex.join(gpus)}; fi'


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (["580.105.08, 9.0", "580.105.08, 12.0"], ".[cuda13]"),
        (["575.57.08, 9.0"], ".[cuda]"),
        (["580.105.08, 9.0", "580.105.08, 7.0"], ".[cuda]"),
    ],
)
def test_the_driver_and_the_oldest_gpu_choose_the_cuda(install, gpus, expected):
    assert install({"nvidia-smi": driver(*gpus)})[0] == [expected]


def test_a_folder_never_gets_two_builds_of_cudnn(install, tmp_path):
    (tmp_path / "lib/python3.12/site-packages/jax_cuda12_plugin").mkdir(parents=True)
    programs = {"nvidia-smi": driver("580.105.08, 9.0")}
    assert install(programs)[0] == [".[cuda]"]
    with pytest.raises(AssertionError, match="would overwrite"):
        install(programs, "setup.sh", "bench")


def test_a_disk_without_locks_gets_a_warning(install):
    installs, said = install({"flock": NO_LOCKS})
    assert installs == ["."] and "cannot be locked" in said


def test_a_jobs_tasks_need_no_lock_to_install_once(install, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "2")
    srun = 'while [[ $1 = -* ]]; do shift; done; echo tasks >>"$JAXWM_VENV/installs"; "$@" & "$@"'
    programs = {"flock": NO_LOCKS, "srun": f"{srun}; wait"}
    assert install(programs, ROOT / "jaxwm/cli/slurm_job.sh", ROOT / "launch/train.sh")[0] == [
        ".",
        "tasks",
    ]
