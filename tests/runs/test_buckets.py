"""Run folders in a store that has no append and no rename."""

import contextlib
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import jaxwm
from jaxwm import files
from jaxwm.main import main
from jaxwm.reporting.metrics import read_metrics
from jaxwm.runs.checkpoints import Checkpoints
from tests import bucket
from tests.helpers import QUIET, assert_same_run, small, stopping_at

RUN = "gs://lab/my run"


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    with bucket.serving(tmp_path / "store") as store:
        yield store
    assert not any(Path().iterdir()), "a bucket's path was taken for a local one"


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return jaxwm.train(small(), tmp_path_factory.mktemp("local"))


@pytest.mark.slow
def test_a_run_has_the_same_files_as_on_disk_and_every_command_reads_them(store, tmp_path, capsys):
    config = jaxwm.load_config("planet:debug", {"report.keep": 1, "report.videos": 1})
    with stopping_at(70), pytest.raises(jaxwm.Interrupted):
        jaxwm.train(config, RUN)
    assert main(["--config=planet:debug", "--config.report.keep=1", "--workdir", RUN]) == 0
    names = {name.removeprefix("lab/my run/") for name in store.names()}
    assert {"report.html", "metrics.jsonl", "videos/0000000480/evaluation.mp4"} <= names
    assert {name.split("/")[1] for name in names if name.startswith("videos/")} == {"0000000480"}
    assert any(name.startswith("events.") for name in names)
    assert b"data:video/mp4" in files.as_path(f"{RUN}/report.html").read_bytes()

    capsys.readouterr()
    assert main(["evaluate", RUN, "--json", "--video"]) == 0
    last = read_metrics(files.as_path(RUN))[-1]
    assert json.loads(capsys.readouterr().out)["mean_return"] == last["eval/return"]
    assert "lab/my run/evaluations/480-0/episode-001.mp4" in store.names()
    assert main(["evaluate", RUN, "--record", "gs://lab/data"]) == 0
    assert main(["dataset", "info", "gs://lab/data"]) == main(["dataset", "info", RUN]) == 0
    assert main(["plot", RUN, "--out", str(tmp_path / "curve.png")]) == 0
    assert main(["export", RUN, "gs://lab/policy"]) == 0
    policies = jaxwm.load_policy("gs://lab/policy"), jaxwm.load_policy(RUN)
    frame = np.zeros((32, 32, 3), np.uint8)
    np.testing.assert_equal(*(policy.act(frame, policy.initial_state())[0] for policy in policies))


@pytest.mark.usefixtures("without_pages")
class TestResuming:
    def test_a_stop_and_a_crash_lose_nothing(self, local, store):
        with stopping_at(50), pytest.raises(jaxwm.Interrupted):
            jaxwm.train(small(), RUN)
        with failing("wb", "manifest.json"), pytest.raises(jaxwm.RunError, match="are intact"):
            jaxwm.train(small(), RUN)
        assert_same_run(jaxwm.train(small(), RUN), local)
        stored = {name.rpartition("/")[2] for name in store.names() if "/replay/" in name}
        kept = Checkpoints(files.as_path(RUN)).all()
        assert stored == {chunk.file_name for checkpoint in kept for chunk in checkpoint.chunks()}

    def test_a_read_that_fails_is_never_taken_for_damage(self, local, store):
        with stopping_at(50), pytest.raises(jaxwm.Interrupted):
            jaxwm.train(small(), RUN)
        before = store.names()
        for name in ("manifest.json", ".npz", "arrays/"):
            with failing("rb", name), pytest.raises(jaxwm.RunError, match="cannot reach"):
                jaxwm.train(small(), RUN)
        with failing("rb", "manifest.json"), pytest.raises(jaxwm.RunError):
            Checkpoints(files.as_path(RUN)).prune(1)
        assert store.names() == before
        with failing("wb", "events."):
            assert_same_run(jaxwm.train(small(), RUN), local)

    def test_placeholders_for_folders_are_ignored(self, local, store):
        with stopping_at(50), pytest.raises(jaxwm.Interrupted):
            jaxwm.train(small(), RUN)
        store.add_placeholders()
        assert_same_run(jaxwm.train(small(), RUN), local)
        (store.root / "lab%2Fpolicy%2F").touch()
        assert main(["export", RUN, "gs://lab/policy"]) == 0

    def test_a_damaged_checkpoint_is_set_aside(self, local, store):
        folder = jaxwm.train(small(), RUN)
        (Checkpoints(folder).all()[0].path / "manifest.json").write_text("{")
        assert_same_run(jaxwm.train(small(), RUN), local)
        assert any("/damaged-" in name for name in store.names())

    def test_a_writer_that_has_been_replaced_stops_before_it_saves(self):
        def newer_writer_starts():
            files.as_path(f"{RUN}/.lock").write_text("another")

        with (
            mock.patch("jaxwm.training.loop.StopRequest.check", side_effect=newer_writer_starts),
            pytest.raises(jaxwm.RunError, match="taken over"),
        ):
            jaxwm.train(small(), RUN)
        assert not Checkpoints(files.as_path(RUN)).all()

    def test_a_run_collects_its_own_dataset_there(self, tmp_path):
        config = jaxwm.load_config("bc:debug", QUIET)
        assert_same_run(jaxwm.train(config, RUN), jaxwm.train(config, tmp_path / "local"))


@contextlib.contextmanager
def failing(failing_mode, name):
    def open_(store, path, mode="rb", **_):
        if mode == failing_mode and name in path:
            raise Exception("503: try again")  # As the real driver's errors, this is no OSError.
        return original(store, path, mode)

    original = bucket.Store._open
    with mock.patch.object(bucket.Store, "_open", open_):
        yield


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config sac:debug --workdir s3://lab/run", "of the form gs://"),
        ("--config sac:debug --workdir gs://", "of the form gs://"),
        ("dataset info gs://lab/data.hdf5", "copy other formats to a local disk"),
        ("plot gs://lab/run --out gs://lab/curve.png", "a local disk"),
        ("evaluate gs://lab/missing", "neither a run folder nor an export"),
    ],
)
def test_mistakes_are_refused(capsys, arguments, message):
    assert main(arguments.split()) == 2 and message in capsys.readouterr().err


def test_a_bucket_that_refuses_access_is_named():
    with (
        mock.patch.object(bucket.Store, "exists", side_effect=Exception("no credentials")),
        pytest.raises(jaxwm.UserError, match=f"cannot reach {RUN}: no credentials"),
    ):
        jaxwm.train(small(), RUN)


def test_a_listing_that_fails_is_told_in_one_line(capsys):
    with mock.patch.object(bucket.Store, "ls", side_effect=Exception("503: try again")):
        assert main(["--config", "sac:debug", "--workdir", RUN]) == 1
    assert capsys.readouterr().err.endswith(f"error: cannot reach {RUN}: 503: try again\n")


def test_other_faults_keep_their_traceback():
    with mock.patch("jaxwm.load_config", side_effect=KeyError), pytest.raises(KeyError):
        main(["--config", "sac:debug"])
