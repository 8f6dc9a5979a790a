"""What crosses between the host and the devices, and when the host waits."""

import collections
import contextlib
import threading
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxwm
from benchmarks.stand_in import cpu_as_gpu
from jaxwm.data.draws import Sources
from jaxwm.data.replay import BatchIndices, Replay
from jaxwm.data.rows import layout
from jaxwm.parallel.device_replay import DeviceReplay
from jaxwm.parallel.devices import Devices
from jaxwm.runs.checkpoints import Checkpoints
from jaxwm.training import memory
from jaxwm.training.batches import Batches
from jaxwm.training.collector import HostCollector
from jaxwm.training.learner import Learner
from tests import helpers
from tests.helpers import QUIET, assert_same_run, make_spec, random_rows, small, some_devices

pytestmark = pytest.mark.usefixtures("without_pages")

RARELY = QUIET | dict.fromkeys(("eval_every", "checkpoint_every", "log_every"), 10**6)
# Frames and batches of the paper's sizes, and so 31 MB to a batch, for tiny networks.
PLANET = RARELY | {
    "env.image_size": 64,
    "env.action_repeat": 1,
    "evaluation.episodes": 1,
    "evaluation.max_steps": 1,
    "steps": 64,
    "schedule.random_steps": 60,
    "schedule.every": 1,
    "schedule.updates": 2,
    "schedule.batch_size": 50,
    "schedule.batch_length": 50,
    "agent.model.coder.images": "dense",
    "agent.model.image_side": 5,
}


@contextlib.contextmanager
def watching():
    """Yields a count, for each tick and the updates after it, of fetches and of bytes uploaded.

    Every compiled call and `device_put` is watched, and every way of reading a device's array.
    """
    ticks, jit, put, tick = [collections.Counter()], jax.jit, jax.device_put, HostCollector.advance
    array_type = type(jax.numpy.zeros(()))

    def note_uploads(arguments):
        on_host = [x for x in jax.tree.leaves(arguments) if isinstance(x, np.ndarray)]
        ticks[-1]["uploaded"] += sum(x.nbytes for x in on_host)

    def watched_jit(*arguments, **options):
        program = jit(*arguments, **options)
        spy = mock.Mock(wraps=program)
        spy.side_effect = lambda *inputs: (note_uploads(inputs), program(*inputs))[1]
        return spy

    def watched_put(tree, *arguments, **options):
        note_uploads(tree)
        return put(tree, *arguments, **options)

    def reading(function):
        def read(x, *arguments, **options):
            ticks[-1]["fetches"] += isinstance(x, array_type)
            return function(x, *arguments, **options)

        return read

    def watched_tick(*arguments):
        ticks.append(collections.Counter())
        return tick(*arguments)

    with (
        mock.patch.object(jax, "jit", watched_jit),
        mock.patch.object(jax, "device_put", watched_put),
        mock.patch.object(HostCollector, "advance", watched_tick),
        # On a CPU, NumPy reads an array's memory directly. All other readers ask for `_value`.
        mock.patch.object(np, "asarray", reading(np.asarray)),
        mock.patch.object(np, "array", reading(np.array)),
        mock.patch.object(array_type, "_value", property(reading(array_type._value.fget))),
    ):
        yield ticks


def steady_ticks(config, folder):
    with watching() as ticks:
        jaxwm.train(config, folder)
    return ticks[-3:-1]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="counts a CPU's ways of fetching")
@pytest.mark.slow
@pytest.mark.full
def test_a_tick_fetches_once_and_an_update_never_and_a_batch_is_sent_as_its_indices(tmp_path):
    config = jaxwm.load_config("planet:debug", PLANET)
    off, on = (
        steady_ticks(config.override({"replay.on_device": x}), tmp_path / x)
        for x in ("false", "true")
    )
    assert [tick["fetches"] for tick in off + on] == [1] * 4
    assert all(tick["uploaded"] > 2 * 30_000_000 for tick in off)
    # Two updates' indices, and one frame for acting and again for the copy.
    assert all(2 * 12_288 < tick["uploaded"] < 60_000 for tick in on)
    assert_same_run(tmp_path / "false", tmp_path / "true")


def test_an_update_reuses_the_memory_of_the_state_and_calls_queue_up_but_not_without_end(tmp_path):
    queue, seen = Learner._queue, []

    def noting(learner, *arguments):
        before = jax.tree.leaves(learner.state)
        outcomes = queue(learner, *arguments)
        seen.append((all(x.is_deleted() for x in before), len(learner._queued)))
        return outcomes

    config = small(steps=24, schedule__updates=8).override(RARELY)
    with mock.patch.object(Learner, "_queue", noting):
        jaxwm.train(config, tmp_path)
    # The first state may share its memory with NumPy.
    assert [is_used_up for is_used_up, _ in seen[1:]] == [True] * 3
    assert [queued for _, queued in seen] == [1, 2, 2, 2]


def test_without_a_copy_on_the_devices_batches_are_gathered_ahead_on_threads(tmp_path):
    threads, gather = [], Batches._gather

    def noting(*arguments):
        threads.append(threading.current_thread())
        return gather(*arguments)

    with mock.patch.object(Batches, "_gather", noting):
        jaxwm.train(small(steps=24, replay__on_device=False), tmp_path)
    assert len(threads) == 2 and threading.main_thread() not in threads


def test_training_goes_on_while_a_checkpoint_of_an_earlier_moment_is_written(tmp_path):
    save, tick, has_moved_on = Checkpoints.save, HostCollector.advance, threading.Event()

    def slow_save(checkpoints, step, *arguments):
        assert step != 50 or has_moved_on.wait(60)
        save(checkpoints, step, *arguments)

    def noting(collector, *arguments):
        if collector.counters.env_steps == 58:  # A round of updates later.
            has_moved_on.set()
        return tick(collector, *arguments)

    config = small(steps=59, keep_checkpoints=9, replay__capacity=20)
    with (
        mock.patch.multiple(Checkpoints, save=slow_save),
        mock.patch.object(HostCollector, "advance", noting),
    ):
        jaxwm.train(config, tmp_path / "held")
    (Checkpoints(tmp_path / "held").all()[0].path / "manifest.json").unlink()
    assert Checkpoints(tmp_path / "held").all()[0].step == 50
    assert_same_run(*(jaxwm.train(config, tmp_path / name) for name in ("held", "plain")))


def test_a_backlog_too_large_to_copy_is_saved_too(tmp_path):
    with mock.patch("jaxwm.runs.checkpoints._MAX_COPIED_BYTES", 700):
        jaxwm.train(small(env__count=2, env__workers=False, checkpoint_every=50), tmp_path)
    assert [len(rows.reward) for rows in helpers.stored_replay(tmp_path)] == [30, 30]


def test_a_save_that_fails_in_the_background_ends_the_run(tmp_path):
    save = Checkpoints.save

    def failing(checkpoints, step, *arguments):
        if step > 25:
            raise jaxwm.RunError("cannot save")
        save(checkpoints, step, *arguments)

    with mock.patch.object(Checkpoints, "save", failing), pytest.raises(jaxwm.RunError):
        jaxwm.train(small(), tmp_path)
    assert [checkpoint.step for checkpoint in Checkpoints(tmp_path).all()] == [25]


SPEC = make_spec((8, 8, 3))
INSERTS = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 9), st.booleans()), max_size=10)


@settings(max_examples=25)
@given(INSERTS)
def test_the_copy_equals_the_replay_through_wraps_and_episodes_that_are_cut_short(inserts):
    replay = Replay(layout(SPEC, {"sample": (2,)}), 12, 2)
    copy = DeviceReplay(replay, Devices(some_devices(1)))
    indices = BatchIndices.of(np.arange(-1, 12).reshape(1, -1, 1))._replace(
        is_cut=np.eye(13, 1)[None] > 0
    )
    for seed, (stream, count, is_read) in enumerate([*inserts, (0, 1, True)]):
        replay.extend(stream, random_rows(SPEC, count, seed=seed, extras={"sample": (2,)}))
        if is_read:
            np.testing.assert_equal(jax.device_get(copy.gather(indices)), replay.gather(indices))


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_a_shorter_copy_without_the_extras_gives_the_same_batches(seed):
    rng, first_only = np.random.default_rng(seed), ["extras/sample"]
    replay = Replay(layout(SPEC, {"sample": (2,)}), 200, 2)
    copy = DeviceReplay(replay, Devices(some_devices(1)), 8, first_only)
    for stream in (0, 1, 1, 0):
        replay.extend(stream, random_rows(SPEC, 4, seed=rng, extras={"sample": (2,)}))
        indices = replay.sample([rng], 5, 3).padded(2)
        whole, batch = replay.gather(indices), jax.device_get(copy.gather(indices))
        np.testing.assert_equal(batch, replay.gather(indices, first_only))
        np.testing.assert_equal(batch.extras["sample"], whole.extras["sample"][:, :, :1])
        np.testing.assert_equal(batch._replace(extras={}), whole._replace(extras={}))


def copy_of(preset, spec, **changes):
    config = jaxwm.load_config(preset, {"device": "accelerator"} | changes)
    agent = config.agent.build(spec)
    # Nothing is allocated on the devices, and the host's untouched pages take no memory.
    with mock.patch("numpy.zeros", lambda shape, dtype: np.broadcast_to(np.ones((), dtype), shape)):
        replay = Replay(layout(spec, agent.stored_extras), config.replay.capacity, config.env.count)
    with cpu_as_gpu():
        return Batches(config, Sources(replay), Devices(), agent.start_extras)


def test_the_copy_has_the_size_of_the_budget_and_no_latents():
    spec = make_spec((64, 64, 3), 6)
    cheetah = copy_of("planet", spec)
    assert cheetah.are_on_devices  # On a chip of 16 GB.
    assert 251_000 * 12_320 < cheetah.copy_bytes < 3 * 2**30
    dreamer = copy_of("dreamer", spec, **{"env.observation": "pixels"})
    assert dreamer.copy_bytes == pytest.approx(1_100_000 * 12_320, rel=0.03)


@pytest.mark.parametrize("limit", [10**9, 9000], ids=["grows", "gives way"])
def test_a_copy_that_short_episodes_outgrow_changes_no_batch(limit, tmp_path):
    """Each step is an episode, and so takes two rows."""
    config = small(replay__capacity=1000, env__time_limit=1).override(RARELY)
    sizes, size_copy = [], Batches._size_copy

    def noting(batches):
        size_copy(batches)
        sizes.append((batches.copy_bytes, batches.are_on_devices))

    with cpu_as_gpu(), mock.patch.object(Devices, "memory_limit", limit):
        jaxwm.train(config.override({"replay.on_device": False}), tmp_path / "host")
        with mock.patch.object(Batches, "_size_copy", noting):
            jaxwm.train(config, tmp_path / "copy")
    assert sizes[0][1] and sizes[-1][0] > sizes[0][0]
    assert sizes[-1][1] == (limit == 10**9)
    assert_same_run(tmp_path / "host", tmp_path / "copy")


def test_a_long_backlog_reaches_the_copy_in_pieces(monkeypatch):
    monkeypatch.setattr("jaxwm.parallel.device_replay._MAX_BYTES_PER_WRITE", 1500)
    replay = Replay(layout(SPEC), 40, 1)
    replay.extend(0, random_rows(SPEC, 37))
    indices = BatchIndices.of(np.arange(40).reshape(1, 20, 2))
    copy = DeviceReplay(replay, Devices(some_devices(4)))
    np.testing.assert_equal(jax.device_get(copy.gather(indices)), replay.gather(indices))


@pytest.mark.parametrize(
    ("chosen", "limit", "runs", "expected"),
    [
        (None, 5600, 1, True),
        (None, 5599, 1, False),
        (None, 5600, 2, False),
        (False, 10**9, 1, False),
        (True, 2800, 1, True),
        (True, 2799, 1, "lower replay.capacity"),
    ],
)
def test_the_copy_is_kept_where_it_fits_in_half_an_accelerator(chosen, limit, runs, expected):
    devices = mock.Mock(is_cpu=False, memory_limit=limit, runs_per_device=runs)
    config = small(replay__on_device=chosen)
    if isinstance(expected, str):
        with pytest.raises(jaxwm.UserError, match=expected):
            memory.keeps_copy_on_devices(config, 2800, devices)
    else:
        assert memory.keeps_copy_on_devices(config, 2800, devices) == expected
