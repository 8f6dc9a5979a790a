"""Stores a stopped run of LeWorldModel in today's format: python -m tests.make_goal_fixture"""

import contextlib
import json
import shutil

import numpy as np

import jaxwm
from jaxwm import files
from tests.helpers import FIXTURES, QUIET, flags
from tests.make_release_fixture import strip_this_machine, train_most_of

BRIEF = QUIET | {"report.page": False, "keep_checkpoints": 1, "dataset.episodes": 2}


def actions_of(run):
    """Of its policy, from one frame of its dataset to another."""
    frames, policy = (
        np.load(min(run.glob("dataset/*.npz")))["observation/image"],
        jaxwm.load_policy(run, trust=True),
    )
    return [policy.act(x, policy.initial_state(), goal=frames[-1])[0] for x in frames[:3]]


if __name__ == "__main__":
    (folder := FIXTURES / f"goals-{files.FORMAT_VERSION}").mkdir()
    command = ["train", "--config=lewm:debug", *flags(BRIEF)]
    with contextlib.chdir(folder):
        train_most_of(command, "run")
    np.save(folder / "actions.npy", actions_of(folder / "run"))
    (folder / "command.json").write_text(json.dumps(command, indent=2) + "\n")
    shutil.rmtree(folder / "run/videos", ignore_errors=True)
    strip_this_machine(folder)
