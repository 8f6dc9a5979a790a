"""Datasets of large frames, which are shrunk as they are read, and windows that skip rows."""

import json
import subprocess
from unittest import mock

import duckdb
import h5py
import imageio_ffmpeg
import numpy as np
import pytest

from jaxwm import UserError
from jaxwm.data import rows, stored
from jaxwm.data.config import DatasetConfig
from jaxwm.data.dataset import Dataset
from jaxwm.data.draws import Draw, Sources
from jaxwm.data.formats import native, stable_worldmodel
from jaxwm.data.replay import Replay
from jaxwm.data.selection import Selection
from jaxwm.envs.config import EnvConfig
from tests.helpers import make_spec, run_command

LENGTHS = 5, 7
IS_FIRST = np.isin(np.arange(12), (0, 5))
# Frame n has the level 20 n, and from it the action n is taken.
FRAMES = np.broadcast_to(20 * np.arange(12, dtype=np.uint8)[:, None, None, None], (12, 48, 64, 3))
ACTIONS = np.arange(12, dtype=np.float32)[:, None]


def read(path, image_size=8):
    dataset = Dataset(path, DatasetConfig(image_size=image_size))
    spec = dataset.own_spec()
    return spec, rows.concatenate(list(dataset.blocks(spec)))


def assert_aligned(spec, found, tolerance=0):
    (frames,) = found.observation.values()
    np.testing.assert_allclose(frames, FRAMES[:, :8, :8].astype(int), 0, tolerance)
    np.testing.assert_equal(found.is_first, IS_FIRST)
    taken = spec.action.for_environment(found.action)[~IS_FIRST]
    np.testing.assert_allclose(taken, ACTIONS[np.roll(~IS_FIRST, -1)], atol=1e-5)
    assert not found.is_terminal.any()


def write_hdf5(path, offsets=(0, 5), **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("pixels", data=FRAMES, **options)
        file["action"] = np.where(np.roll(IS_FIRST, -1)[:, None], np.nan, ACTIONS)
        file["reward"] = np.where(IS_FIRST, np.nan, np.arange(12))
        file["proprio"], file["step_idx"] = ACTIONS, np.arange(12)
        file["ep_len"], file["ep_offset"] = LENGTHS, offsets
    return path


def test_stable_worldmodels_hdf5(tmp_path):
    spec, found = read(path := write_hdf5(tmp_path / "rooms.h5"))
    assert_aligned(spec, found)
    np.testing.assert_equal(found.reward, np.arange(12) * ~IS_FIRST)
    shapes = {entry.key: entry.shape for entry in read(path, None)[0].entries}
    assert shapes == {"pixels": (48, 64, 3), "proprio": (1,)}
    for offsets in (0, 6), (0, 4), (-1, 5):
        with pytest.raises(UserError, match="do not divide its 12 rows"):
            read(write_hdf5(path, offsets))


@pytest.mark.parametrize(("kept_bytes", "reads"), [(2**30, 2), (1500, 4)])
def test_frames_are_decoded_once_unless_they_are_too_many(tmp_path, monkeypatch, kept_bytes, reads):
    monkeypatch.setattr("jaxwm.data.dataset._KEPT_BYTES", kept_bytes)
    episode = mock.Mock(wraps=stable_worldmodel._episode)
    monkeypatch.setattr(stable_worldmodel, "_episode", episode)
    assert_aligned(*read(write_hdf5(tmp_path / "rooms.h5")))
    assert episode.call_count == reads


def test_blosc_is_read_by_a_fresh_process(tmp_path):
    path = write_hdf5(tmp_path / "rooms.h5", **pytest.importorskip("hdf5plugin").Blosc())
    assert json.loads(run_command("dataset", "info", path, "--json").stdout)["steps"] == 10


def test_ogbenchs_frames_are_read_a_few_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "_BYTES_PER_PIECE", 5 * FRAMES[0].nbytes)
    whole = stored._member_values
    monkeypatch.setattr(stored, "_member_values", lambda a, n: whole(a, n.replace("obs", "never")))
    table = {"observations": FRAMES, "actions": ACTIONS, "terminals": np.roll(IS_FIRST, -1)}
    np.savez_compressed(tmp_path / "visual.npz", **table)
    assert_aligned(*read(tmp_path / "visual.npz"))


def test_jaxwms_own_frames_are_shrunk_too(tmp_path):
    spec = make_spec((16, 16, 2), 1)
    episode = rows.blank(rows.layout(spec), 2)
    episode.is_first[0] = episode.is_last[1] = True
    episode.observation["image"][:, ::2] = 100, 8
    native.write_header(tmp_path, spec, EnvConfig())
    native.write_episode(tmp_path, 0, episode)
    small, found = read(tmp_path)
    assert small.images[0].shape == (8, 8, 2) and (found.observation["image"] == (50, 4)).all()


def write_lerobot(folder, version):
    def video(path, frames):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        source = "-v error -f rawvideo -pix_fmt rgb24 -s 64x48 -r 30 -i -"
        codec = "-c:v libaom-av1 -cpu-used 8 -crf 4 -g 2 -pix_fmt yuv420p"
        command = [imageio_ffmpeg.get_ffmpeg_exe(), *f"{source} {codec}".split(), folder / path]
        subprocess.run(command, input=frames.tobytes(), check=True)

    def table(path, query):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        duckdb.sql(query).write_parquet(str(folder / path))

    columns = '(n >= 5)::INT episode_index, n - 5 * episode_index frame_index, [n::FLOAT] "action"'
    table("data/chunk-000/file-000.parquet", f"SELECT {columns} FROM range(12) t(n)")
    if version == 2:
        path = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        for number, frames in enumerate(np.split(FRAMES, [5])):
            video(path.format(episode_chunk=0, video_key="top", episode_index=number), frames)
    else:
        path = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        video(path.format(video_key="top", chunk_index=0, file_index=0), FRAMES)
        places = {"from_timestamp": "n * 5 / 30", "chunk_index": 0, "file_index": 0}
        columns = ", ".join(f'{x} "videos/top/{name}"' for name, x in places.items())
        table("meta/episodes/0.parquet", f"SELECT n episode_index, {columns} FROM range(2) t(n)")
    features = {"top": {"dtype": "video"}, "action": {"dtype": "float32"}}
    info = {"fps": 30, "chunks_size": 1000, "video_path": path, "features": features}
    (folder / "meta").mkdir(exist_ok=True)
    (folder / "meta/info.json").write_text(json.dumps(info))
    return info


@pytest.mark.parametrize("version", [2, 3])
def test_lerobots_videos(tmp_path, version):
    info = write_lerobot(tmp_path, version)
    assert_aligned(*read(tmp_path), tolerance=4)
    last = max(tmp_path.rglob("*.mp4"))
    last.write_bytes(last.read_bytes()[:300])
    with pytest.raises(UserError, match=f"cannot read .*{last.name}"):
        read(tmp_path)
    last.unlink()
    with pytest.raises(UserError, match="is missing; download"):
        read(tmp_path)
    (tmp_path / "meta/info.json").write_text(
        json.dumps(info | {"video_path": "../{episode_index}"})
    )
    with pytest.raises(UserError, match="leads out of the folder"):
        read(tmp_path)


def test_a_strided_window_has_every_action_and_stays_in_its_episode():
    layout, rng = rows.layout(make_spec((1,), 1)), np.random.default_rng(0)
    block = rows.blank(layout, 12)._replace(observation={"state": ACTIONS}, action=ACTIONS)
    selection = Selection([block._replace(is_first=IS_FIRST)], layout, DatasetConfig(), rng)
    sources = Sources(Replay(layout, 1, 1), selection)
    batch = sources.draw(Draw("windows", 99, 3, "dataset", stride=2), [rng]).map(lambda x: x[0])
    starts = batch.observation["state"][:, :1]
    assert set(starts.ravel()) == {0, 5, 6, 7}
    np.testing.assert_equal(batch.observation["state"], starts + np.array([[0], [2], [4]]))
    np.testing.assert_equal(batch.action[:, 1:], starts + np.array([[1, 2], [3, 4]]))
    paired = sources.draw(Draw("windows", 999, 3, "dataset", stride=2, in_pairs=True), [rng])
    pairs = paired.observation["state"][0, :-1, 0].reshape(-1, 2)
    assert set(map(tuple, pairs)) == {(0, 0), *((x, y) for x in (5, 6, 7) for y in (5, 6, 7))}
