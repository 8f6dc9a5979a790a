import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxwm.data.draws import Draw, Sources
from jaxwm.data.replay import Replay
from jaxwm.data.rows import blank, layout
from jaxwm.parallel.device_replay import RingBuffer
from tests.helpers import make_spec

LAYOUT = layout(make_spec())


def extend(replay, stream, count):
    """Each row's reward is its number, and 1000 times its stream."""
    numbers = 1000 * stream + replay.written[stream] + np.arange(count)
    replay.extend(stream, blank(LAYOUT, count)._replace(reward=numbers))


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 12), st.integers(0, 3)), max_size=12))
def test_every_row_is_handed_out_once_and_in_order(events):
    sources = Sources(replay := Replay(LAYOUT, 600, 3))
    taken = [[], [], []]
    for stream, count, wanted in [*events, (0, 0, 999)]:
        extend(replay, stream, count)
        windows = sources.fresh.waiting(4).part(0, wanted)
        sources.fresh.remove(windows)
        for own, end in zip(*windows, strict=True):
            taken[own] += range(end - 3, end + 1)
    assert taken == [list(range(written - written % 4)) for written in replay.written]


def test_fresh_windows_come_first_and_overwritten_rows_are_skipped():
    sources = Sources(replay := Replay(LAYOUT, 20, 2))
    extend(replay, 0, 13)
    extend(replay, 1, 5)
    draw = Draw("windows", 2, 4, fresh_first=True)

    def first_rows(fresh):
        rngs = [np.random.default_rng(seed) for seed in range(3)]
        return replay.gather(sources.pick(draw, rngs, fresh)).reward[..., 0].ravel().tolist()

    assert first_rows(sources.fresh.waiting(4)) == [1000, 3, 7, *first_rows(None)[3:]]


def test_recency_favours_each_streams_newest_windows_on_the_host_and_in_a_loop():
    sources = Sources(replay := Replay(LAYOUT, 1600, 2))
    for stream, count in (0, 900), (1, 803):
        extend(replay, stream, count)
    draw = Draw("windows", 8000, 4, recency=3)
    on_host = sources.draw(draw, [np.random.default_rng(0)]).reward[0]
    in_loop = jax.jit(lambda x: x.sample(draw, LAYOUT, jax.random.key(0)))(
        RingBuffer.of(replay, 800)
    )
    for numbers in on_host, np.asarray(in_loop.reward):
        assert (np.diff(numbers) == 1).all()
        ages = np.where(numbers[:, -1] < 1000, 899, 1802) - numbers[:, -1]
        shares = np.quantile(ages, [0, 0.25, 0.5, 0.75, 1]) / 797
        np.testing.assert_allclose(shares, np.array([0, 0.25, 0.5, 0.75, 1]) ** 3, atol=0.02)
