"""A dataset is read as what it is, and only for the task that it is of."""

import dataclasses

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec, WrapperSpec

import jaxwm
from jaxwm import UserError
from jaxwm.data import rows
from jaxwm.data.agreement import Agreement
from jaxwm.data.config import DatasetConfig
from jaxwm.data.dataset import Dataset
from jaxwm.data.draws import Draw, Sources
from jaxwm.data.formats import native
from jaxwm.data.recording import Contents, Task
from jaxwm.data.selection import Selection, TaskLogs
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.spaces import read_spec
from jaxwm.training import dataset_maker
from tests.data import samples
from tests.data.samples import EPISODES, EXPECTED, OBSERVATIONS, SPEC, TABLE, hdf5, load
from tests.helpers import make_spec

PENDULUM = EnvConfig("gym/Pendulum-v1", "state", episode_steps=200)
WALKER = EnvConfig("dmc/walker-walk", "state", action_repeat=2)


def lengths(path, env, spec=SPEC, **options):
    blocks = Dataset(path, DatasetConfig(**options)).blocks(spec, env)
    return [len(x.reward) - 1 for block in blocks for x in rows.split_episodes(block)]


def table(count, terminals=(), timeouts=(), state=(0.0, 0.0)):
    marks = {"terminals": terminals, "timeouts": timeouts}
    steps = {"observations": np.tile(state, (count, 1)), "actions": np.ones((count, 1))}
    flags = {key: np.isin(np.arange(count), at) for key, at in marks.items()}
    return steps | flags | {"rewards": np.ones(count)}


@pytest.mark.parametrize("timeouts", [(), (799,)])
def test_time_limits_that_were_never_marked_are_asked_for(tmp_path, timeouts):
    path = hdf5(tmp_path, table(800, timeouts=timeouts))
    with pytest.raises(UserError, match=r"set dataset\.episode_length"):
        lengths(path, PENDULUM)
    assert lengths(path, PENDULUM, episode_length=200) == [199] * 4


def test_endings_must_be_those_of_the_task(tmp_path):
    path = hdf5(tmp_path, table(400, terminals=(199, 399)))
    with pytest.raises(UserError, match=r"2 episodes that terminate.*terminals_are_timeouts"):
        lengths(path, PENDULUM)
    assert lengths(path, PENDULUM, terminals_are_timeouts=True) == [199] * 2
    assert lengths(path, PENDULUM, strict=False) == [200] * 2
    walker = EnvConfig("gym/Walker2d-v5", "state", episode_steps=1000)
    assert lengths(hdf5(tmp_path, table(9, terminals=(8,), state=(1.2, 0))), walker) == [9]
    with pytest.raises(UserError, match="1 of 1 episodes that do not terminate where"):
        lengths(hdf5(tmp_path, table(9, timeouts=(8,))), walker)


def test_ogbenchs_masks_decide_what_terminates(tmp_path):
    own = {"terminals": [0, 0, 1, 0, 1], "timeouts": None, "masks": [1, 1, 1, 1, 0]}
    assert load(hdf5(tmp_path, **own)) == EXPECTED
    np.savez(tmp_path / "a.npz", **{k: x for k, x in (TABLE | own).items() if x})
    assert load(tmp_path / "a.npz") == EXPECTED
    raw = {"observations": EXPECTED["observation/state"], "terminals": EXPECTED["is_last"]}
    np.savez(tmp_path / "a.npz", **raw, actions=[[0], [1], [4], [0], [3], [2], [0]], qpos=[0] * 7)
    assert load(tmp_path / "a.npz") == EXPECTED | dict.fromkeys(("reward", "is_terminal"), [0] * 7)


def test_mbrl_libs_buffer_is_read(tmp_path):
    names = "obs", "next_obs", "action", "reward", "terminated", "truncated"
    arrays = dict(zip(names, TABLE.values(), strict=True))
    np.savez(tmp_path / "replay_buffer.npz", **arrays, trajectory_indices=[])
    assert load(tmp_path) == EXPECTED


def write_episodes(folder, *steps):
    for number, count in enumerate(steps):
        episode = {"seen": np.ones((count + 1, 2)), "did": [[1]] * count, "fell": False}
        episode["got"] = [10 / max(count, 1)] * count
        np.savez(folder / f"{number}.npz", **samples.exorl_rows(episode))
    return folder


@pytest.mark.parametrize(
    ("steps", "repeat", "cause"),
    [
        (1000, 2, "implies action repeat 1, but"),
        (500, 1, "implies action repeat 2, but"),
        (30, 2, r"set dataset\.action_repeat"),
    ],
)
def test_an_unrecorded_repeat_is_inferred_or_asked_for(tmp_path, steps, repeat, cause):
    path, env = write_episodes(tmp_path, steps), dataclasses.replace(WALKER, action_repeat=repeat)
    with pytest.raises(UserError, match=cause):
        lengths(path, env)
    assert lengths(path, env, action_repeat=repeat) == [steps]
    assert lengths(path, dataclasses.replace(env, action_repeat=3 - repeat)) == [steps]


def test_rewards_that_the_task_cannot_pay_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"reward of 2\.5, and .* pays from 0 to 2"):
        lengths(write_episodes(tmp_path, 4), WALKER, action_repeat=2)


def test_an_episode_with_no_step_is_counted_apart(tmp_path):
    summary = Dataset(write_episodes(tmp_path, 2, 0, 5, 1)).summary()
    assert (summary["episodes"], summary["empty_episodes"], summary["mean_return"]) == (3, 1, 10)


def test_minaris_declared_bounds_must_be_the_tasks(tmp_path):
    path, env = samples.write_minari(tmp_path), EnvConfig("a:b")
    wider = read_spec(OBSERVATIONS, spaces.Box(-4, 8, (1,)), None)
    with pytest.raises(
        UserError, match=r"declares its action as 1 continuous, from \[0\] to \[4\]"
    ):
        lengths(path, env, wider)
    assert lengths(path, env) == lengths(path, env, wider, actions="environment") == [3, 2]


@pytest.mark.parametrize(
    ("recorded", "own", "conflict"),
    [
        ({}, {}, None),
        ({"kwargs": {"g": 10.0, "render_mode": "human"}}, {}, None),
        ({}, {"g": 10}, None),
        ({"kwargs": {"g": 2.0}}, {}, r"env\.options\.g=2\.0"),
        ({}, {"g": 2}, r"env\.options\.g=10\.0"),
        (
            {"additional_wrappers": (WrapperSpec("ClipReward", "a:b", {}),)},
            {},
            "wrapper ClipReward",
        ),
    ],
)
def test_minaris_record_of_its_environment_is_compared(tmp_path, recorded, own, conflict):
    contents = Contents("Minari", (), gym_spec=EnvSpec("Pendulum-v1", **recorded))
    arguments = (
        tmp_path,
        contents,
        DatasetConfig(),
        dataclasses.replace(PENDULUM, options=own),
        SPEC,
    )
    if conflict:
        with pytest.raises(UserError, match=conflict):
            Agreement(*arguments)
    else:
        Agreement(*arguments).finish()


@pytest.mark.parametrize(
    ("recorded", "own", "conflict"),
    [
        (EnvConfig("gym/Walker2d-v5"), EnvConfig("gym/HalfCheetah-v5"), "env.name=gym/Walker2d-v5"),
        (EnvConfig("a:b", options={"mass": 2}), EnvConfig("a:b"), "env.options.mass=2"),
        (EnvConfig("a:b"), EnvConfig("a:b", options={"mass": 2}), "no env.options.mass"),
        (EnvConfig("a:b", task_vector=(1.0,)), EnvConfig("a:b"), "env.task_vector=1.0"),
    ],
)
def test_another_tasks_data_is_refused_unless_that_is_meant(tmp_path, recorded, own, conflict):
    folder = samples.write_native(tmp_path)
    native.write_header(folder, SPEC, recorded)
    with pytest.raises(UserError, match=f"was recorded with {conflict}.*strict=false"):
        lengths(folder, own)
    assert lengths(folder, own, strict=False) == [len(x["got"]) for x in EPISODES]


def test_info_names_the_keys_that_only_some_episodes_have(tmp_path):
    path = samples.write_robomimic(tmp_path)
    samples.rewrite(
        path, lambda x: {k: v for k, v in x.items() if not k.endswith("obs/object") or "10" in k}
    )
    assert Dataset(path).summary()["uneven_keys"] == ["object"]


@pytest.mark.parametrize("quality", ["replay", "medium-replay"])
def test_a_replay_that_becomes_a_dataset_has_room_for_every_step(quality):
    config = jaxwm.load_config("sac:debug", {"steps": 1000, "replay.capacity": 100})
    assert dataset_maker.behaviour(config, quality).replay.capacity == 2000


def episode(task):
    """Ten steps, each of which pays its number."""
    layout = rows.layout(make_spec(), {rows.TASK: ()})
    own = rows.blank(layout, 11)
    own.is_first[0] = own.is_last[-1] = True
    own.reward[:], own.extras[rows.TASK][:] = np.arange(11), task
    return own


def drawn(selection, kind, length=2):
    sources, draw = Sources(selection.rows, selection), Draw(kind, 500, length, "dataset")
    batch = sources.draw(draw, [np.random.default_rng(0)])
    return batch.map(lambda x: x[:, :, 1:][(batch.valid & ~batch.is_first)[:, :, 1:]])


@pytest.mark.parametrize("kind", ["steps", "survey", "windows"])
def test_every_kind_of_draw_gives_only_what_is_selected(kind):
    layout, rng = rows.layout(make_spec(), {rows.TASK: ()}), np.random.default_rng(0)
    tasks = [Task(str(i), (i,)) for i in range(4)]
    logs = TaskLogs(map(episode, range(4)), layout, DatasetConfig(), rng, tasks, held_out=2)
    assert set(drawn(logs, kind).extras[rows.TASK]) == {0, 1}
    halves = Selection([episode(0)], layout, DatasetConfig(span=(0.5, 1)), rng)
    assert set(drawn(halves, kind, 4 if kind == "windows" else 2).reward) == {6, 7, 8, 9, 10}
    fifths = Selection([episode(0)], layout, DatasetConfig(subsample=5), rng)
    assert np.diff(np.unique(drawn(fifths, kind).reward)).tolist() == [5]
