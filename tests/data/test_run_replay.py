"""A run's replay folder, which users add to and which a live run keeps changing."""

import shutil

import numpy as np
import pytest

from jaxwm import UserError, files
from jaxwm.data import chunks, stored
from jaxwm.data.dataset import Dataset
from tests.data.samples import (
    EPISODES,
    copy_run,
    dreamer_rows,
    load,
)
from tests.helpers import make_spec


def manifest_of(run):
    (path,) = run.glob("checkpoints/*/manifest.json")
    return path


def test_only_jaxwms_own_chunks_are_deleted(tmp_path):
    kept, old = chunks.Chunk(0, 5, 9), chunks.Chunk(0, 0, 5)
    theirs = {"my_demos.npz", "1-2-3.npz", f"{old.file_name}.bak", "notes.partial"}
    for name in (*theirs, kept.file_name, old.file_name, f"{kept.file_name}.partial"):
        (tmp_path / name).touch()
    chunks.drop_unneeded(tmp_path, [kept])
    assert {path.name for path in tmp_path.iterdir()} == {*theirs, kept.file_name}


def test_what_a_user_adds_or_removes_changes_nothing(tmp_path):
    run = copy_run(tmp_path)
    before = Dataset(run).summary()
    np.savez(run / "replay/my_demos.npz", **dreamer_rows(EPISODES[0]))
    (run / "checkpoints/2025-01").mkdir()
    (run / "checkpoints/2025-01/manifest.json").write_text("{}")
    (run / "metrics.jsonl").unlink()
    assert Dataset(run).summary() == Dataset(run / "replay").summary() == before


def test_a_live_run_may_delete_a_checkpoint_and_its_chunks_while_they_are_read(
    tmp_path, monkeypatch
):
    run, restore = copy_run(tmp_path), chunks.restore
    old, (chunk_file,) = manifest_of(run), (run / "replay").iterdir()

    def save_first(*arguments):
        if old.exists():
            newer = chunks.Chunk(0, 40, 50)
            arrays = {name: x[40:] for name, x in stored.read_npz(chunk_file).items()}
            stored.write_npz(run / "replay" / newer.file_name, arrays)
            files.write_json(
                run / "checkpoints/0000000050-1/manifest.json", {"chunks": [[0, 40, 50]]}
            )
            old.unlink()
            chunk_file.unlink()
        return restore(*arguments)

    rewards = load(run, make_spec((2,), 1))["reward"]
    monkeypatch.setattr(chunks, "restore", save_first)
    assert load(run, make_spec((2,), 1))["reward"][1:] == rewards[41:]


def test_a_chunk_that_is_missing_from_a_whole_checkpoint_is_refused(tmp_path):
    shutil.rmtree((run := copy_run(tmp_path)) / "replay")
    with pytest.raises(UserError, match=r"cannot read .*0000000050\.npz"):
        Dataset(run).summary()
