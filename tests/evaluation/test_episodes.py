"""Success, info statistics, result files and captioned videos."""

import csv

import imageio_ffmpeg
import numpy as np
import pytest

import jaxwm
from jaxwm.evaluation import evaluate
from jaxwm.reporting import videos
from jaxwm.reporting.metrics import read_metrics, series


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    changes = {"env.name": "tests.toys:Reporting", "env.action_repeat": 2, "report.videos": 1}
    config = jaxwm.load_config("sac:debug", changes | {"eval_every": 100, "evaluation.episodes": 8})
    return jaxwm.train(config, tmp_path_factory.mktemp("run"))


def test_info_is_summed_or_averaged_over_simulator_steps(run):
    rows = read_metrics(run)
    assert set(series(rows, "train/info/cost")[1]) == {20}
    infos = {name: x for name, x in rows[-1].items() if name.startswith("eval/info/")}
    assert infos == {"eval/info/cost": 20, "eval/info/speed_mean": 5.5, "eval/info/=a,\tb": 10}


def test_the_result_files_hold_each_episode_and_the_success_rate(run, tmp_path):
    result = evaluate.score(evaluate.Request(run, out=tmp_path))
    successes = [seed % 2 == 0 for seed in result["seeds"]]
    assert (
        0
        < result["success_rate"]
        == np.mean(successes)
        == read_metrics(run)[-1]["eval/success"]
        < 1
    )
    with (tmp_path / "episodes.csv").open(newline="") as file:
        table = list(csv.DictReader(file))
    assert [row["success"] == "1" for row in table] == successes
    assert [float(row["return"]) for row in table] == result["returns"]
    assert table[0]["info/=a,\tb"] == "10.0"
    with (tmp_path / "summary.tsv").open(newline="") as file:
        summary = dict(csv.reader(file, delimiter="\t"))
    assert summary[r"info/speed\_mean"] == r"5.50 $\pm$ 0.00"
    assert summary["return"].endswith(f"{np.std(result['returns']):.4f}")


@pytest.mark.filterwarnings("ignore:os.fork")
def test_a_video_has_the_reset_frame_a_held_end_and_a_caption_if_wanted(run, tmp_path):
    evaluate.score(evaluate.Request(run, {"report.captions": False}, 1, video=True, out=tmp_path))
    heights = []
    for folder in (tmp_path, run / "videos/0000000100"):
        (path,) = folder.glob("*.mp4")
        description, *frames = imageio_ffmpeg.read_frames(path)
        assert len(frames) == 1 + 5 + videos.FPS
        heights.append(description["size"][1])
    assert heights[0] == 256 < heights[1]
    assert "data:video/mp4" in (run / "report.html").read_text()


def test_a_caption_changes_only_its_own_line():
    frames = [np.full((8, 8, 3), 9, np.uint8)] * 2
    first, second = videos.captioned(frames, [{"step": 0, "return": 1}, {"step": 0, "return": 2}])
    assert (first[:8, 124:132] == 9).all()
    assert np.flatnonzero((first != second).any((1, 2))).min() >= 8 + 4 + 14
