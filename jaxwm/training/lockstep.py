"""Lets several runs share their compiled calls.

Each run is the ordinary loop, in a coroutine of its own, with a `Lane` for its devices. A lane's
compiled call waits until no run can go on. Then the runs that wait for the same program get one
`vmap` of it. A run that stops a job early, skips an update or resumes elsewhere sits calls out.
"""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import greenlet
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxwm.data.rows import Rows
from jaxwm.maths.spreading import AXIS
from jaxwm.training.devices import Devices, divisible, jit

_RUNS = "runs"


class Slice:
    """One run's entry of an array that holds every run's. It stays on the devices until read."""

    __slots__ = ("index", "whole")

    def __init__(self, whole: Any, index: int) -> None:
        self.whole, self.index = whole, index

    @property
    def shape(self) -> tuple[int, ...]:
        """Without the axis of runs."""
        return self.whole.shape[1:]

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(np.asarray(self.whole)[self.index], dtype, copy=copy)


class _Call(NamedTuple):
    key: Hashable  # Calls with equal keys can be made as one.
    program: Callable[..., Any]
    arguments: Any


class Lockstep:
    """Runs get devices of their own as far as both divide, and share batches over the rest."""

    def __init__(self, devices: Sequence[Any], runs: int) -> None:
        self.devices, self.runs = devices, runs
        self.mesh = Mesh(np.reshape(devices, (math.gcd(runs, len(devices)), -1)), (_RUNS, AXIS))
        self._by_run = NamedSharding(self.mesh, PartitionSpec(_RUNS))
        self._programs: dict[Hashable, Any] = {}
        self.inits: dict[str, Any] = {}  # By the kind of run.

    def turns(self, tasks: Sequence[Callable[[Devices], None]]) -> Iterator[None]:
        """Runs each task on a lane to its end, and yields before each shared call."""
        lanes = [Lane(self) for _ in tasks]
        coroutines = [greenlet.greenlet(task) for task in tasks]
        ready: collections.deque[tuple[int, Any]] = collections.deque(enumerate(lanes))
        waiting: dict[int, _Call] = {}
        last: Hashable = None
        try:
            while True:
                while ready:
                    index, result = ready.popleft()
                    if call := coroutines[index].switch(result):
                        waiting[index] = call
                    elif not coroutines[index].dead:
                        ready.append((index, None))
                if not waiting:
                    return
                yield
                # The run that is furthest behind goes first, so that all meet again.
                behind = min(waiting, key=lambda i: (lanes[i].progress(), waiting[i].key != last))
                last = waiting[behind].key
                group = {i: waiting.pop(i) for i in sorted(waiting) if waiting[i].key == last}
                ready.extend(self._make(group))
        finally:
            for coroutine in filter(None, coroutines):
                coroutine.throw()  # It closes its environments and files.

    def program(self, name: Hashable, function: Callable[..., Any], quick: bool) -> Any:
        """`function` for all runs, compiled once: the first run's serves the others."""
        if name not in self._programs:
            batched = jax.vmap(function)
            if self.mesh.size > 1:
                specs: Any = {"in_specs": self._by_run.spec, "out_specs": self._by_run.spec}
                batched = jax.shard_map(
                    batched, mesh=self.mesh, axis_names={_RUNS}, check_vma=False, **specs
                )
            self._programs[name] = jit(batched, quick, out_shardings=self._by_run)
        return self._programs[name]

    def place_batches(self, batches: Rows) -> Rows:
        """[runs, K, B, ...] on the devices."""
        if self.mesh.size == 1 and self.devices[0].platform == "cpu":
            return batches
        return jax.device_put(batches, NamedSharding(self.mesh, PartitionSpec(_RUNS, None, AXIS)))

    def _make(self, group: dict[int, _Call]) -> Iterator[tuple[int, Any]]:
        first = next(iter(group.values()))
        columns = zip(*(jax.tree.leaves(call.arguments) for call in group.values()), strict=True)
        stacked = [self._stack(dict(zip(group, column, strict=True))) for column in columns]
        results = first.program(*jax.tree.unflatten(jax.tree.structure(first.arguments), stacked))
        leaves, structure = jax.tree.flatten(results)
        for index in group:
            yield index, jax.tree.unflatten(structure, [Slice(leaf, index) for leaf in leaves])

    def _stack(self, leaves: dict[int, Any]) -> Any:
        """One argument of all runs. Those that sit this call out get a copy of another's."""
        first = next(iter(leaves.values()))
        is_slice = isinstance(first, Slice)
        if is_slice and all(x.whole is first.whole and x.index == i for i, x in leaves.items()):
            return first.whole
        whole = np.array([np.asarray(leaves.get(index, first)) for index in range(self.runs)])
        if is_slice:  # It will come again, and need not be stacked twice.
            whole = jax.device_put(whole, self._by_run)
            for index, leaf in leaves.items():
                leaf.whole, leaf.index = whole, index
        return whole


class Lane(Devices):
    """One run's view of the shared devices. Its state is a tree of `Slice`s."""

    def __init__(self, lockstep: Lockstep) -> None:
        super().__init__(lockstep.devices)
        self._lockstep, self.runs = lockstep, lockstep.runs
        self._scheduler = greenlet.getcurrent()
        self._kind, self.progress = "", lambda: (0, 0)

    @property
    def is_alone(self) -> bool:
        return False

    def follow(self, kind: str, progress: Callable[[], tuple[int, int]]) -> None:
        self._kind, self.progress = kind, progress

    def give_way(self) -> None:
        self._scheduler.switch(None)

    def replicate(self, tree: Any) -> Any:
        # No run has this index, so the first call stacks them.
        return jax.tree.map(lambda x: Slice(np.asarray(x)[None], -1), tree)

    def one_copy(self, tree: Any) -> Any:
        return jax.device_put(jax.device_get(tree))

    def shard(self, batches: Rows) -> Rows:
        batches = divisible(batches, self._lockstep.mesh.shape[AXIS])
        key = self._kind, batches.reward.shape, *batches.extras
        return self._scheduler.switch(_Call(key, self._lockstep.place_batches, (batches,)))

    def compile_init(self, init: Callable[[jax.Array], Any]) -> Any:
        return self._lockstep.inits.setdefault(self._kind, super().compile_init(init))

    def compile_update(self, update: Callable[..., Any], quick: bool, name: str) -> Any:
        return functools.partial(self._call, (self._kind, name), update, quick)

    def compile_act(self, act: Callable[..., Any], quick: bool, name: str) -> Any:
        return functools.partial(self._call, (self._kind, name), act, quick)

    def _call(self, name: Hashable, function: Any, quick: bool, state: Any, *inputs: Any) -> Any:
        key = name, *(leaf.shape for leaf in jax.tree.leaves(inputs))
        program = self._lockstep.program(key, function, quick)
        return self._scheduler.switch(_Call(key, program, (state, *inputs)))
