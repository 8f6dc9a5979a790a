"""Lets several runs share their compiled calls.

Each run is the ordinary loop, in a coroutine of its own, with a `Lane` for its devices. A lane's
compiled call waits until no run can go on. Then the runs that wait for the same program get one
`vmap` of it. A run that stops a job early or resumes elsewhere sits calls out.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import greenlet
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxwm.aliases import Array, PyTree
from jaxwm.backend.control_flow import AXIS
from jaxwm.backend.platforms import jit
from jaxwm.data.rows import Rows
from jaxwm.parallel.devices import Devices, Options, Program, from_shards

_RUNS = "runs"
_BATCHES = PartitionSpec(None, AXIS)


@dataclasses.dataclass(eq=False, slots=True)
class Slice:
    """One run's entry of an array that holds every run's. It stays on the devices until read."""

    whole: Array
    index: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The entry's shape, without the axis of runs."""
        return self.whole.shape[1:]

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    def is_ready(self) -> bool:
        """Whether the call that makes it has finished."""
        return self.whole.is_ready()

    def block_until_ready(self) -> None:
        """Waits for the call that makes it."""
        self.whole.block_until_ready()

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(np.asarray(self.whole)[self.index], dtype, copy=copy)


class _Call(NamedTuple):
    key: Hashable  # Calls with equal keys can be made as one.
    program: Program
    arguments: PyTree
    donates: bool = False  # Whether the program uses up its first argument.
    common: tuple[np.ndarray, ...] = ()  # Further arguments, which are equal for all runs.


class Lockstep:
    """Schedules runs. They get devices as far as both counts divide, and split batches on those."""

    def __init__(self, devices: Sequence[jax.Device], runs: int) -> None:
        self.runs = runs
        self.mesh = Mesh(np.reshape(devices, (math.gcd(runs, len(devices)), -1)), (_RUNS, AXIS))
        self.runs_per_device = runs // self.mesh.shape[_RUNS]
        self._by_run = NamedSharding(self.mesh, PartitionSpec(_RUNS))
        self._batches_by_run = NamedSharding(self.mesh, PartitionSpec(_RUNS, None, AXIS))
        self._programs: dict[Hashable, Program] = {}
        self.inits: dict[str, Program] = {}  # By the kind of run.

    def turns(self, tasks: Sequence[Callable[[Devices], None]]) -> Iterator[None]:
        """Runs each task on a lane to its end, and yields before each shared call."""
        lanes = [Lane(self, index) for index in range(len(tasks))]
        coroutines = [greenlet.greenlet(task) for task in tasks]
        ready: collections.deque[tuple[int, PyTree]] = collections.deque(enumerate(lanes))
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

    def program(
        self,
        name: Hashable,
        function: Program,
        quick: bool,
        donates: bool = False,
        are_own: Sequence[bool] = (),
        compiler_options: Options | None = None,
    ) -> Program:
        """`function` for all runs, compiled once: the first run's serves the others.

        `are_own` says of each argument whether it differs between the runs. By default all do.
        """
        if name not in self._programs:
            batched = jax.vmap(function, tuple(0 if x else None for x in are_own) or 0)
            if self.mesh.size > 1:
                own = self._by_run.spec
                inputs = tuple(own if x else PartitionSpec() for x in are_own) or own
                specs: Any = {"in_specs": inputs, "out_specs": self._by_run.spec}
                batched = jax.shard_map(
                    batched, mesh=self.mesh, axis_names={_RUNS}, check_vma=False, **specs
                )
            self._programs[name] = jit(
                batched,
                quick,
                compiler_options,
                self.mesh.devices.flat[0].platform,
                donate_argnums=(0,) if donates else (),
                out_shardings=self._by_run,
            )
        return self._programs[name]

    def place_batches(self, batches: Rows) -> Rows:
        """Puts [runs, K, B, ...] on the devices."""
        if self.mesh.size == 1 and self.mesh.devices.flat[0].platform == "cpu":
            return batches
        return jax.device_put(batches, self._batches_by_run)

    def _make(self, group: dict[int, _Call]) -> Iterator[tuple[int, PyTree]]:
        first = next(iter(group.values()))
        columns = zip(*(jax.tree.leaves(call.arguments) for call in group.values()), strict=True)
        stacked = [self._stack(dict(zip(group, column, strict=True))) for column in columns]
        head, *others = jax.tree.unflatten(jax.tree.structure(first.arguments), stacked)
        if first.donates and len(group) < self.runs:
            head = jax.tree.map(jnp.copy, head)  # Those that sit this call out still need theirs.
        leaves, structure = jax.tree.flatten(first.program(head, *others, *first.common))
        for index in group:
            yield index, jax.tree.unflatten(structure, [Slice(leaf, index) for leaf in leaves])

    def _stack(self, leaves: dict[int, Array]) -> Array:
        """One argument of all runs. Those that sit this call out get a copy of another's."""
        first = next(iter(leaves.values()))
        is_slice = isinstance(first, Slice)
        if is_slice and all(x.whole is first.whole and x.index == i for i, x in leaves.items()):
            return first.whole
        if any(isinstance(leaf, jax.Array) for leaf in leaves.values()):
            return self._stack_batches([leaves.get(index, first) for index in range(self.runs)])
        whole = np.array([np.asarray(leaves.get(index, first)) for index in range(self.runs)])
        if is_slice:  # It will come again, and need not be stacked twice.
            whole = jax.device_put(whole, self._by_run)
            for index, leaf in leaves.items():
                leaf.whole = whole
                leaf.index = index
        return whole

    def _stack_batches(self, batches: Sequence[jax.Array]) -> jax.Array:
        """Each run's [K, B, ...], from its copy of the replay, without leaving the devices."""
        parts = []
        for row, devices in enumerate(self.mesh.devices):
            mesh = Mesh(devices, AXIS)
            own = batches[row * self.runs_per_device :][: self.runs_per_device]
            parts.append(_stacking(mesh)(jax.device_put(own, NamedSharding(mesh, _BATCHES))))
        return from_shards((self.runs, *batches[0].shape), self._batches_by_run, *parts)


@functools.cache
def _stacking(mesh: Mesh) -> Program:
    return jax.jit(jnp.stack, out_shardings=NamedSharding(mesh, PartitionSpec(None, *_BATCHES)))


class Lane(Devices):
    """One run's view of the shared devices. Its state is a tree of `Slice`s."""

    def __init__(self, lockstep: Lockstep, index: int) -> None:
        super().__init__(list(lockstep.mesh.devices[index // lockstep.runs_per_device]))
        self.runs_per_device = lockstep.runs_per_device
        self.runs = lockstep.runs
        self.is_alone = False
        self._lockstep = lockstep
        self._scheduler = greenlet.getcurrent()
        self.follow("", lambda: (0, 0))

    def follow(self, kind: str, progress: Callable[[], tuple[int, int]]) -> None:
        self._kind = kind
        self.progress = progress

    def give_way(self) -> None:
        self._scheduler.switch(None)

    def replicate(self, tree: PyTree) -> PyTree:
        # No run has this index, so the first call stacks them.
        return jax.tree.map(lambda x: Slice(np.asarray(x)[None], -1), tree)

    def keep(self, tree: PyTree) -> PyTree:
        return self.replicate(tree)

    def one_copy(self, tree: PyTree) -> PyTree:
        return jax.device_put(jax.device_get(tree))

    def join(self, own: Rows) -> Rows:
        key = self._kind, own.reward.shape, *own.extras
        return self._scheduler.switch(_Call(key, self._lockstep.place_batches, (own,)))

    def compile_init(self, init: Program) -> Program:
        return self._lockstep.inits.setdefault(self._kind, super().compile_init(init))

    def compile_update(self, update: Program, quick: bool, name: str) -> Any:
        return self._shared(update, quick, name, donates=True)

    def compile_act(self, act: Program, quick: bool, name: str) -> Any:
        return self._shared(act, quick, name, donates=False)

    def compile_rollout(self, play: Program, quick: bool, name: str) -> Any:
        shared = self._shared(play, quick, name, donates=True)
        return lambda owned, given, schedule: shared(owned, given, common=(schedule,))

    def _shared(self, function: Program, quick: bool, name: str, donates: bool) -> Any:
        kind = self._kind

        def call(state: PyTree, *inputs: PyTree, common: tuple[np.ndarray, ...] = ()) -> PyTree:
            key = kind, name, *(leaf.shape for leaf in jax.tree.leaves(inputs))
            are_own = [True] * (1 + len(inputs)) + [False] * len(common)
            program = self._lockstep.program(
                key, function, quick, donates, are_own, self.compiler_options
            )
            key += tuple(x.tobytes() for x in common)
            return self._scheduler.switch(_Call(key, program, (state, *inputs), donates, common))

        return call
