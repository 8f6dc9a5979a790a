import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxwm.data import chunks, rows, stored
from jaxwm.data.draws import Draw, Sources
from jaxwm.data.replay import Replay
from jaxwm.envs.environment import Step
from tests.helpers import make_spec, random_rows

LAYOUT = rows.layout(make_spec((3,), 1))
# Each insert: its stream, and for each of its rows whether an episode starts there.
INSERTS = st.lists(
    st.tuples(st.integers(0, 1), st.lists(st.booleans(), min_size=1, max_size=9)), max_size=15
)


def insert(replay, history, stream, firsts):
    """Rows observe (stream, number, is_first), and `history` is a plain list of them."""
    parts = []
    for is_first in firsts:
        history[stream].append([stream, len(history[stream]), is_first])
        step = Step({"state": np.array(history[stream][-1], np.float32)}, len(history[stream]))
        parts.append(rows.single(step, None if is_first else np.ones(1)))
    if len(parts) == 1:
        replay.append(stream, parts[0])
    else:
        replay.extend(stream, rows.stack(LAYOUT, parts))


def contents(replay):
    return [replay.read(i, replay.oldest[i], replay.written[i]).named() for i in range(2)]


@given(INSERTS, st.integers(2, 14), st.integers(1, 4))
def test_every_window_and_no_other_is_sampled_after_every_insert(inserts, capacity, length):
    replay, history, rng = Replay(LAYOUT, capacity, 2), [[], []], np.random.default_rng(0)
    for stream, firsts in inserts:
        insert(replay, history, stream, firsts)
        alive = [rows[-(capacity // 2) :] for rows in history]
        expected = {
            str(rows[i : i + length]) for rows in alive for i in range(len(rows) - length + 1)
        }
        assert replay.windows(length).sum() == len(expected)
        if expected:
            before, batch = contents(replay), replay.gather(replay.sample([rng], 400, length))
            seen = batch.observation["state"][0].astype(int)
            assert {str([[s, n, bool(f)] for s, n, f in w]) for w in seen.tolist()} == expected
            np.testing.assert_array_equal(batch.is_first[0], seen[..., 2])
            np.testing.assert_array_equal(batch.reward[0], seen[..., 1] + 1)
            batch.observation["state"][:] = -1
            np.testing.assert_equal(contents(replay), before)


def test_windows_are_equally_likely_across_unequal_streams():
    replay, history = Replay(LAYOUT, 100, 2), [[], []]
    insert(replay, history, 0, [False] * 3)
    insert(replay, history, 1, [False] * 9)
    indices = replay.sample([np.random.default_rng(0)], 10_000, 2)
    streams = replay.gather(indices).observation["state"][..., 0]
    assert streams.mean() == pytest.approx(0.8, abs=0.02)


def test_an_episode_that_was_cut_short_gets_its_end_marked():
    replay, history = Replay(LAYOUT, 20, 2), [[], []]
    for firsts in ([True, False], [False], [True]):
        insert(replay, history, 0, firsts)
    stored = replay.read(0, 0, 4)
    assert stored.is_last.tolist() == [False, False, True, False] and not stored.is_terminal.any()


@given(INSERTS, st.integers(2, 14), st.integers(1, 4))
def test_chunks_restore_the_replay_and_hold_each_row_once(inserts, capacity, save_every):
    replay, history, files, ever = Replay(LAYOUT, capacity, 2), [[], []], [], {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number, (stream, firsts) in enumerate(inserts):
            insert(replay, history, stream, firsts)
            if number % save_every:
                continue
            kept, new = chunks.divide(replay, files, range(2))
            for file in new:
                chunks.write(folder, file, chunks.read(replay, file))
            files = kept + new
            saved = [entry for file in files for entry in file.entries]
            chunks.drop_unneeded(folder, saved)
            for chunk in saved:
                written_at = (folder / chunk.file_name).stat().st_mtime_ns
                assert ever.setdefault(chunk, written_at) == written_at
            assert len(list(folder.iterdir())) == len(saved)
            assert sum(chunk.stop - chunk.start for chunk in saved) < 2 * capacity
            chunks.load(folder, saved, restored := Replay(LAYOUT, capacity, 2))
            np.testing.assert_equal(contents(restored), contents(replay))
    stored = [(c.stream, row) for c in ever for row in range(c.start, c.stop)]
    assert len(stored) == len(set(stored))


def steps_of(history, capacity, length):
    """Each stream's steps whose windows are whole, as the numbers of their last rows."""
    oldest = [max(len(rows) - capacity // 2, 0) for rows in history]
    return [
        [n for _, n, is_first in rows[start + length - 1 if start else 0 :] if not is_first]
        for rows, start in zip(history, oldest, strict=True)
    ]


def seen(batch):
    """The stream and the row numbers of each valid window."""
    windows = batch.observation["state"][0][batch.valid[0, :, -1]].astype(int)
    return [(window[0, 0], window[:, 1].tolist()) for window in windows]


@given(INSERTS, st.integers(2, 14), st.integers(2, 4), st.integers(1, 4))
def test_steps_never_end_on_a_reset_and_rollouts_are_the_newest(inserts, capacity, length, each):
    replay, history, rngs = Replay(LAYOUT, capacity, 2), [[], []], [np.random.default_rng(0)]
    sources = Sources(replay)

    def windows(steps):
        rows = [(stream, n) for stream, numbers in enumerate(steps) for n in numbers]
        return [(s, [max(i, 0) for i in range(n - length + 1, n + 1)]) for s, n in rows]

    for stream, firsts in [(0, [True]), (1, [True]), *inserts]:
        insert(replay, history, stream, firsts)
        steps, before = steps_of(history, capacity, length), contents(replay)
        assert sources.can_draw(Draw("steps", 1, length)) == any(steps)
        if any(steps):
            drawn = seen(sources.draw(Draw("steps", 300, length), rngs))
            assert set(map(str, drawn)) == {str((np.int64(s), w)) for s, w in windows(steps)}
            assert seen(sources.draw(Draw("survey", 20, length), rngs)) == windows(steps)
            rollout = sources.draw(Draw("rollout", 2 * each, length), rngs)
            assert seen(rollout) == windows([numbers[-each:] for numbers in steps])
            ends = np.cumsum([len(numbers[-each:]) for numbers in steps if numbers]) - 1
            assert rollout.is_last[0, ends, -1].all()
            np.testing.assert_equal(contents(replay), before)


def test_a_holdout_stays_apart_as_the_replay_grows():
    replay, history, rngs = Replay(LAYOUT, 2000, 2), [[], []], [np.random.default_rng(0)]
    held, trained = set(), set()
    for _ in range(10):
        insert(replay, history, 0, [True] + [False] * 49)
        for found, kind, share in ((held, "survey", (0, 0.1)), (trained, "steps", (0.1, 1))):
            found |= {
                w[1] for _, w in seen(Sources(replay).draw(Draw(kind, 9000, share=share), rngs))
            }
    assert not held & trained and len(held | trained) == 490 and 45 <= len(held) <= 53


@pytest.mark.parametrize("version", [1, 2])
def test_many_streams_share_files_and_come_back_whole(version, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "_MAX_CHUNK_BYTES", 200 * rows.row_bytes(LAYOUT))
    streams, files = 100, []
    replay = Replay(LAYOUT, 5 * streams, streams)
    for seed in range(4):
        for stream in range(streams):
            replay.extend(
                stream, random_rows(make_spec((3,), 1), 1 + stream % 4, seed=seed + stream)
            )
        kept, new = chunks.divide(replay, files, range(streams))
        assert len(new) == 2
        for file in new:
            chunks.write(tmp_path, file, chunks.read(replay, file))
        every = kept + new
        listed = [x for file in every for x in (file.chunks() if version == 1 else file.entries)]
        saved = [chunks.entry_of(entry.to_json()) for entry in reversed(listed)]
        assert version == 1 or len(saved) == len(every)
        chunks.drop_unneeded(tmp_path, saved)
        files = chunks.files_of(tmp_path, saved)
        # As a host does that holds the second half.
        chunks.load(tmp_path, saved, half := Replay(LAYOUT, 5 * 50, 50, first=50))
        for stream in range(50, streams):
            span = replay.oldest[stream], replay.written[stream]
            np.testing.assert_equal(
                half.read(stream - 50, *span).reward, replay.read(stream, *span).reward
            )
    last = max(new[-1].chunks())
    alone = chunks.restore(tmp_path, last, LAYOUT, stored.MemoryBudget(), {})
    np.testing.assert_equal(alone.named(), replay.read(*last[:3]).named())


@given(INSERTS, st.integers(4, 30), st.integers(1, 4), st.integers(2, 3))
def test_a_rollout_is_the_newest_steps_of_each_stream(inserts, capacity, each, length):
    replay, history = Replay(LAYOUT, capacity, 2), [[], []]
    for stream, firsts in inserts:
        insert(replay, history, stream, firsts)
    expected = []
    for own in history:
        lost = max(len(own) - capacity // 2, 0)
        whole = own[lost + length - 1 :] if lost else own
        expected += [row for row in whole if not row[2]][-each:]
    batch = Sources(replay).draw(Draw("rollout", 2 * each, length), [np.random.default_rng(0)])
    assert batch.observation["state"][0, :, -1][batch.valid[0, :, -1]].tolist() == expected
