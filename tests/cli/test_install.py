"""jaxwm, installed outside the clone. Its dependencies are those of the test environment."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.helpers import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def wheel(source):
    subprocess.run([*PIP, "wheel", *OFFLINE, "."], cwd=source, check=True)
    return next(source.glob("*.whl"))


def git_url(source):
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Test"]):
        subprocess.run(["git", *arguments], cwd=source, check=True)
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("package", [wheel, pytest.param(git_url, marks=pytest.mark.akin)])
def test_the_debug_preset_trains(tmp_path, package):
    source, target = tmp_path / "source", tmp_path / "installed"
    for name in ("jaxwm", "configs"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    subprocess.run([*PIP, "install", *OFFLINE, "--target", target, package(source)], check=True)
    shutil.rmtree(source)
    # -S skips the .pth file through which an editable install would reach the clone.
    paths = os.pathsep.join([str(target), sysconfig.get_path("purelib")])
    program = [sys.executable, "-S", target / "bin/jaxwm"]
    place = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": paths}}
    listing = subprocess.check_output([*program, "config", "planet:debug"], text=True, **place)
    assert re.search(r"^agent\.planner\.horizon=4 +\w", listing, re.MULTILINE)
    subprocess.run([*program, "train", "--config", "planet:debug"], check=True, **place)
    assert (tmp_path / "runs/planet-debug-dmc-cartpole-swingup-seed0/report.html").exists()
