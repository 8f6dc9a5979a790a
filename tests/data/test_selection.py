import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxwm import UserError
from jaxwm.data import rows
from jaxwm.data.config import DatasetConfig
from jaxwm.data.draws import Draw, Sources
from jaxwm.data.replay import Replay
from jaxwm.data.selection import Selection
from jaxwm.envs.environment import Step
from tests.helpers import make_spec

LAYOUT = rows.layout(make_spec((2,), 1))


def select(lengths, terminates=False, seed=0, **options):
    """Rows observe (episode, t)."""

    def row(episode, t, length):
        step = Step({"state": [episode, t]}, 0, 1, t == length, t == length and terminates)
        return rows.single(step, np.zeros(1) if t else None)

    blocks = [
        rows.stack(LAYOUT, [row(i, t, n) for t in range(n + 1)]) for i, n in enumerate(lengths)
    ]
    return Selection(blocks, LAYOUT, DatasetConfig(**options), np.random.default_rng(seed))


def places(selection, numbers):
    return selection.rows.column("observation/state", 0, numbers).astype(int)


@given(st.lists(st.integers(4, 12), min_size=2, max_size=9), st.integers(1, 4), st.integers(0, 9))
def test_whole_episodes_are_held_out_and_every_kth_step_is_kept(lengths, k, seed):
    selection = select(lengths, seed=seed, subsample=k, holdout=0.25)
    training, held = (
        places(selection, np.unique(x)) for x in (selection.training, selection.holdout)
    )
    assert len(set(held[:, 0])) == max(round(len(lengths) / 4), 1)
    assert not set(held[:, 0]) & set(training[:, 0])
    kept = np.concatenate([training, held])
    for episode, length in enumerate(lengths):
        times = kept[kept[:, 0] == episode, 1].tolist()
        assert 1 <= times[0] <= k and times == list(range(times[0], length + 1, k))


def test_subsampling_keeps_every_termination_at_its_old_share():
    selection = select([21] * 50, terminates=True, subsample=20)
    times = places(selection, selection.training)[:, 1]
    assert (times == 21).sum() == 50 and (times == 21).mean() == pytest.approx(1 / 21)
    assert len(set(times)) > 15


def test_a_span_takes_part_of_each_episode():
    selection = select([10, 4], span=(0.5, 1))
    assert places(selection, selection.training)[:, 1].tolist() == [6, 7, 8, 9, 10, 3, 4]


def test_fewer_steps_than_a_batch_are_drawn_with_replacement():
    sources = Sources(Replay(LAYOUT, 1, 1), select([2]))
    batch = sources.draw(Draw("steps", 64, 2, "dataset"), [np.random.default_rng(0)])
    assert {str(x) for x in batch.observation["state"][0, :, :, 1].tolist()} == {
        "[0.0, 1.0]",
        "[1.0, 2.0]",
    }


def test_nothing_left_to_train_on_is_refused():
    with pytest.raises(UserError, match="no step to train on"):
        select([5], holdout=0.1)


def windows(selection, length, source, size=2000):
    """What each row of a batch of windows observes, [size, length, 2], or None."""
    sources = Sources(Replay(LAYOUT, 1, 1), selection)
    draw = Draw("windows", size, length, source)
    if not sources.can_draw(draw):
        return None
    return sources.draw(draw, [np.random.default_rng(0)]).observation["state"][0].astype(int)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("length", [1, 2, 5, 9, 48, 49])
@pytest.mark.parametrize("source", ["dataset", "holdout"])
def test_windows_are_all_those_that_stay_on_one_side_of_the_holdout(source, length, seed):
    lengths = [3, 7, 4, 6, 5, 2, 8, 5]
    selection = select(lengths, seed=seed, holdout=0.4)
    steps = selection.training if source == "dataset" else selection.holdout
    episodes = set(places(selection, steps)[:, 0])
    stream = [(episode, t) for episode, n in enumerate(lengths) for t in range(n + 1)]
    every = [tuple(stream[i : i + length]) for i in range(len(stream) - length + 1)]
    expected = {window for window in every if all(row[0] in episodes for row in window)}
    batch = windows(selection, length, source)
    if expected:
        assert {tuple(map(tuple, window)) for window in batch.tolist()} == expected
    else:
        assert batch is None


def test_without_a_holdout_windows_are_drawn_as_from_a_replay():
    selection = select([3, 7, 4])
    expected = selection.rows.gather(selection.rows.sample([np.random.default_rng(0)], 50, 6))
    batch = windows(selection, 6, "dataset", size=50)
    np.testing.assert_array_equal(batch, expected.observation["state"][0])
    assert windows(selection, 6, "holdout") is None
