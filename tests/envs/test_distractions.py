"""Distractions change frames, within their limits, and nothing else."""

import contextlib
import dataclasses
import shutil
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import jaxwm
from jaxwm import UserError
from jaxwm.data.dataset import Dataset
from jaxwm.data.formats import native
from jaxwm.envs import distractions, rendering
from jaxwm.envs.config import DistractionConfig, EnvConfig
from jaxwm.envs.distractions import Camera, Scene
from jaxwm.envs.environment import Environment
from jaxwm.envs.simulators import SuiteSimulator, make_simulator
from jaxwm.reporting.videos import write_video
from tests.helpers import make_spec

SIDE = 32


@pytest.fixture(autouse=True)
def backend():
    rendering.choose_backend(required=True)


def config(task="cartpole-swingup", difficulty="hard", **options):
    distraction = DistractionConfig(difficulty, **options)
    return EnvConfig(f"dmc/{task}", image_size=SIDE, rendering="fast", distraction=distraction)


def simulator(env):
    return contextlib.closing(make_simulator(env, SIDE))


def episode(env, seed=0, steps=4):
    """Each step's frame, and everything that the physics gave."""
    with simulator(env) as simulated:
        simulated.reset(seed + 1)  # Nothing of this episode may remain.
        simulated.render(SIDE)
        results, frames = [simulated.reset(seed)], [simulated.render(SIDE).copy()]
        for _ in range(steps):
            results.append(simulated.step(np.full(simulated.action_space.shape, 0.7)))
            frames.append(simulated.render(SIDE).copy())
    return np.array(frames), results


@pytest.mark.parametrize("task", ["cartpole-swingup", "cheetah-run", "reacher-easy", "fish-swim"])
def test_they_repeat_under_a_seed_and_leave_the_physics_alone(task):
    (frames, results), (plain, expected) = episode(config(task)), episode(config(task, "none"))
    np.testing.assert_equal(results, expected)
    np.testing.assert_array_equal(frames, episode(config(task))[0])
    assert np.abs(frames - plain.astype(int)).mean() > 10
    assert np.abs(frames[0] - episode(config(task), seed=5)[0][0].astype(int)).mean() > 10


@pytest.mark.parametrize("kind", ["camera", "colour", "background"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_each_kind_shows_alone_and_moves_only_if_dynamic(kind, dynamic):
    only = {name: name == kind for name in ("camera", "colour", "background")}
    with simulator(config(dynamic=dynamic, **only)) as simulated:
        simulated.reset(0)
        first = simulated.render(SIDE).copy()
        for _ in range(5):
            simulated.scene.advance()
        assert (simulated.render(SIDE) != first).any() == dynamic
    assert (first != episode(config(difficulty="none"), steps=0)[0][0]).any()


@pytest.mark.parametrize(("home", "is_overhead"), [([0, -4, 1], False), ([0, 0, 0.75], True)])
def test_the_camera_stays_in_range_below_its_speed_and_on_target(home, is_overhead):
    radius, scale, origin, target = np.linalg.norm(home), 0.3, np.ones(3), np.ones(3)
    for seed in range(5):
        camera, positions = (
            Camera(np.array(home), is_overhead, scale, np.random.default_rng(seed)),
            [],
        )
        for _ in range(200):
            camera.advance()
            position, axes = camera.place(origin, target, np.eye(3))
            positions.append(offset := position - origin)
            np.testing.assert_allclose(axes.T @ axes, np.eye(3), atol=1e-9)
            np.testing.assert_allclose(axes[:, 2] * np.linalg.norm(offset), offset, atol=1e-9)
            assert abs(camera.pose[3]) <= scale * np.pi / 2
        x, y, z = np.transpose(positions)
        radii = np.linalg.norm(positions, axis=1) / radius
        assert 0.85 - 1e-9 <= radii.min() < radii.max() <= 1.45 + 1e-9 and z.min() > -1e-9
        tilt = np.arccos(z / (radii * radius)) - np.arccos(home[2] / radius)
        assert np.abs(tilt).max() <= scale * np.pi / 2 + 1e-9
        assert is_overhead or np.abs(np.arctan2(y, x) + np.pi / 2).max() <= scale * np.pi / 2 + 1e-9
        # The limit is 0.1, and sliding along the edge of the range may add a little.
        assert np.linalg.norm(np.diff(positions, axis=0), axis=1).max() < 0.13 * scale * radius


def test_colours_stay_within_the_scale_of_the_originals():
    with simulator(config(difficulty="easy", background=False)) as simulated:
        colours = simulated._env.physics.model.mat_rgba
        original, seen = colours.copy(), []
        for seed in range(3):
            simulated.reset(seed)
            for _ in range(300):
                simulated.scene.advance()
                seen.append(colours.copy())
    assert (
        0.09 < np.abs(seen - original).max() <= 0.1 + 1e-6
        and 0 <= np.min(seen) <= np.max(seen) <= 1
    )


def test_a_decision_advances_at_every_step_but_uploads_and_renders_once():
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(
            contextlib.closing(Environment(dataclasses.replace(config(), action_repeat=3)))
        )
        env.reset(0)
        spies = [
            stack.enter_context(
                mock.patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))
            )
            for kind, name in ((Scene, "advance"), (Scene, "_upload"), (SuiteSimulator, "render"))
        ]
        env.step(np.zeros(1))
    assert [spy.call_count for spy in spies] == [3, 1, 1]


def test_the_clean_frame_is_the_undistracted_tasks():
    with contextlib.closing(Environment(config("reacher-easy", paired=True))) as env:
        steps = [env.reset(0), env.step(np.full(2, 0.7))]
    for key, difficulty in (("image", "hard"), ("clean_image", "none")):
        frames = episode(config("reacher-easy", difficulty), steps=1)[0]
        np.testing.assert_array_equal([step.observation[key] for step in steps], frames)


def write_clip(folder, shades, names=None):
    folder.mkdir(parents=True)
    for name, shade in zip(names or (f"{i:05d}.png" for i in range(9)), shades, strict=False):
        Image.new("L", (20, 12), shade).save(folder / name)


def shades(opener):
    clip = opener()
    return [int(clip.frame(number)[0, 0, 0]) for number in range(clip.length)]


def test_a_clip_is_a_folder_a_still_or_a_video_in_natural_order(tmp_path):
    write_clip(tmp_path / "train/a 1", [10, 20, 30], ["2.PNG", "10.png", "11.bmp"])
    for junk in ("train/.DS_Store", "train/notes.txt", "train/a 1/._2.png", "train/a 1/Thumbs.db"):
        (tmp_path / junk).write_text("x")
    Image.new("RGBA", (5, 9), (40, 0, 0, 255)).save(tmp_path / "train/b.png")
    write_video(
        tmp_path / "train/c.mp4", np.repeat(np.uint8([50, 200]), 16 * 16 * 3).reshape(2, 16, 16, 3)
    )
    write_clip(tmp_path / "val/a 1", [99])
    own = DistractionConfig("hard", clips=str(tmp_path))
    folder, still, video = map(shades, distractions.find_clips(own, "train", 8))
    assert (folder, still) == ([10, 20, 30], [40]) and video == pytest.approx([50, 200], abs=3)
    assert list(map(shades, distractions.find_clips(own, "val", 8))) == [[99]]


@pytest.fixture
def davis(tmp_path):
    (tmp_path / "ImageSets/2017").mkdir(parents=True)
    for split, first in (("train", 10), ("val", 200)):
        names = [f"{split}-{letter}" for letter in "abcde"]
        (tmp_path / f"ImageSets/2017/{split}.txt").write_text("\r\n".join(names[::-1]), "utf-8-sig")
        for index, name in enumerate(names):
            write_clip(
                tmp_path / "JPEGImages/480p" / name, [first + 10 * index + t for t in range(3)]
            )
    return tmp_path


def test_davis_gives_its_first_clips_which_play_back_and_forth(davis):
    found = distractions.find_clips(DistractionConfig("easy", clips=str(davis)), "train", 8)
    assert [shades(opener)[0] for opener in found] == [10, 20, 30, 40]
    with simulator(config(clips=str(davis))) as simulated:
        simulated.reset(0)
        played = [(simulated.scene.advance(), simulated.scene.shown[1])[1] for _ in range(9)]
    assert "".join(map(str, played)) in "0121" * 4


@pytest.mark.parametrize(("split", "is_bright"), [("val", True), ("train", False)])
def test_training_and_evaluation_use_their_own_clips(davis, split, is_bright):
    changes = {"difficulty": "hard_bg", "clips": davis, "evaluate_on": split}
    run = jaxwm.load_config("core:debug", {f"env.distraction.{k}": x for k, x in changes.items()})
    skies = [
        episode(dataclasses.replace(env, image_size=SIDE), steps=0)[0][0, 0, 0, 0]
        for env in (run.env, run.evaluation_env)
    ]
    assert [sky > 128 for sky in skies] == [False, is_bright]


def test_a_recording_of_another_difficulty_or_of_held_out_clips_is_refused(tmp_path):
    spec, env = make_spec(), config()
    native.write_header(tmp_path, spec, dataclasses.replace(env, is_for_evaluation=True))
    for training, message in ((config(difficulty="none"), "difficulty"), (env, "validation clips")):
        with pytest.raises(UserError, match=message):
            list(Dataset(tmp_path).blocks(spec, training))


def test_generated_splits_share_no_clip():
    own = DistractionConfig("hard")
    frames = [
        opener().frame(0).tobytes()
        for x in ("train", "val")
        for opener in distractions.find_clips(own, x, 8)
    ]
    assert len(set(frames)) == len(frames) == 90


def test_faulty_folders_are_refused_by_name(davis, tmp_path):
    def refused(message, difficulty="hard", root=davis):
        with pytest.raises(UserError, match=message):
            for opener in distractions.find_clips(
                DistractionConfig(difficulty, clips=str(root)), "train", 8
            ):
                shades(opener)

    refused("neither ImageSets/2017/train.txt", root=tmp_path / "missing")
    refused("5 train clips, and medium needs 8", "medium")
    Image.new("I;16", (4, 4), 999).save(frame := davis / "JPEGImages/480p/train-a/00000.png")
    refused("more than 8 bits")
    frame.write_text("cut short")
    refused("cannot read .*00000.png")
    (davis / "ImageSets/2017/val.txt").write_text("train-b")
    refused("train-b.* in both train and val")
    shutil.rmtree(davis / "JPEGImages/480p/train-c")
    refused("train-c has no frames")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env.observation": "state", "env.distraction.difficulty": "easy"}, "only to dmc/ tasks"),
        (
            {"env.distraction.difficulty": "pse", "env.distraction.background": False},
            "nothing is left",
        ),
        ({"env.distraction.difficulty": "easy", "env.camera": 1}, "turns with a body"),
        ({"env.distraction.dynamic": False}, "nothing: env.distraction.difficulty is none"),
    ],
)
def test_settings_that_cannot_apply_are_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        jaxwm.train(jaxwm.load_config("planet:debug", changes), tmp_path)
