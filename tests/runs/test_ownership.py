"""jaxwm deletes or replaces only what it wrote, and says when a run's code has changed."""

import errno
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import jaxwm
from jaxwm import RunError, UserError, files
from jaxwm.inference import exporting
from jaxwm.main import main
from jaxwm.reporting.metrics import read_metrics
from jaxwm.runs import checkpoints, provenance, run_folder
from jaxwm.runs.checkpoints import Checkpoint, Checkpoints
from jaxwm.runs.weights import read_weights
from tests.helpers import Q_AGENT, SMALL, run_command, small, snapshot

pytestmark = pytest.mark.usefixtures("without_pages")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return jaxwm.train(small(), tmp_path_factory.mktemp("finished"))


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_a_run_is_not_trained_into_an_export(finished, tmp_path):
    exporting.export(finished, out := tmp_path / "policy")
    before = snapshot(out)
    with pytest.raises(UserError, match=r"holds something else, such as policy\.json"):
        jaxwm.train(small(warm_start__path=out), out)
    assert snapshot(out) == before


def test_a_users_files_in_a_run_outlive_every_clearing_up(run):
    oldest = Checkpoints(run).all()[-1].path.relative_to(run)
    names = [
        "replay/my_demos.npz", "checkpoints/2025-01/notes.txt", "checkpoints/best.txt",
        f"{oldest}/notes.txt", "videos/2025/talk.mp4", "videos/0000000060/talk.mp4",
        "videos/0000009999/talk.mp4", "code/mine.py", "events.txt",
    ]  # fmt: skip
    for name in names:
        files.write_bytes(run / name, b"mine")
    jaxwm.train(small(steps=300, keep_checkpoints=1, report__keep=1), run)
    assert [name for name in names if (run / name).read_bytes() != b"mine"] == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-20],
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\n\n", 1),
    ],
    ids=["cut", "crlf", "bom", "blank line"],
)
def test_metrics_that_were_cut_or_saved_again_go_on_in_whole_lines(run, damage, capsys):
    path, before = run / "metrics.jsonl", read_metrics(run)
    path.write_bytes(damaged := damage(path.read_bytes()))
    jaxwm.train(small(steps=140), run)
    assert "metrics.jsonl has been cut or rewritten" in capsys.readouterr().err
    rows = [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    whole = len(before) - (not damaged.endswith(b"\n"))
    assert rows[:whole] == before[:whole] and rows[-1]["env_steps"] == 140
    assert (run / "damaged-metrics.jsonl").read_bytes() == damaged


def test_a_reader_gets_the_newest_checkpoint_although_the_run_deletes_the_one_it_chose(run, capsys):
    live, read = Checkpoints(run), Checkpoint.arrays
    arrays, manifest = live.all()[0].arrays(), live.all()[0].manifest() | {"eval_return": None}
    steps = [130, 140]

    def overtaken(checkpoint):
        if steps:
            live.save(steps.pop(0), arrays, manifest)
            (checkpoint.path / "manifest.json").unlink()
            live.remove_debris()
        return read(checkpoint)

    with mock.patch.object(Checkpoint, "arrays", overtaken):
        assert read_weights(run).step == 140
    assert not capsys.readouterr().err


def test_an_export_that_failed_leaves_nothing_and_can_be_repeated(finished, tmp_path):
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch.object(run_folder, "described", side_effect=full):
        assert main(["export", str(finished), str(tmp_path / "policy")]) == 1
    assert not any(tmp_path.iterdir())
    assert main(["export", str(finished), str(tmp_path / "policy")]) == 0
    assert read_weights(tmp_path / "policy").step == 120


def test_an_edited_agent_is_told_on_loading_and_on_resuming(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    source = Path(shutil.copy(Q_AGENT, "edited_agent.py"))
    original = source.read_bytes()
    run = jaxwm.train(jaxwm.load_config(source, SMALL), "run")
    exporting.export(run, Path("policy"))
    source.write_bytes(original.replace(b"\n", b"\r\n"))
    jaxwm.load_policy("policy")
    assert "differs" not in capsys.readouterr().err

    source.write_bytes(edited := original.replace(b"nn.relu", b"nn.tanh"))
    for folder in ("policy", "run"):
        jaxwm.load_policy(folder)
        assert "code differs from that which trained" in capsys.readouterr().err
    jaxwm.train(jaxwm.load_config(source, SMALL | {"steps": 130}), run)
    assert "edited_agent.py was edited" in capsys.readouterr().err
    assert {path.read_bytes() for path in run.glob("code/*")} == {original, edited}


def test_resuming_under_another_jax_warns_and_records_both(run, capsys):
    before = provenance.versions()
    with mock.patch.object(provenance, "versions", lambda: before | {"jax": "99.0"}):
        jaxwm.train(small(steps=130), run)
    assert f"jax went from {before['jax']} to 99.0" in capsys.readouterr().err
    stored = files.read_json(run / "config.json")
    assert stored["versions"]["jax"] == "99.0"
    assert [(x["until_step"], x["versions"]) for x in stored["earlier"]] == [(120, before)]


def test_another_path_to_the_same_place_is_no_change_but_another_place_is(run, monkeypatch):
    monkeypatch.chdir(run.parent)
    os.symlink(run, "link")
    jaxwm.train(small(warm_start__path="run", steps=30), "second")
    for steps, spelling in enumerate(["./run/", run, "link"], 31):
        jaxwm.train(small(warm_start__path=spelling, steps=steps), "second")
    with pytest.raises(UserError, match=r"warm_start\.path was"):
        jaxwm.train(small(warm_start__path=shutil.copytree(run, "copy"), steps=40), "second")


def test_names_that_a_folder_would_spell_alike_get_two(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["lr=1e+3", "lr 1e-3", "lr-1e-3", "é" * 200, "é" * 201]
    folders = [run_folder.default_folder(small(name=name)) for name in names]
    assert len(set(folders)) == len(names)
    for folder in folders:
        folder.mkdir(parents=True)
    assert [run_folder.default_folder(small(name=name)) for name in names] == folders


def test_a_run_that_the_first_release_named_keeps_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old = Path("runs/lr-1e-3-tests.toys-Bandit-seed0")
    files.write_json(old / "config.json", small(name="lr=1e+3").to_json())
    assert run_folder.default_folder(small(name="lr=1e+3")) == old
    assert run_folder.default_folder(small(name="lr 1e-3")) != old


def test_without_flock_a_killed_jobs_successor_resumes_and_an_older_writer_stops(run, finished):
    require_newest = run_folder.take_over(run)
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "Function not implemented")):
        jaxwm.train(small(steps=140), run)
    assert read_weights(run).step == 140
    with pytest.raises(RunError, match="has taken over"):
        require_newest()


@pytest.mark.slow
def test_the_process_that_saves_for_a_host_outlives_a_term(tmp_path):
    class Signalling:
        """Has the process that unpickles it signalled, as a scheduler would."""

        def __reduce__(self):
            code = "__import__('signal').raise_signal(15) or __import__('numpy').arange(3)"
            return eval, (code,)

    checkpoints._write_in_child(tmp_path / "arrays", {"0": Signalling()})
    with checkpoints._checkpointer() as orbax:
        np.testing.assert_equal(orbax.restore(tmp_path / "arrays")["0"], [0, 1, 2])


@pytest.mark.slow
def test_export_and_evaluate_work_while_another_process_holds_the_accelerator(run, tmp_path):
    """No TPU can be had here, which JAX reports as it does for one that is taken."""
    taken = os.environ | {"JAX_PLATFORMS": "taken,cpu"}
    assert not run_command("export", run, tmp_path / "policy", env=taken).stderr
    result = run_command("evaluate", run, "--json", env=taken)
    assert "Using the CPU" in result.stderr
    assert json.loads(result.stdout)["mean_return"] == read_metrics(run)[-1]["eval/return"]
