"""No score comes from episodes that were used to learn or to choose."""

import json
from unittest import mock

import pytest

import jaxwm
from jaxwm import UserError
from jaxwm.data.dataset import Dataset
from jaxwm.evaluation.evaluate import Recorder, Request, score
from jaxwm.inference.exporting import export
from tests.helpers import small


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return jaxwm.train(small(report__page=False), tmp_path_factory.mktemp("run"))


def test_a_recording_starts_where_no_evaluation_or_other_recording_does(run, tmp_path):
    usual = jaxwm.evaluate(run, 10)["seeds"]
    recorded = [
        score(Request(run, episodes=10, step=step, record=tmp_path / str(step)))["seeds"]
        for step in (100, 120)
    ]
    assert len({*usual, *recorded[0], *recorded[1]}) == 30


def test_the_best_checkpoint_and_its_export_are_scored_on_other_episodes(run, tmp_path):
    export(run, tmp_path / "best", "best")
    best, exported = jaxwm.evaluate(run, step="best"), jaxwm.evaluate(tmp_path / "best")
    assert set(best["seeds"]).isdisjoint(jaxwm.evaluate(run)["seeds"])
    assert (exported["seeds"], exported["returns"]) == (best["seeds"], best["returns"])


@pytest.mark.parametrize("record", ["data", "out/data"])
def test_a_recording_that_fails_leaves_nothing(run, tmp_path, record):
    request, add = (
        Request(run, episodes=10, record=tmp_path / record, out=tmp_path / "out"),
        Recorder.add,
    )

    def failing(recorder, episode):
        if episode.number == 3:
            raise UserError("the plant has tripped")
        add(recorder, episode)

    with mock.patch.object(Recorder, "add", failing), pytest.raises(UserError, match="tripped"):
        score(request)
    assert not any(tmp_path.iterdir())
    assert score(request)["folder"] == str(tmp_path / "out")
    assert Dataset(tmp_path / record).summary()["episodes"] == 10
    assert len(json.loads((tmp_path / "out/result.json").read_text())["returns"]) == 10
