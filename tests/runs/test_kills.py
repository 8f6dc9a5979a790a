"""Real processes and real signals."""

import contextlib
import random
import resource
import signal
import subprocess
import time

import pytest

import jaxwm
from jaxwm.runs.checkpoints import Checkpoints
from tests.helpers import Q_AGENT, SMALL, assert_same_run, command, flags

pytestmark = pytest.mark.slow

LONG = SMALL | {
    "steps": 1200,
    "eval_every": 400,
    "report.page": False,
    "checkpoint_every": 50,
    "env.count": 2,
    "env.options.pause": 0.004,
}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return jaxwm.train(jaxwm.load_config(Q_AGENT, LONG), tmp_path_factory.mktemp("unbroken"))


@contextlib.contextmanager
def training(folder):
    arguments = command("--config", Q_AGENT, *flags(LONG), "--workdir", folder)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(arguments, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.001)


def wait_for_a_save(folder, process):
    before = set(Checkpoints(folder).all())
    wait_for(lambda: set(Checkpoints(folder).all()) - before, process)


def is_saving(folder):
    return any(not (path / "manifest.json").exists() for path in folder.glob("checkpoints/*"))


def finish(folder):
    with training(folder) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output
    return folder


def test_a_run_survives_signals_at_random_moments(unbroken, tmp_path):
    rng = random.Random(0)
    for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGINT):
        with training(tmp_path) as process:
            wait_for_a_save(tmp_path, process)
            time.sleep(rng.uniform(0, 0.4))
            process.send_signal(number)
            output = process.communicate()[0]
        assert "Traceback" not in output
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number
            assert f"Saved at step {Checkpoints(tmp_path).all()[0].step}." in output
    assert_same_run(finish(tmp_path), unbroken)


def test_a_run_survives_being_killed_in_the_middle_of_a_save(unbroken, tmp_path):
    with training(tmp_path) as process:
        wait_for_a_save(tmp_path, process)
        while True:
            wait_for(lambda: is_saving(tmp_path), process)
            process.send_signal(signal.SIGSTOP)
            time.sleep(0.1)
            if is_saving(tmp_path):
                break
            process.send_signal(signal.SIGCONT)
    assert is_saving(tmp_path)
    assert_same_run(finish(tmp_path), unbroken)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
@pytest.mark.full
def test_a_full_disk_ends_the_run_and_loses_no_checkpoint(unbroken, tmp_path):
    """A limit on the size of files stands in: first weights no longer fit, and then nothing."""
    for size, message in ((12_000, "File too large. Earlier checkpoints are"), (1, "error: ")):
        with training(tmp_path) as process:
            wait_for_a_save(tmp_path, process)
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, size))
            output = process.communicate()[0]
        assert process.returncode == 1 and message in output, output
        assert "Traceback" not in output
        assert Checkpoints(tmp_path).all()[0].arrays()
    assert_same_run(finish(tmp_path), unbroken)
