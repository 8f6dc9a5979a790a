"""Gets a job's batches to the devices: as indices into a copy there, or as rows from the host."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxwm.agents.schedule import Job
from jaxwm.aliases import PyTree
from jaxwm.data.draws import Draw, Sources, Windows
from jaxwm.data.replay import PADDING, BatchIndices, Replay
from jaxwm.data.rows import Rows, extra_names, row_bytes
from jaxwm.errors import RunError
from jaxwm.integers import ceil_div, round_up
from jaxwm.parallel.device_replay import DeviceReplay
from jaxwm.parallel.devices import Devices, shapes_on
from jaxwm.runs import random_streams
from jaxwm.runs.config import Config
from jaxwm.runs.random_streams import Purpose
from jaxwm.training import memory
from jaxwm.training.updates import each_draw

# Gathering a batch of frames takes longer than an accelerator's update, so two are under way.
_CALLS_AHEAD = 2


class Batches:
    """Draws batches. Each depends only on the job's seed, the update's number and the rows."""

    def __init__(
        self, config: Config, sources: Sources, devices: Devices, start_extras: Iterable[str] = ()
    ) -> None:
        self._config = config
        self._sources = sources
        self._devices = devices
        self._first_row_only = extra_names(start_extras)
        self._is_sharded = len(sources.replay.written) < config.env.count
        self._copies: dict[Replay, DeviceReplay] = {}
        self._drawable: set[Draw] = set()  # Those that every host's shard can give.
        self._size_copy()

    @property
    def are_on_devices(self) -> bool:
        """Whether batches come from a copy on the devices. One that has grown may no longer fit."""
        replay = self._sources.replay
        if self._copy_length < replay.ring_size and self._copy_length < replay.written.max():
            self._size_copy()
        return self._has_copy

    @property
    def copy_bytes(self) -> int:
        """The size of the copy of the replay and of the dataset, whether or not it is kept."""
        replay, dataset = self._sources.replay, self._sources.dataset
        layout = {name: x for name, x in replay.layout.items() if name not in self._first_row_only}
        of_dataset = dataset.rows.capacity * dataset.rows.row_bytes if dataset else 0
        return self._copy_length * len(replay.written) * row_bytes(layout) + of_dataset

    def copy_of(self, store: Replay) -> DeviceReplay:
        """The copy of the replay, or of the dataset's rows."""
        if store not in self._copies:
            length = self._copy_length if store is self._sources.replay else None
            self._copies[store] = DeviceReplay(store, self._devices, length, self._starts(store))
        return self._copies[store]

    def _size_copy(self) -> None:
        self._copies.clear()  # The host has every row, so the old and the new never both exist.
        self._copy_length = memory.copy_length(self._config, self._sources.replay)
        self._has_copy = memory.keeps_copy_on_devices(self._config, self.copy_bytes, self._devices)

    def _starts(self, store: Replay) -> tuple[str, ...]:
        return self._first_row_only if store is self._sources.replay else ()

    def can_draw(self, job: Job) -> bool:
        """Whether every host has the rows for a job's batches."""
        draws = job.listed_draws
        has_rows = all(map(self._sources.can_draw, draws))
        if not self._is_sharded:
            return has_rows
        if not self._drawable.issuperset(draws):
            if not all(self._devices.hosts.gather(has_rows)):
                return False
            self._drawable.update(draws)
        elif not has_rows:
            raise RunError("this host's rows no longer hold a step; raise replay.capacity")
        return True

    def of(
        self, job: Job, seed: int, calls: Sequence[range], capacity: int
    ) -> Generator[PyTree, None, None]:
        """For each call, which is a range of updates, its batches: [capacity, B, T, ...].

        The replay must not change until the last has been taken.
        """
        queue = self._sources.fresh
        waiting = {x: queue.waiting(x.length) for x in job.listed_draws if x.fresh_first}

        def fresh(draw: Draw, updates: range) -> Windows | None:
            size = self._own_part(draw).size
            start, stop = (size * (x - calls[0].start) for x in (updates.start, updates.stop))
            return waiting[draw].part(start, stop) if draw.fresh_first else None

        def gather(updates: range) -> PyTree:
            return each_draw(
                lambda x: self._gather(x, seed, updates, capacity, fresh(x, updates)), job.draws
            )

        # `are_on_devices` must be asked on every call, since it resizes a copy that is outgrown.
        runs_ahead = not (self.are_on_devices or job.stops_early) and len(calls) > 1
        gathered = _ahead(gather, calls) if runs_ahead else map(gather, calls)
        for updates, own in zip(calls, gathered, strict=True):
            # Only now, so that a run which stops between two calls draws the same when it resumes.
            for windows in filter(None, (fresh(draw, updates) for draw in waiting)):
                queue.remove(windows)
            yield each_draw(self._join, job.draws, own)

    def shapes(self, job: Job, capacity: int) -> PyTree:
        """What `of` gives for one call, as shapes to compile for."""

        def of_draw(draw: Draw) -> Rows:
            size, length = self._sources.shape(draw)
            leading = capacity, round_up(size, self._devices.count)
            store = self._sources.store(draw)
            indices = BatchIndices.of(np.full(length, PADDING))
            replaced = self._sources.replaced(draw, indices)
            window = store.gather(indices, self._starts(store), replaced)
            return window.map(lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype))

        return shapes_on(self._devices.sharded, each_draw(of_draw, job.draws))

    def _gather(
        self, draw: Draw, seed: int, updates: range, capacity: int, fresh: Windows | None
    ) -> Rows:
        """This host's part of the batches of one draw."""
        indices = self._pick(draw, seed, updates, fresh).padded(capacity)
        store = self._sources.store(draw)
        replaced = self._sources.replaced(draw, indices)
        if self._has_copy:
            return self.copy_of(store).gather(indices, replaced)
        return store.gather(indices, self._starts(store), replaced)

    def _pick(self, draw: Draw, seed: int, updates: range, fresh: Windows | None) -> BatchIndices:
        hosts = self._devices.hosts
        generator = functools.partial(random_streams.generator, seed, Purpose.BATCH)
        if not self._is_from_shards(draw):
            indices = self._sources.pick(draw, list(map(generator, updates)), fresh)
            return self._devices.own_part(indices)
        # Each host draws its part of the batch from its shard. They take turns at the remainder.
        size = self._sources.shape(draw)[0]
        generators = [generator(update, hosts.index) for update in updates]
        own = self._sources.pick(self._own_part(draw), generators, fresh)
        sits_out = (hosts.index + np.array(updates)) % hosts.count < -size % hosts.count
        own.valid[sits_out, -1] = False
        return own.divisible(len(self._devices.local))

    def _own_part(self, draw: Draw) -> Draw:
        """What this host picks: all of a draw, or its shard's part."""
        if not self._is_from_shards(draw):
            return draw
        size = ceil_div(self._sources.shape(draw)[0], self._devices.hosts.count)
        return dataclasses.replace(draw, size=size)

    def _join(self, draw: Draw, own: Rows) -> Rows:
        batches = self._devices.join(own)
        if draw.kind == "windows" or not self._is_from_shards(draw):
            return batches
        has_gaps = draw.kind == "survey" or draw.size % self._devices.count > 0
        return self._devices.valid_first(batches) if has_gaps else batches

    def _is_from_shards(self, draw: Draw) -> bool:
        return self._is_sharded and draw.source == "replay"


def _ahead(gather: Callable[[range], PyTree], calls: Sequence[range]) -> Iterator[PyTree]:
    """`map(gather, calls)`, with the next few being made on threads."""
    with ThreadPoolExecutor(_CALLS_AHEAD, "batches") as threads:
        coming = collections.deque(threads.submit(gather, call) for call in calls[:_CALLS_AHEAD])
        for call in calls[_CALLS_AHEAD:]:
            coming.append(threads.submit(gather, call))
            yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
