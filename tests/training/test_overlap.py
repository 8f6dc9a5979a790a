"""Learning while the environments step."""

import dataclasses
import itertools
import time
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

import jaxwm
from jaxwm.envs.pool import Worker
from jaxwm.reporting.timing import Stopwatch
from jaxwm.training.learner import MetricAccumulator
from tests.helpers import QUIET, assert_same_run, outcome, small, stopping_at, stored_replay

pytestmark = pytest.mark.usefixtures("without_pages")


class Odometer(jaxwm.Agent):
    """Its action is the number of updates that its weights have had, in hundredths."""

    def init(self, key):
        return {"updates": jnp.zeros(())}

    def act(self, policy, carry, observation, key, explore):
        return jnp.full((len(key), 1), policy["updates"] / 100), carry, {}

    def update(self, state, batch, key):
        return {"updates": state["updates"] + 1}, {"loss/none": jnp.zeros(())}


@dataclasses.dataclass(frozen=True)
class OdometerConfig(jaxwm.AgentConfig):
    def build(self, spec):
        return Odometer()


def odometer(overlap):
    schedule = {"random_steps": 0, "every": 1, "updates": 2, "batch_length": 2, "overlap": overlap}
    changes = {f"schedule.{key}": value for key, value in schedule.items()}
    changes |= {"env.name": "tests.toys:Echo", "evaluation.episodes": 1, "replay.capacity": 99}
    return jaxwm.Config(OdometerConfig(), steps=6).override(QUIET | changes)


@pytest.mark.parametrize(
    ("overlap", "seen"), [(False, [0, 2, 4, 6, 8, 10]), (True, [0, 0, 2, 4, 6, 8])]
)
def test_acting_lags_by_exactly_one_tick_and_no_update_is_lost(tmp_path, overlap, seen):
    (rows,) = stored_replay(jaxwm.train(odometer(overlap), tmp_path))
    np.testing.assert_allclose(rows.action[1:, 0] * 100, seen, rtol=1e-6)
    assert outcome(tmp_path)["arrays"]["state/updates"] == 12


def test_updates_run_between_sending_a_step_and_receiving_it(tmp_path):
    order = mock.Mock()
    with (
        mock.patch.object(Worker, "send", autospec=True, side_effect=Worker.send) as send,
        mock.patch.object(Worker, "receive", autospec=True, side_effect=Worker.receive) as receive,
        mock.patch.object(MetricAccumulator, "add", autospec=True) as update,
    ):
        for name, spy in {"send": send, "receive": receive, "update": update}.items():
            spy.side_effect = noting(getattr(order, name), spy.side_effect)
        jaxwm.train(odometer(True), tmp_path)
    assert " ".join(call[0] for call in order.mock_calls).count("send update receive") == 5


def noting(note, function):
    return lambda *arguments: (note(), function and function(*arguments))[1]


def test_a_stop_in_the_middle_of_a_tick_resumes_exactly(tmp_path):
    config = small(schedule__overlap=True, schedule__every=1).override(QUIET)
    saved = []
    for check in (40, 41, 42):  # A tick has three checks, of which two are among its updates.
        with stopping_at(check), pytest.raises(jaxwm.Interrupted):
            jaxwm.train(config, tmp_path / "stopped")
        saved.append("decision/actions" in outcome(tmp_path / "stopped")["arrays"])
    assert any(saved)
    assert_same_run(*(jaxwm.train(config, tmp_path / name) for name in ("stopped", "unbroken")))


def test_a_tick_that_an_environment_failed_is_repeated_with_the_same_action(tmp_path):
    receive, calls = Worker.receive, itertools.count()

    def failing(worker):
        answer = receive(worker)
        if next(calls) == 6:  # After two specs, a reset and three steps.
            raise jaxwm.UserError("the arm is stuck")
        return answer

    config = odometer(True).override({"env.repeatable": True})
    with mock.patch.object(Worker, "receive", failing), pytest.raises(jaxwm.UserError):
        jaxwm.train(config, tmp_path)
    stopped = outcome(tmp_path)["arrays"]
    assert stopped["state/updates"] == pytest.approx(100 * stopped["decision/actions"].item() + 2)
    (rows,) = stored_replay(jaxwm.train(config, tmp_path))
    np.testing.assert_allclose(rows.action[1:, 0] * 100, [0, 0, 2, 4, 6, 8], rtol=1e-6)


def test_overlap_without_workers_is_refused():
    with pytest.raises(jaxwm.UserError, match="needs worker processes"):
        jaxwm.train(small(schedule__overlap=True, env__workers=False))


def test_time_inside_another_block_is_counted_once():
    with mock.patch.object(time, "monotonic", side_effect=[0, 0, 1, 7, 10, 10]):
        stopwatch = Stopwatch()
        with stopwatch("env"), stopwatch("update"):
            pass
        row = stopwatch.take_metrics()
    assert (row["time_share/env"], row["time_share/update"]) == (0.4, 0.6)
