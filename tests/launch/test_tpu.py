"""launch/tpu.sh, against a stand-in gcloud whose hosts really run what they are sent."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the hosts run Linux")

SLICE = "--zone", "z", "--type", "v6e-16"
VM = "--zone=z", "--type=ct6e-standard-4t"
TRAINING = [
    *("--workdir", "gs://b/my run", "--config", "~/a  b.py", "", "--", "\\'é&\n!"),
    '--config.name=it\'s "$(touch ran)" `touch ran`; *',
]
# Nothing is installed. A venv is a folder of further copies of this program.
TOOL = """#!/bin/bash
case "${0##*/} $*" in
  "python -m jaxwm.main train"*)
    trap 'sleep 0.1; echo saved; exit 143' TERM
    printf '%s\\0' "$PWD" "${@:4}" >~/arguments
    echo training
    mkfifo ~/idle$$ && exec 3<>~/idle$$
    for _ in {1..3000}; do [ -e ~/finish ] && exit "$(<~/finish)"; read -rt 0.02 -u 3; done
    ;;
  "python3 -m venv"* | "uv venv"*)
    mkdir -p "${!#}/bin"
    for name in python pip uv; do cp "$0" "${!#}/bin/$name"; done
    ;;
  dpkg*) grep -qs "apt-get install" ~/tools; exit ;;
esac
echo "${0##*/} $*" >>~/tools
"""


class Cloud:
    def __init__(self, folder):
        self.folder, self.clone = folder, folder / "my clone"

    def __call__(self, *arguments, status=0):
        command = [self.clone / "launch/tpu.sh", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, timeout=30)
        assert result.returncode == status, result.stderr
        return result

    @property
    def hosts(self):
        return sorted(self.folder.glob("host*"))

    def calls(self):
        """Those since the last look."""
        calls = (self.folder / "calls").read_text().split("\0END\0")[:-1]
        (self.folder / "calls").write_text("")
        return [call.split("\0") for call in calls]

    def changes(self):
        return [call[2:] for call in self.calls() if {"create", "delete", "start"} & set(call)]

    def finish(self, status=0):
        """Ends the run, and returns the arguments that each host trained with."""
        for host in self.hosts:
            (host / "next").write_text(str(status))
            (host / "next").rename(host / "finish")
        assert self("follow", "box", status=status).stdout.endswith("training\n")
        found = [(host / "arguments").read_text().split("\0")[:-1] for host in self.hosts]
        assert [words[0] for words in found] == [str(host / "jaxwm") for host in self.hosts]
        return [words[1:] for words in found]

    def preempt(self, states):
        (self.folder / "states").write_text(states)
        for host in self.hosts:
            shutil.rmtree(host)


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    cloud, programs = Cloud(tmp_path), tmp_path / "bin"
    programs.mkdir()
    texts = dict.fromkeys(["sudo", "dpkg", "python3"], TOOL) | {
        "gcloud": Path(__file__).with_name("gcloud.sh").read_text(),
        "sleep": f"#!/bin/sh\nexec {shutil.which('sleep')} 0.02",
    }
    for name in ("ssh-add", "ssh-keygen"):
        texts[name] = Path(__file__).with_name("ssh.sh").read_text()
    for name, text in texts.items():
        (programs / name).write_text(text)
        (programs / name).chmod(0o755)
    shutil.copytree(ROOT / "launch", cloud.clone / "launch")
    for name in ("pyproject.toml", "constraints.txt"):
        (cloud.clone / name).touch()
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    subprocess.run(["git", "init", "--quiet", cloud.clone], check=True)
    subprocess.run(["git", "-C", cloud.clone, "add", "."], check=True)
    for name in ("calls", "states"):
        (tmp_path / name).touch()
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CLOUD", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    yield cloud
    for host in cloud.hosts:
        (host / "finish").write_text("0")


@pytest.mark.parametrize(
    ("options", "preempted", "trained", "create", "delete"),
    [
        (
            SLICE,
            "SUSPENDING SUSPENDED",
            [["--distributed", *TRAINING]] * 2,
            "tpus queued-resources create box --zone=z --node-id=box --accelerator-type=v6e-16"
            " --runtime-version=v2-alpha-tpuv6e --spot",
            "tpus queued-resources delete box --zone=z --force --quiet",
        ),
        (
            VM,
            "",
            [TRAINING],
            "instances create box --zone=z --machine-type=ct6e-standard-4t"
            " --image-project=ubuntu-os-accelerator-images"
            " --image-family=ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e --boot-disk-size=200GB"
            " --maintenance-policy=TERMINATE --scopes=cloud-platform --provisioning-model=SPOT"
            " --instance-termination-action=DELETE",
            "instances delete box --zone=z --quiet",
        ),
    ],
    ids=["queued", "compute"],
)
def test_a_run_gets_the_same_arguments_before_and_after_preemption(
    cloud, options, preempted, trained, create, delete
):
    create = [*create.split(), "--description=a b", "--project=p"]
    delete = [*delete.split(), "--project=p"]
    created = cloud(*options, "--spot", "--project=p", "create", "box", "--", "--description=a b")
    assert "Waiting" in created.stderr and cloud.changes() == [create]
    cloud("setup", "box", "--", "wandb")
    cloud("run", "box", "--", *TRAINING)
    assert cloud.finish() == trained
    assert all(call[-1] == "--project=p" for call in cloud.calls())

    cloud.preempt(preempted)
    cloud("resume", "box")
    assert cloud.changes() == [delete] * bool(preempted) + [create]
    assert cloud.finish(status=3) == trained
    for host in cloud.hosts:
        tools = (host / "tools").read_text()
        assert all(part in tools for part in ("libgl1-mesa-dri", "--python 3.12", ".[wandb,tpu]"))

    cloud("delete", "box")
    assert cloud.changes() == [delete]
    assert "new to this computer" in cloud("follow", "box", status=2).stderr


def test_setup_mirrors_the_working_tree_and_installs_once(cloud):
    for name in ("tracked", "deleted", "secret"):
        (cloud.clone / name).touch()
    (cloud.clone / ".gitignore").write_text("secret")
    subprocess.run(["git", "-C", cloud.clone, "add", "."], check=True)
    cloud(*SLICE, "create", "box")
    assert "run setup first" in cloud("run", "box", "--", *TRAINING, status=2).stderr
    cloud("setup", "box")
    installed = [(host / "tools").read_text() for host in cloud.hosts]
    (cloud.clone / "deleted").unlink()
    for name, mode in {"-new file.py": 0o644, ".env": 0o644, "keys.py": 0o600}.items():
        (cloud.clone / name).touch(mode)
    assert "git add it: .env" in cloud("setup", "box").stderr
    expected = {path.name for path in cloud.clone.iterdir()} - {".git", "secret", ".env", "keys.py"}
    assert [set(os.listdir(host / "jaxwm")) for host in cloud.hosts] == [expected] * 2
    assert [(host / "tools").read_text() for host in cloud.hosts] == installed
    assert "nothing has run" in cloud("follow", "box", status=2).stderr


def test_a_live_run_is_left_alone_until_it_is_stopped(cloud):
    cloud(*SLICE, "resume", "box", "--", *TRAINING)
    command = [cloud.clone / "launch/tpu.sh", "follow", "box"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        lines = (line for line in follower.stdout if not line.startswith("Started"))
        assert [next(lines), next(lines)] == ["training\n"] * 2
        cloud.calls()
        for arguments in (["run", "box", "--", "--workdir=gs://b/other"], ["resume", "box"]):
            assert "already training" in cloud(*arguments, status=2).stderr
        assert cloud("stop", "box").stderr.count("ended with status 143") == 2
        assert (list(lines), follower.wait()) == (["saved\n"] * 2, 143)
    cloud("resume", "box")
    assert not cloud.changes()
    assert cloud.finish() == [["--distributed", *TRAINING]] * 2


def test_a_restarted_vm_is_not_taken_for_a_finished_or_live_run(cloud):
    cloud(*VM, "resume", "box", "--", *TRAINING)
    cloud.finish()
    (cloud.hosts[0] / ".jaxwm/status").unlink()
    assert "cut off" in cloud("follow", "box", status=1).stderr
    (cloud.folder / "states").write_text("TERMINATED")
    assert "box is TERMINATED" in cloud("setup", "box", status=1).stderr
    cloud.calls()
    cloud("resume", "box", "--", "--workdir=gs://b/new")
    assert cloud.changes() == [["instances", "start", "box", "--zone=z"]]
    assert cloud.finish() == [["--workdir=gs://b/new"]]


@pytest.mark.parametrize("has_key", [False, True])
def test_gclouds_key_joins_the_agents_others_before_a_pod_is_billed(cloud, monkeypatch, has_key):
    agent, key = cloud.folder / "agent", cloud.folder / ".ssh/google_compute_engine"
    agent.write_text("256 SHA256:other user@home (ED25519)\n")
    if has_key:
        key.parent.mkdir()
        key.write_text("SHA256:old")
    monkeypatch.setenv("FAILING", "passphrase")
    assert f"run ssh-add {key}" in cloud(*SLICE, "create", "box", status=2).stderr
    assert not cloud.calls()
    monkeypatch.delenv("FAILING")
    cloud(*SLICE, "create", "box")
    cloud("setup", "box")
    held = [line.split()[1] for line in agent.read_text().splitlines()]
    assert held == ["SHA256:other", "SHA256:old" if has_key else "SHA256:made"]


def test_a_failed_call_is_not_taken_for_a_missing_tpu(cloud, monkeypatch):
    monkeypatch.setenv("FAILING", "create")
    cloud(*SLICE, "create", "box", status=1)
    monkeypatch.setenv("FAILING", "list")
    cloud(*SLICE, "--image=mine", "create", "box", status=1)
    assert "--runtime-version=mine" in cloud.changes()[-1]
    cloud("resume", "box", "--", *TRAINING, status=1)
    cloud("delete", "box", status=1)
    assert not cloud.changes()
    assert "already created" in cloud(*VM, "create", "box", status=2).stderr
    assert "leave them out" in cloud("--zone=y", "delete", "box", status=2).stderr


@pytest.mark.parametrize("options", [SLICE, VM])
def test_a_dry_run_prints_the_calls_and_changes_nothing(cloud, options):
    def shapes(calls):
        """Without the archive's temporary folder, or the repeats of waiting."""
        calls = [[word.rpartition("/jaxwm.tar")[2] for word in call] for call in calls]
        return [call for call, last in zip(calls, [None, *calls], strict=False) if call != last]

    training = "--", "--workdir", "gs://b/it's a run"
    for command in ("create", "setup", "run", "stop", "follow", "resume", "delete"):
        arguments = *options, command, "box", *(training if command in ("run", "resume") else ())
        if command == "resume":
            cloud.preempt("SUSPENDED" if options == SLICE else "")
        printed = cloud("--dry-run", *arguments).stdout
        assert not cloud.calls() and not list(cloud.folder.glob("state/**/box"))
        cloud(*arguments, status=143 * (command == "follow"))
        assert shapes(cloud.calls()) == shapes(map(shlex.split, printed.splitlines()))
        if command == "resume":
            cloud.finish()
            cloud.calls()
        shutil.rmtree(cloud.folder / "state", ignore_errors=True)


def test_a_mistake_is_refused_before_gcloud_is_called(cloud):
    known = " ".join(SLICE)
    for arguments, message in {
        "create": "a command and a name",
        "make box": "unknown command make",
        "create box --zone z": "needs --zone and --type",
        "create box --zone --type v4-8": "--zone needs a value",
        "create box --zone z --type v6e": "unknown type v6e",
        f"{known} create ../box": "not ../box",
        f"{known} run box --config planet": "go after --",
        f"{known} run box -- --config planet": "--workdir gs://",
        f"{known} run box -- --workdir=gs://b/a --workdir runs/a": "--workdir gs://",
        f"{known} resume box": "--workdir gs://",
        f"{known} --spot setup box": "would do nothing",
        f"{known} delete box -- now": "nothing after --",
    }.items():
        assert message in cloud(*arguments.split(), status=2).stderr
    assert not cloud.calls()
