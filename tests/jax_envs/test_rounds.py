"""The division of a phase into calls, and the replay that those calls keep."""

import collections
import fractions

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxwm
from jaxwm.agents.schedule import Job, Phase
from jaxwm.data import rows
from jaxwm.data.draws import Draw, Sources
from jaxwm.data.replay import Replay
from jaxwm.parallel.device_replay import RingBuffer
from jaxwm.training.rollouts import RoundPlanner
from tests.helpers import make_spec, random_rows
from tests.jax_envs.toys import DrifterConfig

SPEC = make_spec((3,), 1)
LAYOUT = rows.layout(SPEC)


@given(
    st.integers(1, 5),
    st.integers(1, 12),
    st.fractions(fractions.Fraction(1, 3), 6, max_denominator=3),
    st.integers(0, 40),
    st.sampled_from([0, 5, 300]),
    st.integers(1, 90),
    st.sampled_from([None, 7]),
)
def test_calls_make_each_update_in_the_tick_in_which_it_falls_due(
    envs, every, count, start, burst, log_every, per_call
):
    changes = {"env.count": envs, "log_every": log_every, "schedule.random_steps": start}
    config = jaxwm.Config(DrifterConfig()).override(
        changes | {"schedule.updates_per_call": per_call}
    )
    job = Job("update", None, Draw("steps", 1), every, count, start, burst=burst)
    planner = RoundPlanner(config, Phase("online", [job], 200, True), 0, True, 10)
    tick = done = 0
    ends = set()
    while tick * envs < 200:
        rounds = planner.next(tick, tick * envs, done)
        assert 0 < rounds.repeats * rounds.ticks <= planner.most_ticks
        assert rounds.repeats * rounds.updates <= (per_call or 128)
        for _ in range(rounds.repeats):
            for _ in range(rounds.ticks):
                assert rounds.is_random == (tick * envs < start)
                assert done == job.due(tick * envs)
                tick += 1
            done += rounds.updates
        if not planner.job:
            done = job.due(tick * envs)
        while planner.job and (behind := planner.backlog(tick, done)):
            done += behind.updates
        ends.add(tick)
    assert done == job.due(tick * envs) and tick == -(-200 // envs)
    assert {-(-steps // envs) for steps in range(log_every, 200, log_every)} <= ends


def test_a_long_run_makes_only_the_steady_call():
    config = jaxwm.Config(DrifterConfig()).override({"schedule.random_steps": 0})
    job = Job("update", None, Draw("steps", 1))
    planner = RoundPlanner(config, Phase("online", [job], 10**6, True), 0, True, 10)
    assert {planner.next(tick, tick, tick) for tick in range(0, 3000, 125)} == {planner.steady}


def filled(ring_size, ticks):
    """Three replays of the same random ticks: made row by row, in bulk, and on the device."""
    single, bulk = (Replay(LAYOUT, 3 * ring_size, 3) for _ in range(2))
    ring = jax.device_put(RingBuffer.of(single, single.ring_size))
    for seed, count in enumerate(ticks):
        trajectory = random_rows(SPEC, count, 2, 3, seed=seed)
        trajectory.is_first[:] = np.array([[True], [False]])
        is_kept = np.random.default_rng(seed).random((count, 2, 3)) < [[0.4], [0.9]]
        for place in zip(*np.nonzero(is_kept), strict=True):
            single.append(place[2], trajectory.map(lambda x, place=place: x[place]))
        parts = [(trajectory.map(lambda x, k=k: x[:, k]).named(), is_kept[:, k]) for k in range(2)]
        bulk.extend_all(parts)
        for t in range(count):
            ring = jax.jit(RingBuffer.append)(
                ring, trajectory.map(lambda x, t=t: x[t]).named(), is_kept[t]
            )
    return single, bulk, ring


@pytest.mark.parametrize("ticks", [(1,), (2, 1, 3), (9, 20, 1)])
def test_rows_added_in_bulk_or_on_the_device_equal_those_added_one_by_one(ticks):
    single, bulk, ring = filled(6, ticks)
    np.testing.assert_equal(
        RingBuffer.of(bulk, bulk.ring_size), RingBuffer.of(single, single.ring_size)
    )
    np.testing.assert_equal(jax.device_get(ring), RingBuffer.of(single, single.ring_size))


@pytest.mark.parametrize("kind", ["windows", "steps"])
@pytest.mark.parametrize("ticks", [(3,), (20,)])
def test_the_device_draws_what_the_host_draws_and_as_often(kind, ticks):
    replay, _, ring = filled(6, ticks)
    draw = Draw(kind, 8000, 3)
    theirs = Sources(replay).draw(draw, [np.random.default_rng(0)]).map(lambda x: x[0])
    ours = jax.device_get(jax.jit(lambda x: x.sample(draw, LAYOUT, jax.random.key(0)))(ring))

    def shares(batch):
        windows = batch.reward[batch.valid[:, -1]]
        return {k: n / len(windows) for k, n in collections.Counter(map(tuple, windows)).items()}

    assert ours.valid.mean() > 0.9 and shares(ours) == pytest.approx(shares(theirs), abs=0.025)
