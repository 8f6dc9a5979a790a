"""Updates that skip themselves, and the totals that the devices keep of them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxwm import RunError
from jaxwm.agents.base import MaskedMetric
from jaxwm.agents.schedule import Job
from jaxwm.data.draws import Draw
from jaxwm.data.rows import blank, layout
from jaxwm.parallel.devices import Devices
from jaxwm.training.learner import LearnerCounters, MetricAccumulator
from jaxwm.training.updates import run_updates
from tests.helpers import make_spec, some_devices

K = 4


def summing(state, batch, key):
    """Its loss is the batch's reward, and what it adds to the state is the batch's action."""
    reward = batch.reward[0, 0]
    metrics = {"loss/x": reward, "odd": MaskedMetric(reward, reward % 2 == 1)}
    return state | {"sum": state["sum"] + batch.action[0, 0, 0]}, metrics


@pytest.fixture(params=["cpu", "gpu"])
def call(request, monkeypatch):
    """One compiled call, in the form for either kind of device."""
    monkeypatch.setattr("jaxwm.training.updates.is_for_cpu", lambda: request.param == "cpu")
    job = Job("update", summing, Draw("windows", 1, 1))
    program = jax.jit(functools.partial(run_updates, job, K), static_argnames="is_full")

    def call(rewards, actions=1, total=0):
        batches, count = blank(layout(make_spec()), K, 1, 1), len(rewards)
        batches.reward[:count, 0, 0], batches.action[:count, 0, 0, 0] = rewards, actions
        state = {"sum": jnp.float32(total), "untouched": jnp.inf}
        is_full = count == K and request.param == "gpu"
        return program(state, batches, np.array([0, 0, count], np.uint32), is_full=is_full)

    return call


def accumulator_of(call, rewards, fetches=False):
    accumulator = MetricAccumulator(Devices(some_devices(1)))
    accumulator.counters.done["job"] = len(rewards)
    for start in range(0, len(rewards), K):
        accumulator.add("job", call(rewards[start : start + K])[1])
        if fetches:
            accumulator.fetch()
    return accumulator


@pytest.mark.parametrize(
    ("rewards", "actions", "total", "skipped"),
    [
        ([1, np.nan, 3, 4], [1, 2, 4, 8], 13, [1]),
        ([1, 2, 3], [1, 2, -np.inf], 3, [2]),
        ([1, 2], [3e38, 3e38], 3e38, [1]),
        # Squares of these overflow, but they are finite.
        ([1e30, -1e30], [1e30, 1e30], 2e30, []),
    ],
)
def test_only_the_updates_that_are_not_finite_are_skipped(call, rewards, actions, total, skipped):
    state, outcomes = call(rewards, actions)
    assert state["sum"] == np.float32(total)
    assert np.flatnonzero(outcomes.is_skipped).tolist() == skipped
    assert outcomes.is_applied.sum() == len(rewards) - len(skipped)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (10_000, 1), (0, 1e30)])
def test_means_and_deviations_are_those_of_the_finite_updates(call, offset, scale):
    rewards = offset + scale * np.array([1, 2, np.nan, 7, 4, 4, 3, np.inf, 9, 2])
    row = accumulator_of(call, rewards).take_metrics()
    kept = rewards[np.isfinite(rewards)]
    expected = {"loss/x": kept.mean(), "loss_std/x": kept.std()}
    assert row == pytest.approx(expected | ({"odd": offset + 5} if scale == 1 else {}), rel=1e-3)


def test_fetching_in_between_changes_no_bit_and_a_row_starts_afresh(call):
    rewards = np.random.default_rng(0).normal(size=30)
    rewards[[3, 4, 29]] = np.nan
    never, often = (accumulator_of(call, rewards, fetches) for fetches in (False, True))
    assert never.take_metrics() == often.take_metrics() and never.counters == often.counters
    assert (never.counters.skipped, never.counters.skipped_in_a_row) == (3, {"job": 1})
    assert never.take_metrics() == {}


@pytest.mark.parametrize("fetches", [False, True])
def test_twenty_skips_in_a_row_are_noticed_although_a_good_update_followed(call, fetches):
    accumulator_of(call, [1, *[np.nan] * 19, 1, np.nan, 1], fetches).fetch()
    with pytest.raises(RunError, match=r"20 updates in a row.*non-finite loss/x, odd"):
        accumulator_of(call, [1, *[np.nan] * 20, 1], fetches).fetch()


def test_the_sums_of_the_first_release_join_the_next_row(call):
    accumulator = MetricAccumulator(Devices(some_devices(1)))
    accumulator.counters = LearnerCounters.from_json({"moments": {"loss/x": [2, 2 + 6, 4 + 36]}})
    accumulator.add("job", call([4, 12])[1])
    assert accumulator.take_metrics() == pytest.approx({"loss/x": 6, "loss_std/x": 14**0.5})
