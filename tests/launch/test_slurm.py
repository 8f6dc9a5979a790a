"""Each task's share of a node: its GPUs and its memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import pytest
from jax._src.clusters import ClusterEnv

import jaxwm
from jaxwm import machine
from jaxwm.agents.base import phases
from jaxwm.data import rows
from jaxwm.parallel import hosts
from jaxwm.parallel.devices import Devices
from jaxwm.training import memory
from tests.helpers import ROOT, make_spec

GIB = 2**30
FOUR_GPUS = "JOB_ID=7 JOB_GPUS=0,1,2,3 GPUS_ON_NODE=4"
# What sbatch exports for these options on nodes of four GPUs, and the GPUs of a node's tasks.
JOBS = {
    "--ntasks=4 --gpus-per-task=1": (
        "JOB_NUM_NODES=1 NTASKS=4 TRES_PER_TASK=gres/gpu=1 TRES_BIND=gres/gpu:per_task:1",
        [[0], [1], [2], [3]],
    ),
    "--nodes=2 --ntasks=4 --gpus-per-task=2": (
        "JOB_NUM_NODES=2 NTASKS=4 TRES_PER_TASK=gres/gpu=2 TRES_BIND=gres/gpu:per_task:2",
        [[0, 1], [2, 3]] * 2,
    ),
    "--gpus=4 --ntasks-per-gpu=1": (
        "JOB_NUM_NODES=1 GPUS=4 NTASKS_PER_GPU=1",
        [[0], [1], [2], [3]],
    ),
    "--nodes=2 --gpus-per-node=4": ("JOB_NUM_NODES=2 GPUS_PER_NODE=4", [[0, 1, 2, 3]] * 2),
    "--nodes=2 --gpus-per-node=4 --ntasks-per-node=4": (
        "JOB_NUM_NODES=2 GPUS_PER_NODE=4 NTASKS=8 NTASKS_PER_NODE=4",
        [[0], [1], [2], [3]] * 2,
    ),
}


@pytest.fixture(autouse=True)
def outside_a_job(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM", "OMPI_", "CUDA_VISIBLE", "JAX_LOCAL")):
            monkeypatch.delenv(name)


def gpus_taken(task, monkeypatch):
    """Those that JAX keeps, after its own detection has filled in what `join` leaves open."""
    given = task.pop("GIVEN")
    for name, value in task.items():
        monkeypatch.setenv(name, str(value))
    with (
        mock.patch.object(jax.distributed, "initialize") as start,
        mock.patch.object(jax, "config"),
    ):
        hosts.join()
    asked = start.call_args.kwargs.get("local_device_ids")
    *_, kept = ClusterEnv.auto_detect_unset_distributed_params(*[None] * 3, asked, "slurm", 1)
    return [given[place] for place in kept]


@pytest.mark.parametrize("options", JOBS)
@pytest.mark.parametrize(
    "launcher", [ROOT / "jaxwm/cli/slurm_job.sh", "srun"], ids=["ours", "srun"]
)
def test_the_tasks_use_every_gpu_once(options, launcher, tmp_path, monkeypatch):
    variables, expected = JOBS[options]
    for variable in f"{FOUR_GPUS} {variables}".split():
        monkeypatch.setenv(*f"SLURM_{variable}".split("=", 1))
    script = Path(__file__).with_name("srun.py").read_text()
    (tmp_path / "srun").write_text(f"#!{sys.executable} -S\n{script}")
    (tmp_path / "srun").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    tasks = list(map(json.loads, subprocess.check_output([launcher, "true"]).splitlines()))
    if launcher != "srun":
        assert all(task["GIVEN"] == [0, 1, 2, 3] for task in tasks), "NCCL reaches them all"
    assert [gpus_taken(task, monkeypatch) for task in tasks] == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", []),
        ("CUDA_VISIBLE_DEVICES=5,7", [0, 1]),
        ("CUDA_VISIBLE_DEVICES=0,1,2,3 JAX_LOCAL_DEVICE_IDS=3,1", [3, 1]),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=2", [2]),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=2 CUDA_VISIBLE_DEVICES=2", [0]),
        ("SLURM_STEP_TASKS_PER_NODE=3 SLURM_LOCALID=2 SLURM_GPUS_ON_NODE=4", [2]),
        (
            "SLURM_STEP_TASKS_PER_NODE=4 SLURM_LOCALID=3 CUDA_VISIBLE_DEVICES=2,3 "
            "SLURMD_TRES_BIND=gres/gpu:verbose,closest",
            [1],
        ),
    ],
)
def test_a_tasks_gpus_under_other_launchers(variables, expected, monkeypatch):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert machine.own_gpus() == expected


def test_hosts_with_unequal_devices_each_use_as_many():
    devices = [SimpleNamespace(process_index=x, id=i) for i, x in enumerate([1, 0, 0, 0, 1])]
    assert [device.id for device in hosts.equal_shares(devices)] == [1, 2, 0, 4]


def check_memory(monkeypatch, gibibytes, steps=4_000_000):
    """The check of `planet:accelerator`, whose full replay takes 11.5 GiB."""
    monkeypatch.setattr(machine, "_shared_limit", lambda _: int(gibibytes * GIB))
    config, spec = (
        jaxwm.load_config("planet:accelerator", {"steps": steps}),
        make_spec((64, 64, 3), 6),
    )
    schedule = phases(config.agent.build(spec), config.budget())
    memory.replay_capacity(config, schedule, rows.layout(spec), Devices())


def test_the_memory_check_counts_the_workers_and_the_nodes_other_tasks(monkeypatch):
    with pytest.raises(jaxwm.UserError, match=r"11\.5 GiB.*its workers 2\.6 GiB"):
        check_memory(monkeypatch, 14)
    check_memory(monkeypatch, 14, steps=1_000_000)
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "4(x2),1")
    monkeypatch.setenv("SLURM_NODEID", "1")
    with pytest.raises(jaxwm.UserError, match=r"the memory limit is 4\.0 GiB"):
        check_memory(monkeypatch, 16)
    monkeypatch.setenv("SLURM_NODEID", "2")
    check_memory(monkeypatch, 16)


def test_the_documented_jobs_ask_for_enough(monkeypatch):
    text = (ROOT / "docs/clusters.md").read_text().replace("\\\n", "")
    commands = re.findall(r"launch/slurm\.sh (.*) -- --config planet:accelerator", text)
    assert len(commands) >= 2
    config = jaxwm.load_config("planet:accelerator")
    for command in commands:
        options = dict(word.split("=") for word in command.split())
        assert int(options["--cpus-per-task"]) > max(config.env.count, config.evaluation.envs)
        check_memory(monkeypatch, int(options["--mem"].removesuffix("G")))
