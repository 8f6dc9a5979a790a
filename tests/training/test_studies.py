"""What a study needs from Python: a callback, a status, a function as the task, and targets."""

import functools
import json
import shutil
import socket
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import jaxwm
from jaxwm import UserError, files
from jaxwm.main import main
from jaxwm.runs import status
from tests import toys
from tests.helpers import assert_same_run, small, stopping_at

pytestmark = pytest.mark.usefixtures("without_pages")


def state_of(run):
    return status.read(run)[1:4]


def test_a_callback_sees_every_row_and_true_stops_a_run_that_then_resumes_exactly(tmp_path):
    rows = []
    whole = jaxwm.train(small(), tmp_path / "whole", lambda row: rows.append(row) or len(rows))
    assert rows == jaxwm.read_metrics(str(whole)) and state_of(whole) == ("finished", 120, 120)

    stopped = jaxwm.train(small(), tmp_path / "part", lambda row: np.bool_("eval/return" in row))
    assert state_of(stopped) == ("stopped", 60, 120)
    assert jaxwm.evaluate(stopped)["mean_return"] == jaxwm.read_metrics(stopped)[-1]["eval/return"]
    assert len(jaxwm.evaluate(stopped, episodes=3)["returns"]) == 3
    assert_same_run(jaxwm.train(small(), stopped), whole)


def test_an_error_in_a_callback_is_raised_once_the_run_is_saved(tmp_path):
    with pytest.raises(KeyError, match="eval/retrun"):
        jaxwm.train(small(), tmp_path, lambda row: row["env_steps"] > 30 and row["eval/retrun"])
    assert jaxwm.evaluate(tmp_path)["step"] == 40


def test_status_tells_the_four_states_apart(tmp_path, capsys):
    seen = []
    finished = tmp_path / "a"
    jaxwm.train(small(), finished, lambda _: seen.append(state_of(finished)[0]))
    with stopping_at(30), pytest.raises(jaxwm.Interrupted):
        jaxwm.train(small(), tmp_path / "b")
    faulty = {
        "env__name": "tests.toys:DiscreteCounter",
        "env__options": {"fault": "raise", "at": 5},
    }
    with pytest.raises(UserError):
        jaxwm.train(small(**faulty), tmp_path / "c")
    capsys.readouterr()
    assert main(["status", str(tmp_path), "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert set(seen) == {"running"} and [x["state"] for x in listed] == [
        "finished",
        "stopped",
        "failed",
    ]
    assert listed[0] == {"run": str(finished), "state": "finished", "step": 120, "budget": 120}
    assert listed[2]["step"] == 4 and "gripper" in listed[2]["error"]
    assert main(["status", str(tmp_path / "nothing")]) == 2

    for run, state in (finished, "finished"), (tmp_path / "b", "stopped"):
        (run / status.FILE_NAME).unlink()  # As in release 0.1.0.
        assert state_of(run)[0] == state


def test_a_run_whose_process_is_gone_or_long_silent_has_stopped(tmp_path):
    code = f"from jaxwm.runs.status import *; Heartbeat(Path({str(tmp_path)!r}), 9).start(4)"
    subprocess.run([sys.executable, "-c", code], check=True)
    files.write_json(tmp_path / "config.json", {"steps": 9})
    assert state_of(tmp_path) == ("stopped", 0, 9)  # It has saved nothing.
    content = files.read_json(path := tmp_path / status.FILE_NAME) | {"process": ["far", 1, 0]}
    for age, state in (0, "running"), (3600, "stopped"):
        files.write_json(path, content | {"time": content["time"] - age})
        assert state_of(tmp_path)[0] == state


def test_the_page_reloads_while_the_run_is_live_and_says_why_it_failed(tmp_path, monkeypatch):
    monkeypatch.undo()
    page, seen = tmp_path / "report.html", []
    options = {"fault": "raise", "at": 5, "during": [1]}
    config = small(env__name="tests.toys:DiscreteCounter", env__options=options)
    with pytest.raises(UserError):
        jaxwm.train(config, tmp_path, lambda _: seen.append(page.read_text()))
    assert 'class="state running"' in seen[0] and "refresh" in seen[0]
    text = page.read_text()
    assert (
        'class="state failed"' in text and "&#x27;gripper&#x27;" in text and "refresh" not in text
    )


def test_an_importable_function_is_stored_by_its_name():
    assert repr(small(env__name=toys.Bandit).env) == repr(small().env)


def test_any_function_is_a_task_also_in_a_worker_and_must_be_given_again(tmp_path, capsys):
    for number, make in enumerate([lambda: toys.Bandit(4), functools.partial(toys.Bandit, 4)]):
        run = jaxwm.train(small(env__name=make, env__workers=not number), tmp_path / str(number))
        assert jaxwm.evaluate(run, overrides={"env.name": make, "env.workers": False})[
            "lengths"
        ] == [4, 4]
        with pytest.raises(UserError, match="pass it again"):
            jaxwm.evaluate(run, overrides={"env.workers": False})
    assert "will need env.name again" in capsys.readouterr().err


class Dial(toys.Bandit):
    def step(self, action):
        return *super().step(action)[:4], {"t": self.t, "pair": np.eye(2, dtype=bool)[action + 1]}


def test_info_targets_reach_the_replay_beside_their_own_step(tmp_path):
    config = small(env__name=Dial, env__info_targets={"pair": 2, "t": 1}, steps=12)
    (chunk,) = jaxwm.train(config, tmp_path / "run").glob("replay/*.npz")
    rows = np.load(chunk)
    assert rows["extras/info/t"].ravel().tolist() == [*range(11), 0, 1, 2]
    np.testing.assert_array_equal(rows["extras/has_info"], ~rows["is_first"])
    np.testing.assert_array_equal(rows["extras/info/pair"], rows["action"])
    for targets, message in ({"mood": 1}, "has only"), ({"t": 2}, "expected 2 finite numbers"):
        with pytest.raises(UserError, match=message):
            jaxwm.train(config.override({"env.info_targets": targets}), tmp_path / "other")


def test_a_callback_may_answer_with_an_array_or_exit(tmp_path):
    run = jaxwm.train(small(), tmp_path / "a", lambda row: jnp.array(row["env_steps"]) >= 40)
    assert state_of(run) == ("stopped", 40, 120)
    with pytest.raises(SystemExit, match="3"):
        jaxwm.train(small(), tmp_path / "b", lambda row: row["env_steps"] >= 40 and sys.exit(3))
    assert_same_run(tmp_path / "b", run)


def test_a_search_that_is_run_again_sees_the_same_rows_and_prunes_the_same(tmp_path):
    def search():
        seen = []
        for end in (1000, 60):
            jaxwm.train(
                small(),
                tmp_path / str(end),
                lambda row, end=end: seen.append(row) or row["env_steps"] >= end,
            )
        return seen

    assert search() == search() and state_of(tmp_path / "60") == ("stopped", 60, 120)


def test_status_believes_the_checkpoints_of_a_killed_run_and_survives_damage(tmp_path, capsys):
    killed = jaxwm.train(small(), tmp_path / "a")
    empty, broken = (shutil.copytree(killed, tmp_path / name) for name in "bc")
    dead = {"state": "running", "step": 0, "process": [socket.gethostname(), 1, 0]}
    files.write_json(killed / status.FILE_NAME, files.read_json(killed / status.FILE_NAME) | dead)
    for path in (empty / status.FILE_NAME, broken / status.FILE_NAME, broken / "config.json"):
        path.write_text("")
    capsys.readouterr()
    assert main(["status", str(tmp_path), "--json"]) == 0
    states = [(x["state"], x["step"]) for x in json.loads(capsys.readouterr().out)]
    assert states == [("finished", 120), ("finished", 120), ("failed", 0)]
