import json
import shutil
from unittest import mock

import numpy as np
import pytest

import jaxwm
from jaxwm import UserError
from jaxwm.data.replay import Replay
from jaxwm.data.rows import layout
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.pool import Pool
from jaxwm.imports import as_reference
from jaxwm.inference.actor import RandomActor
from jaxwm.parallel.devices import Devices
from jaxwm.reporting.metrics import read_metrics, series
from jaxwm.reporting.timing import Stopwatch
from jaxwm.runs import run_folder
from jaxwm.runs.checkpoints import Checkpoints
from jaxwm.training.collector import HostCollector, Prompts
from tests import toys
from tests.helpers import (
    QUIET,
    assert_same_run,
    outcome,
    small,
    snapshot,
    stopping_at,
    stored_replay,
    using_devices,
)

pytestmark = pytest.mark.usefixtures("without_pages")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return jaxwm.train(small(), tmp_path_factory.mktemp("finished"))


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def stop(config, folder, check):
    with stopping_at(check), pytest.raises(jaxwm.Interrupted):
        jaxwm.train(config, folder)


def test_a_finished_run_is_left_alone(run, capsys):
    before = snapshot(run)
    jaxwm.train(small(), run)
    assert snapshot(run) == before and "has finished" in capsys.readouterr().out


def test_more_steps_extend_it_as_if_it_had_never_ended(run, tmp_path):
    assert_same_run(*(jaxwm.train(small(steps=180), f) for f in (run, tmp_path / "straight")))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"agent__discount": 0.5}, "agent.discount was 0.98 and is now 0.5"),
        ({"env__name": "gym/CartPole-v1"}, "env.name was"),
        ({"seed": 1}, "seed was 0"),
        ({"env__count": 2}, "env.count was 1"),
        ({"replay__capacity": 99}, "replay.capacity was 60"),
    ],
)
def test_a_change_that_would_corrupt_it_is_refused_before_any_write(run, changes, message):
    before = snapshot(run)
    with pytest.raises(UserError, match=message):
        jaxwm.train(small(steps=180, **changes), run)
    assert snapshot(run) == before


def test_another_agent_and_a_folder_of_other_things_are_refused(run):
    with pytest.raises(UserError, match="another agent"):
        jaxwm.train(jaxwm.load_config("planet:debug"), run)
    with pytest.raises(UserError, match="choose another --workdir"):
        jaxwm.train(small(), run.parent)
    (run / "videos/0000000120/metrics.jsonl").write_text("from another tool")
    with pytest.raises(UserError, match="choose another --workdir"):
        jaxwm.train(small(), run / "videos/0000000120")


def test_a_second_writer_is_locked_out(run):
    with run_folder.locked(run), pytest.raises(UserError, match="another process"):
        jaxwm.train(small(steps=180), run)


def damage_arrays(checkpoint):
    largest = max((checkpoint.path / "arrays").rglob("*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[::-1])


def damage_manifest(checkpoint):
    (checkpoint.path / "manifest.json").write_text('{"format')


def empty_manifest(checkpoint):
    (checkpoint.path / "manifest.json").write_text('{"format_version": 1}')


def damage_replay(checkpoint):
    (checkpoint.path.parents[1] / "replay" / checkpoint.chunks()[-1].file_name).write_bytes(b"PK")


@pytest.mark.parametrize("damage", [damage_arrays, damage_manifest, empty_manifest, damage_replay])
def test_a_damaged_newest_checkpoint_falls_back_with_a_warning(run, finished, damage, capsys):
    damage(Checkpoints(run).all()[0])
    assert_same_run(jaxwm.train(small(), run), finished)
    assert "warning: Falling back to an earlier checkpoint" in capsys.readouterr().err


def test_when_every_checkpoint_is_damaged_nothing_is_touched(run):
    for checkpoint in Checkpoints(run).all():
        damage_manifest(checkpoint)
    before = snapshot(run)
    with pytest.raises(UserError, match="cannot read"):
        jaxwm.train(small(), run)
    assert snapshot(run) == before


def test_a_lost_chunk_never_sends_a_run_back_to_an_old_best(tmp_path):
    config = small(env__name="tests.toys:DiscreteCounter", eval_every=20, replay__capacity=999)
    *_, before, best = Checkpoints(jaxwm.train(config, tmp_path)).all()
    assert best.step == 20
    (tmp_path / "replay" / (name := before.chunks()[-1].file_name)).unlink()
    files = snapshot(tmp_path)
    with pytest.raises(UserError, match=f"no recent checkpoint is whole.*{name}"):
        jaxwm.train(config, tmp_path)
    assert snapshot(tmp_path) == files


def test_results_outlive_their_deleted_checkpoints(run):
    shutil.rmtree(run / "checkpoints")
    before = snapshot(run)
    with pytest.raises(UserError, match="checkpoints are gone"):
        jaxwm.train(small(), run)
    assert snapshot(run) == before


def test_a_newer_checkpoint_is_refused_not_passed_over(run):
    path = Checkpoints(run).all()[0].path / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="upgrade jaxwm"):
        jaxwm.train(small(), run)


def test_a_save_killed_before_its_manifest_is_ignored_and_cleared(run, finished):
    (Checkpoints(run).all()[0].path / "manifest.json").unlink()
    (run / "replay" / "000-0000000001-0000000002.npz.partial").touch()
    assert_same_run(jaxwm.train(small(), run), finished)
    assert not any(run.rglob("*.partial"))


def test_the_newest_and_the_best_are_kept_with_only_their_chunks(finished):
    steps, returns = series(read_metrics(finished), "eval/return")
    checkpoints = Checkpoints(finished)
    assert checkpoints.best().step == steps[returns.argmax()]
    assert {c.step for c in checkpoints.all()} == {100, 120, steps[returns.argmax()]}
    needed = {chunk.file_name for c in checkpoints.all() for chunk in c.chunks()}
    assert {path.name for path in (finished / "replay").iterdir()} == needed


def test_seconds_add_up_over_restarts(tmp_path):
    stop(small(), tmp_path, 90)
    seconds = series(read_metrics(jaxwm.train(small(), tmp_path)), "seconds")[1]
    assert (np.diff(seconds) >= 0).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env__repeatable": None}, "ends as a truncation"),
        ({"env__name": "tests.toys:DiscreteCounter"}, "did not repeat"),
    ],
    ids=["a factory may drive hardware", "it does not repeat under a seed"],
)
def test_an_episode_that_cannot_be_rebuilt_is_truncated(tmp_path, changes, message, capsys):
    config = small(steps=30, **changes)
    stop(config, tmp_path, 15)
    (rows,) = stored_replay(jaxwm.train(config, tmp_path))
    assert np.flatnonzero(rows.is_first).tolist() == [0, 11, 16, 27]
    assert rows.is_last[15] and not rows.is_terminal.any()
    assert message in "".join(capsys.readouterr())


def test_a_run_saved_on_four_devices_opens_on_one_and_two(tmp_path):
    with using_devices(4):
        saved = outcome(jaxwm.train(small(steps=40), tmp_path))["arrays"]
    action, _ = (policy := jaxwm.load_policy(tmp_path)).act([0.5, 0], policy.initial_state())
    assert action in (-1, 0)
    for count, steps in ((1, 41), (2, 42)):  # No update falls due, so the weights must not change.
        with using_devices(count):
            arrays = outcome(jaxwm.train(small(steps=steps), tmp_path))["arrays"]
        for name in (name for name in saved if name.startswith("state/")):
            np.testing.assert_array_equal(arrays[name], saved[name])


@pytest.mark.slow
def test_extending_past_a_rate_of_zero_warns(tmp_path, capsys):
    decay = {"agent.optimiser.decay_updates": 2, "agent.optimiser.final_fraction": 0}
    changes = QUIET | decay | {"env.name": "tests.toys:Echo", "steps": 160}
    config = jaxwm.load_config("planet:debug", changes)
    jaxwm.train(config, tmp_path)
    assert "decays" not in capsys.readouterr().err
    jaxwm.train(config.override({"steps": 161}), tmp_path)
    assert "zero too soon; raise agent.optimiser.decay_updates" in capsys.readouterr().err


class Flickering(toys.Flash):
    """Draws the same scene `offset` levels brighter."""

    offset = 0

    def step(self, action):
        frame, *rest = super().step(action)
        return frame + np.uint8(self.offset), *rest


@pytest.mark.parametrize(("offset", "is_rebuilt"), [(1, True), (3, False)])
def test_frames_may_differ_on_resume_as_a_gpu_draws_them(offset, is_rebuilt, capsys):
    with Pool(EnvConfig(as_reference(Flickering), repeatable=True)) as pool:
        replay = Replay(layout(pool.spec), 10, 1)
        running = HostCollector(small(), pool, RandomActor(pool.spec), replay, Devices().hosts)
        running.advance(None, 0, Prompts(None, lambda: None, None), Stopwatch())
        with mock.patch.object(Flickering, "offset", offset):
            running.rebuild_episodes()
    assert (running.counters.tallies[0] is not None) == is_rebuilt
    assert ("did not repeat" in capsys.readouterr().err) != is_rebuilt
