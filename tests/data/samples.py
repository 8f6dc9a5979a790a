"""Two known episodes, and a writer of them for each format."""

import json
import pickle
import shutil
import warnings
import zipfile

import h5py
import numpy as np
import pytest
from gymnasium import spaces

from jaxwm.data import rows
from jaxwm.data.config import DatasetConfig
from jaxwm.data.dataset import Dataset
from jaxwm.data.formats import native
from jaxwm.data.rows import Rows
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.spaces import read_spec
from tests.helpers import FIXTURES

OBSERVATIONS, ACTIONS = spaces.Box(-np.inf, np.inf, (2,), np.float64), spaces.Box(0, 4, (1,))
SPEC = read_spec(OBSERVATIONS, ACTIONS, None)
# The first is cut off by a time limit of three, and the second terminates.
EPISODES = [
    {
        "seen": [[0, 0], [0, 1], [0, 2], [0, 3]],
        "did": [[0], [1], [4]],
        "got": [1, 2, 3],
        "fell": False,
    },
    {"seen": [[1, 0], [1, 1], [1, 2]], "did": [[3], [2]], "got": [4, 5], "fell": True},
]
EXPECTED = {
    "observation/state": [[0, 0], [0, 1], [0, 2], [0, 3], [1, 0], [1, 1], [1, 2]],
    "action": [[0], [-1], [-0.5], [1], [0], [0.5], [0]],
    "reward": [0, 1, 2, 3, 0, 4, 5],
    "is_first": [1, 0, 0, 0, 1, 0, 0],
    "is_last": [0, 0, 0, 1, 0, 0, 1],
    "is_terminal": [0, 0, 0, 0, 0, 0, 1],
    "is_unseen": [0] * 7,
}
TABLE = {
    "observations": [x for e in EPISODES for x in e["seen"][:-1]],
    "next_observations": [x for e in EPISODES for x in e["seen"][1:]],
    "actions": [x for e in EPISODES for x in e["did"]],
    "rewards": [x for e in EPISODES for x in e["got"]],
    "terminals": [0, 0, 0, 0, 1],
    "timeouts": [0, 0, 1, 0, 0],
}
# The step before the time limit is dropped, and the terminal observation is unseen.
WITHOUT_OUTCOMES = {
    "observation/state": [[0, 0], [0, 1], [0, 2], [1, 0], [1, 1], [1, 1]],
    "action": [[0], [-1], [-0.5], [0], [0.5], [0]],
    "reward": [0, 1, 2, 0, 4, 5],
    "is_first": [1, 0, 0, 1, 0, 0],
    "is_last": [0, 0, 1, 0, 0, 1],
    "is_terminal": [0, 0, 0, 0, 0, 1],
    "is_unseen": [0, 0, 0, 0, 0, 1],
}
PICKLES = {"allow_pickle": True, "episode_length": 3}


def load(path, spec=SPEC, **options):
    blocks = Dataset(path, DatasetConfig(**options)).blocks(spec)
    return {name: x.tolist() for name, x in rows.concatenate(list(blocks)).named().items()}


def hdf5(folder, table=TABLE, name="data.bin", **changes):
    with h5py.File(folder / name, "w") as file:
        for key, values in (table | changes).items():
            if values is not None:
                file[key] = np.asarray(values, np.float32)
        if "step_type" not in table:
            file["metadata/algorithm"] = "SAC"
    return folder / name


def dreamer_rows(episode):
    count = len(episode["seen"])
    return {
        "vector": np.array(episode["seen"], np.float32),
        "action": np.array([[2], *episode["did"]]) / 2 - 1,
        "reward": np.array([0, *episode["got"]], np.float32),
        "is_first": np.arange(count) == 0,
        "is_terminal": (np.arange(count) == count - 1) & episode["fell"],
    }


def exorl_rows(episode):
    x = dreamer_rows(episode)
    columns = {"reward": x["reward"][:, None], "discount": 1.0 - x["is_terminal"][:, None]}
    return {
        "observation": x["vector"],
        "action": x["action"],
        "physics": x["vector"] + 7,
        **columns,
    }


def write_d4rl(folder):
    return hdf5(folder, rewards=np.reshape(TABLE["rewards"], (5, 1)))


def write_mixed_precision(folder):
    (folder / "metadata.json").write_text("{}")
    with h5py.File(hdf5(folder, observations=None), "a") as file:
        file["observations"] = np.array(TABLE["observations"]) * (1 + 1e-12)
    return folder


def write_look_alike(folder):
    return hdf5(folder, timeouts=None, episode_terminals=[0, 0, 1, 0, 1])


def write_json(folder):
    table = {key: x for key, x in TABLE.items() if key != "timeouts"}
    text = json.dumps(table | {"terminals": [[bool(x)] for x in TABLE["terminals"]]}, indent=1)
    (folder / "data.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    return folder / "data.txt"


def write_dreamer(folder):
    for number, episode in enumerate(EPISODES):
        np.savez_compressed(folder / f"20220101T00000{number}-abc-3.npz", **dreamer_rows(episode))
    (folder / "._20220101T000000-abc-3.npz").write_text("from a Mac")
    (folder / "README").write_text("notes")
    return folder


def write_exorl(folder):
    (folder / "buffer").mkdir()
    for number, episode in zip((2, 10), EPISODES, strict=True):
        np.savez(folder / f"buffer/episode_{number}_3.npz", **exorl_rows(episode))
    return folder


def write_shard(folder):
    parts = list(map(exorl_rows, EPISODES))
    table = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    remarks = {"version": 1, "notes/seeds": [3]}
    hdf5(folder, table | remarks | {"step_type": [0, 1, 1, 2, 0, 1, 2]}, "shard_1.hdf5")
    return folder


def write_chunks(folder):
    parts = list(map(dreamer_rows, EPISODES))
    stream = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    stream["action"] = np.roll(stream["action"], -1, 0)
    # The first chunk was also saved while it was open, and the last has unused room.
    spans = {"2T2-zz-aa-2": [0, 1], "2T2-zz-00-1": [0], "2T1-aa-00-5": [2, 3, 4, 5, 6, 0, 1]}
    for name, span in spans.items():
        np.savez(folder / f"2024010{name}.npz", **{key: x[span] for key, x in stream.items()})
    return folder


def write_pickle(folder):
    episodes = [
        {
            "obs": [{"ob": np.array(x)} for x in e["seen"]],
            "actions": [{"ac": np.array(x)} if e["fell"] else x for x in e["did"]],
            "rewards": e["got"],
            "dones": [False] * (len(e["got"]) - 1) + [True],
        }
        for e in EPISODES
    ]
    (folder / "a_1.pkl").write_bytes(pickle.dumps(episodes[:1]))
    (folder / "a_2.pkl").write_bytes(pickle.dumps(episodes[1]))
    return folder / "a_*.pkl"


def write_minari(folder, mission=None):
    """With a `mission`, each observation is a dict that also holds this text."""
    minari = pytest.importorskip("minari")
    space = spaces.Dict(state=OBSERVATIONS, mission=spaces.Text(20)) if mission else OBSERVATIONS

    def observed(seen):
        state = np.array(seen, float)
        return {"state": state, "mission": [mission] * len(seen)} if mission else state

    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations=observed(e["seen"]),
            actions=np.array(e["did"], np.float32),
            rewards=e["got"],
            terminations=[False] * (len(e["got"]) - 1) + [e["fell"]],
            truncations=[False] * (len(e["got"]) - 1) + [True],
            infos={},
        )
        for e in EPISODES
    ]
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setenv("MINARI_DATASETS_PATH", str(folder))
        minari.create_dataset_from_buffers(
            "toy-v0", buffers, observation_space=space, action_space=ACTIONS
        )
    return folder / "toy-v0"


def write_baselines(folder):
    """It has no next observations, so it loads as `WITHOUT_OUTCOMES`."""
    np.savez(
        folder / "expert.npz",
        obs=np.array(TABLE["observations"], np.float32),
        actions=np.array(TABLE["actions"], np.float32),
        rewards=np.array(TABLE["rewards"], float),
        episode_returns=[6.0, 9.0],
        episode_starts=[True, False, False, True, False],
    )
    return folder / "expert.npz"


def write_imitation(folder, infos=({},) * 5):
    np.savez_compressed(
        folder / "final.npz",
        obs=np.array(EXPECTED["observation/state"], np.float32),
        acts=np.array(TABLE["actions"], np.float32),
        infos=np.array(infos),
        terminal=[True, True],  # A time limit sets it too.
        indices=[3],
        rews=np.array(TABLE["rewards"], float),
    )
    return folder / "final.npz"


def write_robomimic(folder, groups=("obs", "next_obs")):
    with h5py.File(folder / "low_dim.hdf5", "w") as file:
        file["mask/train"] = np.array(["demo_2"], "S")
        for name, episode in zip(("demo_2", "demo_10"), EPISODES, strict=True):
            demo, seen = file.create_group(f"data/{name}"), np.array(episode["seen"], float)
            for group, values in zip(groups, (seen[:-1], seen[1:]), strict=False):
                demo[f"{group}/object"] = values
                demo[f"{group}/robot0_eef_pos"] = np.ones((len(values), 3))
            demo["actions"], demo["rewards"] = episode["did"], episode["got"]
            demo["states"] = np.ones((len(seen) - 1, 9))
            demo["dones"] = [int(episode["fell"])] * (len(seen) - 1)  # Wherever it is solved.
    return folder / "low_dim.hdf5"


def write_corro(folder):
    (task := folder / "seed_1_goal_0.5").mkdir()
    names = {"observations": "obs", "next_observations": "next_obs"}
    scaled = {"actions": np.array(TABLE["actions"]) / 2 - 1}
    for key, values in (TABLE | scaled).items():
        np.save(task / f"{names.get(key, key)}.npy", values)
    return folder


def write_native(folder):
    native.write_header(folder, SPEC, EnvConfig("gym/Toy-v0"))
    arrays = {k: np.array(EXPECTED[k], dtype) for k, (_, dtype) in rows.layout(SPEC).items()}
    for number, episode in enumerate(rows.split_episodes(Rows.from_named(arrays))):
        native.write_episode(folder, number, episode)
    return folder


def copy_run(folder):
    """The released run, without the weights."""
    ignored = shutil.ignore_patterns("arrays")
    return shutil.copytree(FIXTURES / "format-1/run", folder / "run", ignore=ignored)


def rewrite(path, change):
    """Replaces the arrays of an npz or HDF5 file, by their paths, with `change` of them."""
    if zipfile.is_zipfile(path):
        with np.load(path, allow_pickle=True) as archive:
            arrays = change(dict(archive))
        with path.open("wb") as file:
            np.savez(file, **arrays)
        return
    with h5py.File(path) as file:
        file.visit((names := []).append)
        arrays = change({x: file[x][()] for x in names if isinstance(file[x], h5py.Dataset)})
    with h5py.File(path, "w") as file:
        file.update(arrays)


def options_for(write):
    """What a format needs to be told."""
    unmarked = {"episode_length": 3} if write in (write_baselines, write_imitation) else {}
    return PICKLES if write is write_pickle else unmarked
