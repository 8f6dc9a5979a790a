import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxwm.data.draws import Draw, Sources
from jaxwm.data.replay import Replay
from jaxwm.data.rows import blank, layout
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
