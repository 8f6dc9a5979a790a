"""Datasets of several tasks: CORRO's folders, and the draws that meta-RL makes."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxwm
from jaxwm import UserError
from jaxwm.data import recording, rows
from jaxwm.data.config import DatasetConfig
from jaxwm.data.dataset import Dataset
from jaxwm.data.draws import Draw, Sources
from jaxwm.data.recording import Task
from jaxwm.data.replay import Replay
from jaxwm.data.selection import TaskLogs
from jaxwm.evaluation.tasks import tasks_of
from tests.helpers import make_spec

SPEC = make_spec((2,), 2)


def write_log(folder, lengths, mark=0.0, **changes):
    """Each observation holds its episode's number and its step."""
    now = np.array([(episode, t) for episode, n in enumerate(lengths) for t in range(n)], float)
    arrays = {
        "obs": now,
        "next_obs": now + np.array([0, 1]),
        "actions": now / 100,
        "rewards": np.full((len(now), 1), mark),
        "terminals": np.zeros((len(now), 1), np.uint8),
    }
    folder.mkdir(parents=True)
    for name, array in (arrays | changes).items():
        np.save(folder / f"{name}.npy", array)
    return arrays


def read(path, horizon=None, **options):
    dataset = Dataset(path, DatasetConfig(**options), horizon)
    return rows.concatenate(list(dataset.blocks(SPEC, by_task=True)))


def lengths_of(joined):
    return [len(episode.reward) - 1 for episode in rows.split_episodes(joined)]


def select(path, **changes):
    config = jaxwm.load_config("offline_meta:cpu", {"dataset.path": path, **changes})
    return tasks_of(config).read(path, SPEC)


def test_folders_are_sorted_by_seed_and_each_keeps_its_own_episodes(tmp_path):
    for seed in (10, 2, 1, 33):
        write_log(tmp_path / f"data/seed_{seed}_goal_{seed}.5_-1e-05", [3] * seed, seed)
    (tmp_path / "data/.DS_Store").touch()
    (tmp_path / "data/seed_3_goal_1.0.zip").touch()
    (tmp_path / "data/figures").mkdir()
    dataset, joined = Dataset(tmp_path), read(tmp_path)
    assert [task.vector for task in dataset.tasks] == [(x + 0.5, -1e-5) for x in (1, 2, 10, 33)]
    assert dataset.summary().items() >= {"tasks": 4, "held_out_tasks": 2, "episodes": 46}.items()
    steps = ~joined.is_first
    expected = np.array([1, 2, 10, 33])[joined.extras["task"][steps].astype(int)]
    np.testing.assert_array_equal(joined.reward[steps], expected)
    np.testing.assert_allclose(
        joined.action[steps] * 100, rows.steps_of(joined).observation["state"][:, 0], 1e-6
    )


def test_episodes_end_where_states_break_off_and_at_the_horizon(tmp_path):
    write_log(tmp_path / "a/goal_1", [5, 2, 5, 1])
    assert lengths_of(read(tmp_path / "a", horizon=5)) == [5, 2, 5, 1]
    write_log(tmp_path / "b/goal_1", [2, 10])  # An episode may end where the next one starts.
    assert lengths_of(read(tmp_path / "b", horizon=5)) == [2, 5, 5]
    assert lengths_of(read(tmp_path / "b", horizon=5, episode_length=4)) == [2, 4, 4, 2]


def test_time_major_files_give_the_same_rows(tmp_path):
    flat = write_log(tmp_path / "a/goal_1", [4] * 3, 1.0)
    stacked = {name: x.reshape(3, 4, -1).swapaxes(0, 1) for name, x in flat.items()}
    write_log(tmp_path / "b/goal_1", [4] * 3, **stacked)
    np.testing.assert_equal(read(tmp_path / "a"), read(tmp_path / "b"))


@pytest.mark.parametrize(("flagged", "terminals"), [([1, 2], 0), ([2], 1), ([6], 0)])
def test_a_flag_is_a_termination_only_if_flags_end_episodes_early(tmp_path, flagged, terminals):
    write_log(tmp_path / "goal_1", [3, 4], terminals=np.isin(np.arange(7), flagged)[:, None])
    joined = read(tmp_path, horizon=4)
    assert lengths_of(joined) == [3, 4] and joined.is_terminal.sum() == terminals


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("seed_2_goal_left", {}, "should end in its task's numbers"),
        ("seed_2_goal_1", {"rewards": np.zeros(2)}, "'rewards.npy' has 2 rows"),
        ("seed_2_goal_1", {"next_obs": np.zeros((3, 5))}, "next_obs.npy"),
        ("seed_2_goal_1", {"actions": np.array([{}] * 3)}, "cannot read .*actions.npy"),
        ("seed_2_goal_1", {"rewards": np.full(3, np.nan)}, "seed_2_goal_1, episode 0"),
        ("seed_2_goal_1", {"actions": np.full((3, 2), 5)}, "times the bounds"),
    ],
)
def test_a_faulty_folder_is_named(tmp_path, name, changes, message):
    write_log(tmp_path / "seed_1_goal_0", [3])
    write_log(tmp_path / name, [3], **changes)
    with pytest.raises(UserError, match=message):
        read(tmp_path)


def test_one_task_is_an_ordinary_dataset_and_several_are_not(tmp_path):
    for seed in range(3):
        write_log(tmp_path / f"seed_{seed}_goal_0_1", [3])
    assert len(next(Dataset(tmp_path / "seed_1_goal_0_1").blocks(SPEC)).reward) == 4
    with pytest.raises(UserError, match="holds 3 tasks"):
        next(Dataset(tmp_path).blocks(SPEC))
    with pytest.raises(UserError, match="does not hold several tasks"):
        select(tmp_path / "seed_1_goal_0_1")
    with pytest.raises(UserError, match="leaves 0 to train on"):
        select(tmp_path, **{"dataset.held_out_tasks": 3})


def test_a_saved_split_notices_every_change(tmp_path):
    for seed in (1, 2, 3, 4):
        write_log(tmp_path / f"data/seed_{seed}_goal_0_{seed}", [3])
    config = jaxwm.load_config("offline_meta:cpu", {"dataset.path": tmp_path / "data"})
    trained = tasks_of(config)
    first = trained.read(tmp_path / "data", SPEC)
    trained.save(tmp_path)
    weights = SimpleNamespace(path=tmp_path, spec=SPEC, is_export=False, description={})

    def restore(overrides):
        tasks_of(config.override(overrides)).restore(weights, overrides)

    restore({})
    restore({"dataset.path": tmp_path / "data/seed_*"})
    assert select(tmp_path / "data", **{"dataset.held_out_tasks": 3}).checksum != first.checksum
    with pytest.raises(UserError, match="seed_2_goal_0_2 would count as held out"):
        restore({"dataset.held_out_tasks": 3})
    with pytest.raises(UserError, match="recorded with action repeat 1"):
        select(tmp_path / "data", **{"env.action_repeat": 2})
    (tmp_path / "data/seed_4_goal_0_4").rename(tmp_path / "data/seed_4_goal_0_5")
    assert select(tmp_path / "data").checksum != first.checksum
    with pytest.raises(UserError, match="no longer those in"):
        restore({})


@settings(max_examples=30)
@given(st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=4), min_size=2, max_size=5))
def test_draws_hold_steps_and_whole_episodes_of_one_training_task(lengths):
    def blocks():
        for task, own in enumerate(lengths):
            for number, n in enumerate(own):
                seen = np.stack([np.full(n + 1, number), np.arange(n + 1)], 1)
                episode = recording.episode(
                    "", seen, np.zeros((n, 2)), np.full(n, task), False
                ).rows
                extras = {"task": np.full(n + 1, task)}
                yield episode._replace(observation={"state": seen}, extras=extras)

    tasks, rng = [Task(str(i), (i,)) for i in range(len(lengths))], np.random.default_rng(0)
    logs = TaskLogs(blocks(), rows.layout(SPEC, {"task": ()}), DatasetConfig(), rng, tasks, 1)
    longest = max(map(max, lengths))
    assert logs.sizes == (sum(map(sum, lengths[:-1])), sum(lengths[-1]), len(lengths) - 1, longest)
    sources = Sources(Replay(rows.layout(SPEC), 1, 1), logs)
    batch = sources.draw(Draw.of_tasks(60, 5, 2, longest), [rng]).map(lambda x: x[0])

    drawn = batch.extras["task"][:, 0].astype(int)
    assert set(drawn) == set(range(len(lengths) - 1))
    assert (batch.reward[:, 1::2] == drawn[:, None]).all() and batch.valid[:, :10].all()
    seen = batch.observation["state"]
    assert (seen[:, 1::2] - seen[:, ::2] == (0, 1)).all()
    contexts = zip(
        drawn.repeat(2),
        seen[:, 11::2].reshape(120, -1, 2),
        batch.valid[:, 11::2].reshape(120, -1),
        strict=True,
    )
    for task, then, valid in contexts:
        number = int(then[0, 0])
        assert then[valid].tolist() == [[number, t + 1] for t in range(lengths[task][number])]


@pytest.mark.parametrize(("source", "expected"), [("dataset", {0, 1, 2}), ("holdout", {3, 4})])
def test_windows_stay_on_one_side_of_the_held_out_tasks(tmp_path, source, expected):
    for number in range(5):
        write_log(tmp_path / f"seed_{number}_goal_{number}", [3, 4])
    dataset = Dataset(tmp_path)
    blocks = dataset.blocks(SPEC, by_task=True)
    layout = rows.layout(SPEC, {"task": ()})
    rng = np.random.default_rng(0)
    logs = TaskLogs(blocks, layout, DatasetConfig(), rng, dataset.tasks, held_out=2)
    batch = Sources(Replay(layout, 1, 1), logs).draw(Draw("windows", 500, 6, source), [rng])
    assert set(batch.extras["task"].ravel()) == expected
