"""What a person looks at during and after a run."""

import contextlib
import io
import re
import shutil
import sys

import numpy as np
import pytest
from PIL import Image
from rich.console import Console
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxwm
from jaxwm.agents.base import Prediction
from jaxwm.agents.planet import PlaNet
from jaxwm.reporting import console, dashboards, figures, videos
from jaxwm.reporting.dashboards import LiveView
from jaxwm.reporting.metrics import read_metrics, series
from jaxwm.runs.checkpoints import Checkpoints
from tests.helpers import small

NAME = "<script>alert('&')</script>"
SETTINGS = {"name": NAME, "eval_every": 480, "report.frames": True, "report.plan_step": 3}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    run = jaxwm.train(jaxwm.load_config("planet:debug", SETTINGS), tmp_path_factory.mktemp("run"))
    return run / "videos" / "0000000480"


def test_every_picture_is_written_and_gathered_on_one_page(pictures):
    assert {path.name for path in pictures.glob("*.*")} == {
        "rewards.png",
        "evaluation.mp4",
        *(stem + end for stem in ("plan", "open_loop") for end in (".mp4", ".png", "_values.png")),
    }
    page = (pictures.parents[1] / "report.html").read_text()
    sources = re.findall(r'(?:src|href)="([^,"]*)', page)
    assert sources[:3] == ["data:video/mp4;base64"] * 3 and " controls" not in page
    assert set(sources[3:]) == {"data:image/png;base64"}
    assert page.index("Evaluation return") < page.index("<video") and 'alt="loss/kl"' in page
    assert 'class="state finished"' in page and "refresh" not in page
    assert "<script" not in page and "&lt;script&gt;alert(" in page


def test_the_plan_starts_from_the_evaluations_real_frame_at_the_chosen_step(pictures):
    def real(folder, number):
        return np.asarray(Image.open(pictures / folder / f"{number:04d}.png"))[:130, :130]

    assert len(list(pictures.glob("plan_frames/*"))) == 1 + 4
    assert len(list(pictures.glob("evaluation_frames/*"))) == 1 + 20
    for offset in (0, 1):  # A plan's first action is the one that was really taken.
        np.testing.assert_array_equal(
            real("plan_frames", offset), real("evaluation_frames", 3 + offset)
        )
    assert (real("plan_frames", 0) != real("evaluation_frames", 4)).any()


def test_a_failing_encoder_warns_and_a_plan_step_past_the_end_is_lowered(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("imageio_ffmpeg.get_ffmpeg_exe", lambda: shutil.which("false"))
    # A perfect model: each predicted frame must then lie exactly below its real one.
    monkeypatch.setattr(
        PlaNet,
        "predict",
        lambda _, state, carry, rows, known: (carry, Prediction(rows[0], rows[2])),
    )
    jaxwm.train(jaxwm.load_config("planet:debug", {"eval_every": 480}), tmp_path)
    assert "warning: The picture 'evaluation' failed: OSError: ffmpeg" in capsys.readouterr().err
    assert Checkpoints(tmp_path).all()[0].step == 480 and (tmp_path / "report.html").exists()
    frames = [np.asarray(Image.open(path)) for path in tmp_path.glob("videos/*/plan_frames/*")]
    assert len(frames) == 5 and not any(tmp_path.glob("videos/*/evaluation_frames"))
    np.testing.assert_array_equal(*np.split(np.stack(frames), 2, axis=1))


def test_tensorboard_holds_each_step_once_after_a_lost_checkpoint(tmp_path):
    jaxwm.train(small(), tmp_path)
    shutil.rmtree(Checkpoints(tmp_path).all()[0].path)
    jaxwm.train(small(), tmp_path)
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("train/return")
    expected = np.transpose(series(read_metrics(tmp_path), "train/return"))
    np.testing.assert_allclose([(event.step, event.value) for event in events], expected)


def test_a_failing_dashboard_warns_once_and_training_goes_on(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(dashboards.TensorBoard, "write", lambda *_: 1 / 0)
    assert read_metrics(jaxwm.train(small(), tmp_path))[-1]["env_steps"] == 120
    assert capsys.readouterr().err.count("warning: TensorBoard failed: ZeroDivisionError") == 1


@pytest.mark.slow
def test_weights_and_biases_offline(tmp_path, monkeypatch, pictures, capsys):
    wandb = pytest.importorskip("wandb", reason="needs the wandb extra")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = jaxwm.train(small(report__wandb_project="tests"), tmp_path / "run")
    again = dashboards.WeightsAndBiases(run, "tests", {})
    for name in ("plan.mp4", "plan.png"):
        again.show(pictures / name, 1)
    again.close()
    wandb.teardown()
    logs = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert (
        len(logs) == 2 and logs[0].name == logs[1].name and b"eval/return" in logs[0].read_bytes()
    )
    assert {path.suffix for path in run.glob("wandb/offline-*/files/media/**/*.*")} == {
        ".mp4",
        ".png",
    }
    assert "failed" not in capsys.readouterr().err


def test_a_missing_wandb_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(jaxwm.UserError, match="needs the wandb extra"):
        jaxwm.train(small(report__wandb_project="tests"), tmp_path)


def test_the_live_view_shows_frames_until_it_is_closed(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    view, frame = LiveView("test"), np.zeros((8, 8, 3), np.uint8)
    import pygame

    frame[0, -1] = 255, 0, 0
    assert view.show(frame)
    assert pygame.display.get_surface().get_at((255, 0))[:3] == (255, 0, 0)
    pygame.event.post(pygame.event.Event(pygame.QUIT))
    assert not view.show(frame)


def test_a_live_run_shows_every_decision(tmp_path, monkeypatch):
    shown = []
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(LiveView, "show", lambda _, frame: not shown.append(frame))
    jaxwm.train(small(env__name="gym/CartPole-v1", steps=6, report__live=True), tmp_path)
    assert len(shown) == 6 and shown[0].std() > 0


def test_clips_of_any_length_and_channel_count_are_tiled():
    grey, colour = np.full((1, 64, 64, 1), 7, np.uint8), np.zeros((3, 128, 100, 6), np.uint8)
    frames = videos.grid([[videos.as_rgb(grey), videos.as_rgb(colour)]])
    assert frames.shape == (3, 130, 260, 3)
    assert (frames[:, 1:129, 1:129] == 7).all() and not frames[:, 1:129, 131:231].any()


def test_progress_gives_the_return_the_throughput_and_the_time_left(monkeypatch, capsys):
    console.show_messages()
    clock = iter([0, 10, 30, 40, 40])
    monkeypatch.setattr(console, "time", type("Clock", (), {"monotonic": clock.__next__}))
    bar = console.ProgressBar()
    bar.start("online", 10_000, "steps")
    bar.mark_round(1000)
    bar.mark_round(2000)
    bar.latest_return = 12.34
    bar.show("updating", 2000, 7)
    expected = "2,000/10,000 steps, 7 updates, return 12.3, 50 steps/s, 3 min left, updating"
    assert capsys.readouterr().out == f"online: {expected}\n"


def test_each_seed_has_a_named_bar_that_fits_80_columns(monkeypatch):
    screen = Console(file=io.StringIO(), force_terminal=True, width=80, color_system=None)
    monkeypatch.setattr(console, "Console", lambda: screen)
    monkeypatch.setattr(console, "_SECONDS_PER_FRAME", 0)
    monkeypatch.setattr(console, "_SECONDS_PER_MARK", 0)
    with contextlib.ExitStack() as stack:
        for seed in (3, 14):
            with console.speaking_as(f"seed {seed}"):
                bar = stack.enter_context(console.ProgressBar())
                bar.start("online", 1_000_000, "steps")
                bar.mark_round(0)
                bar.mark_round(250_000)
                bar.latest_return = 812.34
                bar.show("collecting", 250_000, 123_456)
    for seed in (3, 14):
        line = rf"seed {seed}: online: 250,000/1,000,000 steps, return 812.3, \d+ s left"
        assert re.search(line, screen.file.getvalue())


def test_smoothing_keeps_a_level_to_its_ends_and_averages_noise_away():
    np.testing.assert_allclose(figures.smoothed(np.full(100, 5.0)), 5)
    assert np.abs(figures.smoothed(np.tile([1.0, -1.0], 100))).max() < 0.1
    np.testing.assert_array_equal(figures.smoothed(np.arange(3.0)), [0, 1, 2])
