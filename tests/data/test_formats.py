"""Two known episodes, written as each foreign format has them, must load as the same rows."""

import json
import os
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxwm import UserError
from jaxwm.data.config import DatasetConfig
from jaxwm.data.dataset import Dataset
from jaxwm.data.formats import flat
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.pool import Pool
from jaxwm.envs.spaces import read_spec
from tests.data.samples import (
    EPISODES,
    EXPECTED,
    OBSERVATIONS,
    PICKLES,
    TABLE,
    WITHOUT_OUTCOMES,
    dreamer_rows,
    exorl_rows,
    hdf5,
    load,
    options_for,
    write_chunks,
    write_corro,
    write_d4rl,
    write_dreamer,
    write_exorl,
    write_imitation,
    write_json,
    write_look_alike,
    write_minari,
    write_mixed_precision,
    write_native,
    write_pickle,
    write_robomimic,
    write_shard,
)
from tests.helpers import FIXTURES, make_spec, stored_replay


@pytest.mark.parametrize(
    "write",
    [
        *(write_d4rl, write_look_alike, write_json, write_dreamer, write_exorl),
        *(write_shard, write_chunks, write_pickle, write_minari, write_mixed_precision),
        *(write_imitation, write_robomimic, write_corro, write_native),
    ],
)
def test_every_format_gives_the_same_rows_and_counts(tmp_path, write):
    path, options = write(tmp_path), options_for(write)
    assert load(path, **options) == EXPECTED
    counts = {"episodes": 2, "steps": 5, "terminated": 1, "dropped_rows": 0, "mean_return": 7.5}
    assert Dataset(path, DatasetConfig(**options)).summary().items() >= counts.items()


@pytest.mark.parametrize(
    ("changes", "options"),
    [({}, {}), *(({"timeouts": x}, {"episode_length": 3}) for x in (None, [0] * 5))],
)
def test_without_next_observations_a_timeout_is_dropped_and_a_terminal_is_unseen(
    tmp_path, changes, options
):
    path = hdf5(tmp_path, next_observations=None, **changes)
    found = load(path, **options)
    assert found == WITHOUT_OUTCOMES
    counts = {"steps": 5, "usable_steps": 4, "dropped_rows": 1, "mean_return": 7.5}
    assert Dataset(path, DatasetConfig(**options)).summary().items() >= counts.items()

    as_timeouts = options | {"terminals_are_timeouts": True}
    found = load(path, **as_timeouts)
    assert found["is_last"] == [0, 0, 1, 0, 1] and not any(found["is_terminal"])
    counts |= {"usable_steps": 3, "dropped_rows": 2, "terminated": 0}
    assert Dataset(path, DatasetConfig(**as_timeouts)).summary().items() >= counts.items()


def test_a_reset_after_a_terminal_is_not_taken_for_its_outcome(tmp_path):
    chain = {"next_observations": [*TABLE["observations"][1:], [1, 2]], "timeouts": None}
    found = load(hdf5(tmp_path, **chain, terminals=[0, 0, 1, 0, 0]))
    assert found["is_unseen"] == found["is_terminal"] == [0, 0, 0, 1, 0, 0, 0]
    assert found["observation/state"][3] == [0, 2]


def test_of_two_flagged_rows_both_are_steps_and_only_the_last_is_terminal(tmp_path):
    cart = gymnasium.make("CartPole-v1")
    seen, fell = [cart.reset(seed=0)[0]], False
    while not fell:
        observation, _, fell, *_ = cart.step(1)
        seen.append(observation)
    count = len(seen) - 1
    table = {
        "observations": seen[:-1] * 2,
        "actions": np.ones(2 * count),
        "rewards": np.ones(2 * count),
        "terminals": np.tile(np.arange(count) >= count - 2, 2),
        "episode_terminals": np.tile(np.arange(count) == count - 1, 2),
    }
    spec = read_spec(cart.observation_space, cart.action_space, None)
    found = load(hdf5(tmp_path, table), spec)
    assert found["reward"] == [0, *[1] * count] * 2
    assert found["is_terminal"] == found["is_unseen"] == [*[0] * count, 1] * 2
    np.testing.assert_array_equal(found["observation/state"][:count], seen[:-1])


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=6),
    st.booleans(),
    st.randoms(),
)
def test_each_step_of_a_table_is_one_pair_of_rows_in_any_order(
    tmp_path_factory, episodes, shuffles, random
):
    steps = [(e, t, t == n - 1 and fell) for e, (n, fell) in enumerate(episodes) for t in range(n)]
    if shuffles:
        random.shuffle(steps)
    table = {
        "observations": [[e, t] for e, t, _ in steps],
        "next_observations": [[e, t + 1] for e, t, _ in steps],
        "actions": [[2]] * len(steps),
        "rewards": [10 * e + t for e, t, _ in steps],
        "terminals": [fell for *_, fell in steps],
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flat, "_ROWS_PER_PIECE", 3)
        found = load(hdf5(tmp_path_factory.mktemp("table"), table))
    seen, ends = found["observation/state"], np.flatnonzero(~np.array(found["is_first"]))
    pairs = [(seen[i - 1], seen[i], found["reward"][i], found["is_terminal"][i]) for i in ends]
    assert pairs == [([e, t], [e, t + 1], 10 * e + t, fell) for e, t, fell in steps]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": None}, "'rewards' is missing"),
        ({"actions": [[0]] * 4}, "'actions' has shape .4, 1., but 'rewards' has 5"),
        ({"actions": [[0, 0]] * 5}, "'actions' has 2 entries"),
        ({"actions": [[9]] * 5}, "'actions' reaches 3.5 times the bounds"),
        ({"terminals": [0, 0, 0, 0, 0.5]}, "'terminals' holds values other than 0 and 1"),
        ({"rewards": [1, 2, 3, np.nan, 5]}, "episode 1: 'rewards' is not finite"),
        ({"rewards": np.ones((5, 2))}, "'rewards' has shape"),
        ({"timeouts": None, "next_observations": None}, "set dataset.episode_length"),
        (
            {"observations": np.ones((5, 3)), "next_observations": None},
            r"'observations' has shape \(3,\)",
        ),
    ],
)
def test_a_faulty_table_is_refused_with_its_name_key_and_cause(tmp_path, changes, message):
    with pytest.raises(UserError, match=f"data.bin.*{message}"):
        load(hdf5(tmp_path, **changes))


def test_options_skip_episodes_and_reinterpret_actions(tmp_path):
    path = hdf5(tmp_path, rewards=[1, np.inf, np.nan, 4, 5], actions=[[0.5]] * 4 + [[9]])
    assert load(path, skip_faulty=True, clip_actions=True)["action"] == [[0], [-0.75], [1]]
    assert load(path, skip_faulty=True, clip_actions=True, actions="scaled")["action"][1] == [0.5]
    assert Dataset(path, DatasetConfig(skip_faulty=True)).summary()["skipped"] == 1
    with pytest.raises(UserError, match="episode_length would do nothing"):
        load(path, episode_length=3)


@pytest.mark.parametrize(
    "write", [write_d4rl, write_json, write_dreamer, write_pickle, write_minari]
)
def test_a_file_that_was_cut_short_is_refused_by_name(tmp_path, write):
    path = write(tmp_path)
    largest = max((x for x in tmp_path.rglob("*") if x.is_file()), key=lambda x: x.stat().st_size)
    largest.write_bytes(largest.read_bytes()[: largest.stat().st_size // 2])
    with pytest.raises(UserError, match=f"cannot read {tmp_path}"):
        load(path, **PICKLES if write is write_pickle else {})


def test_an_ambiguous_or_short_episode_is_refused(tmp_path):
    arrays = dreamer_rows(EPISODES[0])
    for changes, message in (
        ({"action": np.roll(arrays["action"], -1)}, "unclear whether"),
        ({"is_last": [0, 1, 0, 1]}, "'is_last' marks more than one"),
        ({"step_type": [0, 2, 0, 2]}, "'step_type' marks more than one"),
        ({"vector": arrays["vector"][:-1]}, "'vector' has 3 rows, and should have 4"),
    ):
        np.savez(tmp_path / "episode.npz", **arrays | changes)
        with pytest.raises(UserError, match=f"episode.npz.*{message}"):
            load(tmp_path)
    hdf5(tmp_path)
    with pytest.raises(UserError, match=r"mixes HDF5 .data.bin. and npz .episode.npz."):
        load(tmp_path)


@pytest.mark.parametrize("key", ["observations", "next_observations"])
def test_a_missing_value_costs_its_own_episode_whole_and_no_other(tmp_path, key):
    values = np.array(TABLE[key], float)
    values[1, 0] = np.nan
    path = hdf5(tmp_path, **{key: values})
    assert load(path, skip_faulty=True) == {name: x[4:] for name, x in EXPECTED.items()}


@pytest.mark.parametrize(
    ("write", "key"),
    [(write_d4rl, "rewards"), (write_d4rl, "actions"), (write_shard, "observation")],
)
def test_damaged_compressed_data_is_refused_by_key(tmp_path, write, key):
    write(tmp_path)
    (path,) = tmp_path.iterdir()
    with h5py.File(path, "a") as file:
        column = file.create_dataset(key, data=file.pop(key)[:], compression="gzip")
        column.id.write_direct_chunk((0, 0), b"no gzip")
    with pytest.raises(UserError, match=f"cannot read '{key}' of {path}"):
        load(path)


def test_arrays_that_do_not_line_up_are_refused(tmp_path):
    shard = hdf5(tmp_path, exorl_rows(EPISODES[0]) | {"step_type": [0, 1, 2]})
    with pytest.raises(UserError, match="'step_type' has 3 rows, and should have 4"):
        load(shard)
    shard.unlink()
    (last,) = write_chunks(tmp_path).glob("*-aa-00-5.npz")
    arrays = dict(np.load(last))
    for vector, message in ((np.ones((7, 3)), "differ in size"), (np.ones((4, 2)), "has 4 rows")):
        np.savez(last, **arrays | {"vector": vector})
        with pytest.raises(UserError, match=f"{last.name}.*'vector' {message}"):
            load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dones": [1, 1]}, "'dones' marks more than one"),
        ({"actions": None}, "'actions' is not a list"),
        ({"obs": [[0, 0]] * 5, "actions": [[0]] * 4}, "more than dataset.episode_length"),
    ],
)
def test_a_faulty_pickled_episode_is_refused(tmp_path, changes, message):
    episode = {"obs": [[0, 0]] * 3, "actions": [[0]] * 2, "rewards": [0, 0]}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(episode | changes))
    with pytest.raises(UserError, match=f"a.pkl, episode 0.*{message}"):
        load(tmp_path, **PICKLES)


def test_a_lone_json_file_is_found_and_must_be_an_object(tmp_path):
    path = write_json(tmp_path).rename(tmp_path / "data.json")
    assert load(tmp_path) == load(tmp_path / "*.json") == EXPECTED
    path.write_text('["observations"]')
    with pytest.raises(UserError, match="must hold one JSON object"):
        load(path)


@pytest.mark.parametrize("key", ["total_episodes", "total_steps"])
def test_minari_metadata_must_agree_with_its_file(tmp_path, key):
    path = write_minari(tmp_path) / "data/metadata.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: 1}))
    with pytest.raises(UserError, match=f"'{key}' in metadata.json is 1"):
        load(path.parent)


def test_some_episodes_of_a_jaxwm_dataset_keep_its_action_repeat():
    dataset = Dataset(FIXTURES / "format-1/dataset/episode-*.npz")
    with pytest.raises(UserError, match="recorded with action repeat"):
        next(dataset.blocks(make_spec((2,), 1), EnvConfig(action_repeat=7)))


def test_a_vector_that_is_not_one_hot_is_refused(tmp_path):
    spec = read_spec(OBSERVATIONS, spaces.Discrete(3), None)
    assert load(hdf5(tmp_path, actions=[[0, 1, 0]] * 5), spec)["action"][1] == [0, 1, 0]
    with pytest.raises(UserError, match="neither indices nor one-hot"):
        load(hdf5(tmp_path, actions=[[1, 1, 0]] * 5), spec)


def test_a_pickle_runs_only_on_request_whatever_it_is_called(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "data.npz").write_bytes(pickle.dumps(Marker()))
    for options, message in (({}, "allow_pickle"), ({"allow_pickle": True}, "episode_length")):
        with pytest.raises(UserError, match=message):
            load(tmp_path / "data.npz", **options)
    assert not (tmp_path / "ran").exists()


def test_a_flat_vector_is_split_in_the_environments_own_order(tmp_path):
    with Pool(EnvConfig("dmc/walker-walk", "state")) as pool:
        spec = pool.spec
    vectors = {"observations": [range(24)], "next_observations": [range(24)], "actions": [[0] * 6]}
    found = load(hdf5(tmp_path, vectors | {"rewards": [0], "terminals": [0]}), spec)
    assert found["observation/height"][0] == [14] and found["observation/orientations"][0][0] == 0


def test_stacked_channels_first_frames_and_discrete_actions(tmp_path):
    spec = read_spec(spaces.Box(0, 255, (8, 10, 3), np.uint8), spaces.Discrete(3, start=-1), None)
    frames = np.random.default_rng(0).integers(256, size=(3, 9, 8, 10), dtype=np.uint8)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"obs": list(frames), "actions": [1, -1]}))
    found = load(tmp_path, spec, **PICKLES)
    np.testing.assert_array_equal(found["observation/image"], frames[:, 6:].transpose(0, 2, 3, 1))
    assert found["action"] == [[0, 0, 0], [0, 0, 1], [1, 0, 0]] and found["is_terminal"][-1]


def test_a_run_folder_gives_its_replay():
    run = FIXTURES / "format-1/run"
    (replay,), found = stored_replay(run), load(run, make_spec((2,), 1))
    replay.is_last[-1] = True
    assert found == {name: x.tolist() for name, x in replay.named().items()}


def test_an_unmarked_reset_is_counted_as_a_jump(tmp_path):
    table = {"observations": np.arange(99)[:, None] % 50, "actions": np.zeros((99, 1))}
    path = hdf5(tmp_path, table | dict.fromkeys(("rewards", "terminals", "timeouts"), np.zeros(99)))
    assert Dataset(path, DatasetConfig(strict=False)).summary()["suspicious_jumps"] == 1


def test_a_table_is_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(flat, "_ROWS_PER_PIECE", 1000)
    table = {"observations": np.ones((50_000, 40)), "actions": np.zeros((50_000, 1))}
    flags = {"rewards": np.zeros(50_000), "terminals": np.arange(50_000) % 100 == 99}
    path = hdf5(tmp_path, table | flags | {"timeouts": np.zeros(50_000)})
    tracemalloc.start()
    steps = Dataset(path).summary()["steps"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert steps == 50_000 and peak < path.stat().st_size / 2


def test_reading_needs_no_jax(tmp_path):
    code = "import sys, jaxwm.main as m; sys.exit(m.main(sys.argv[1:]) or 'jax' in sys.modules)"
    command = [sys.executable, "-c", code, "dataset", "info", write_d4rl(tmp_path), "--json"]
    assert json.loads(subprocess.check_output(command))["format"] == "D4RL HDF5"


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "sizes", "limit", "expected"),
    [
        (
            "minari/D4RL/door/human-v2",
            (39, 28),
            1,
            {"episodes": 25, "steps": 6729, "truncated": 25},
        ),
        (
            "flat_hdf5/pendulum_random_v1.1.0.h5",
            (3, 1),
            2,
            {"episodes": 500, "steps": 99_500, "mean_return": pytest.approx(-1224, abs=0.5)},
        ),
    ],
)
def test_real_files(name, sizes, limit, expected):
    """The files are too large to keep here. github.com/AgileRL/AgileRL has them at 549d85e."""
    path = Path(os.environ.get("JAXWM_TEST_DATA", "missing")) / name
    if not path.exists():
        pytest.skip(f"JAXWM_TEST_DATA names no folder that holds {name}")
    summary = Dataset(path).summary()
    assert {key: summary[key] for key in expected} == expected
    spec = read_spec(spaces.Box(-9, 9, sizes[:1]), spaces.Box(-limit, limit, sizes[1:]), None)
    assert len(load(path, spec)["reward"]) == summary["usable_steps"] + summary["episodes"]
