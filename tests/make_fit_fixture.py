"""Stores a stopped fit and its controller in today's format: python -m tests.make_fit_fixture"""

import contextlib
import json
import shutil

import numpy as np

import jaxwm
from jaxwm import files
from tests.cli.test_fit import COLUMNS, controlled, tracking, write_log
from tests.helpers import FIXTURES, flags
from tests.make_release_fixture import strip_this_machine, train_most_of

SIZES = {"updates": 80, "agent.states": 1, "agent.past": 2, "agent.members": 2, "agent.hidden": 2}
BRIEF = {"report.page": False, "report.tensorboard": False, "keep_checkpoints": 1}

if __name__ == "__main__":
    (folder := FIXTURES / f"fit-{files.FORMAT_VERSION}").mkdir()
    with contextlib.chdir(folder):
        write_log("log.csv", rows=120)
        command = ["fit", "log.csv", *COLUMNS, *flags(SIZES | BRIEF | {"checkpoint_every": 100})]
        train_most_of(command, "run")
        controller = jaxwm.load_model("run").controller(tracking, 3, setpoint=18)
        controller.export("controller")
        np.save("steps.npy", controlled(controller, 3))
    (folder / "command.json").write_text(json.dumps(command, indent=2) + "\n")
    shutil.rmtree(folder / "run/videos")
    strip_this_machine(folder)
