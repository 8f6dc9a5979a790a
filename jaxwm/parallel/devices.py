"""Where arrays live and programs run: state is replicated, and batches are sharded."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxwm.aliases import PyTree
from jaxwm.backend.control_flow import AXIS
from jaxwm.backend.platforms import Options, jit
from jaxwm.data.replay import BatchIndices
from jaxwm.data.rows import Rows
from jaxwm.errors import UserError
from jaxwm.parallel.hosts import Hosts, equal_shares

# A function of pytrees, before or after it is compiled.
Program = Callable[..., PyTree]


class Devices:
    """A one-axis mesh. Learning uses all of it, and acting this host's part."""

    # How many runs share this process, and each of its devices.
    runs = runs_per_device = 1

    def __init__(self, devices: Sequence[jax.Device] | None = None) -> None:
        self._devices = equal_shares(devices or jax.devices())
        self.local = [x for x in self._devices if x.process_index == jax.process_index()]
        self.hosts = Hosts(self._devices)
        self.count = len(self._devices)
        self.platform = self._devices[0].platform
        #: Further options of XLA, for the programs that are compiled from now on.
        self.compiler_options: Options = {}
        #: Whether a compiled call waits for no other host or run.
        self.is_alone = self.hosts.count == 1
        self._mesh = Mesh(self._devices, AXIS)
        self._local_mesh = Mesh(self.local, AXIS)
        #: A copy on every device, and a batch of [K, B, ...] divided along B.
        self.replicated = NamedSharding(self._mesh, PartitionSpec())
        self.sharded = NamedSharding(self._mesh, PartitionSpec(None, AXIS))
        #: A copy and a divided batch, on this host's devices alone.
        self.on_this_host = NamedSharding(self._local_mesh, PartitionSpec())
        self.over_this_host = NamedSharding(self._local_mesh, PartitionSpec(None, AXIS))
        #: Moves the valid rows of each batch of [K, B, ...] to its front.
        self.valid_first = jax.jit(_valid_first, out_shardings=self.sharded)

    @property
    def is_cpu(self) -> bool:
        """Whether the devices are CPUs, and not GPUs or TPUs."""
        return self.platform == "cpu"

    @property
    def is_cuda(self) -> bool:
        """Whether the devices are NVIDIA's GPUs."""
        return "cuda" in self._devices[0].client.platform_version

    @property
    def memory_limit(self) -> int | None:
        """The bytes that JAX may use on each device. A CPU has no limit of its own."""
        return (self.local[0].memory_stats() or {}).get("bytes_limit")

    def describe(self) -> str:
        """The number and kind of the devices, such as "4 x TPU v4 (tpu)"."""
        first = self._devices[0]
        hosts = f" on {self.hosts.count} hosts" if self.hosts.count > 1 else ""
        return f"{self.count} x {first.device_kind} ({first.platform}){hosts}"

    def require(self, kind: str) -> None:
        """Refuses to spend days on a CPU when the config asked for an accelerator."""
        if kind == "accelerator" and self.is_cpu:
            raise UserError(
                "device is 'accelerator', but JAX found only a CPU; install the cuda or tpu "
                "extra, or pass --config.device=any"
            )

    def replicate(self, tree: PyTree) -> PyTree:
        """Copies a tree, which every host must have, to every device."""
        if self.replicated.is_fully_addressable:
            return jax.device_put(tree, self.replicated)
        # Across hosts, `device_put` would send every array to all of them to compare it.
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, self.replicated, x.__getitem__), tree
        )

    def keep(self, tree: PyTree) -> PyTree:
        """Copies a tree to this host's devices, as acting returns its carry."""
        return jax.device_put(tree, self.on_this_host)

    def for_acting(self, tree: PyTree) -> PyTree:
        """This host's copies of a replicated tree."""
        if self.hosts.count == 1:
            return tree
        return jax.tree.map(lambda x: from_shards(x.shape, self.on_this_host, x), tree)

    def one_copy(self, tree: PyTree) -> PyTree:
        """A replicated tree on one device, for programs that are compiled elsewhere."""
        return jax.tree.map(lambda x: x.addressable_data(0), tree)

    def own_part(self, indices: BatchIndices) -> BatchIndices:
        """This host's share of [K, B, T] along B, once padding has made the devices divide it."""
        padded = indices.divisible(self.count)
        if self.hosts.count == 1:
            return padded
        size = padded.slots.shape[1] // self.hosts.count
        return padded.map(lambda x: x[:, self.hosts.index * size :][:, :size])

    def join(self, own: Rows) -> Rows:
        """Each host's part of a batch, [K, b, ...], as one that is divided among all devices."""
        if self.count == 1:
            return own  # A compiled call takes NumPy's arrays sooner than `device_put` would.
        if not isinstance(own.reward, jax.Array):
            own = jax.device_put(own, self.over_this_host)
        if self.hosts.count == 1:
            return own

        def whole(part: jax.Array) -> jax.Array:
            shape = len(part), self.hosts.count * part.shape[1], *part.shape[2:]
            return from_shards(shape, self.sharded, part)

        return own.map(whole)

    def compile_init(self, init: Program) -> Program:
        """Compiles `init(key)`, which runs once."""
        return jit(init, quick=True, platform=self.platform)

    def compile_update(self, update: Program, quick: bool, name: str) -> jax.stages.Wrapped:
        """Compiles `update(state, ...)`, which uses up that state. Its results are replicated."""
        traced = _under(self._mesh, update)
        return self._jit(traced, quick, donate_argnums=0, out_shardings=self.replicated)

    def compile_act(self, act: Program, quick: bool, name: str) -> jax.stages.Wrapped:
        """Compiles `act(policy, inputs)`, whose inputs and results are [environments, ...]."""

        def divided(policy: PyTree, inputs: PyTree) -> PyTree:
            if len(self.local) == 1 or len(jax.tree.leaves(inputs)[0]) % len(self.local):
                # This lets a planner spread its candidates.
                return _under(self._local_mesh, act)(policy, inputs)
            by_env = NamedSharding(self._local_mesh, PartitionSpec(AXIS))
            return act(policy, jax.lax.with_sharding_constraint(inputs, by_env))

        return self._jit(divided, quick, out_shardings=self.on_this_host)

    def compile_rollout(self, play: Program, quick: bool, name: str) -> jax.stages.Wrapped:
        """Compiles `play(owned, given, schedule)` for this host's devices. It uses up `owned`.

        Runs that share the call have equal schedules, so its loops need not be batched.
        """
        traced = _under(self._local_mesh, play)
        return self._jit(traced, quick, donate_argnums=0, out_shardings=self.on_this_host)

    def follow(self, kind: str, progress: Callable[[], tuple[int, int]]) -> None:
        """Says what kind of run compiles from now on, and how to ask how far it has come."""

    def give_way(self) -> None:
        """Lets the other runs of this process go on, while this one would only wait."""

    def _jit(self, function: Program, quick: bool, **options: Any) -> jax.stages.Wrapped:
        return jit(function, quick, self.compiler_options, self.platform, **options)


def shapes_on(sharding: NamedSharding, tree: PyTree) -> PyTree:
    """Stand-ins for the arrays of a tree, from which a program compiles as it does from them."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def from_shards(shape: tuple[int, ...], sharding: NamedSharding, *parts: jax.Array) -> jax.Array:
    """One array made of this host's shards of `parts`, which are not copied."""
    shards = [shard.data for part in parts for shard in part.addressable_shards]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


def _under(mesh: Mesh, function: Program) -> Program:
    """Lets `function` see the kind and the number of the devices for which it is traced."""

    def on_mesh(*arguments: PyTree) -> PyTree:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return function(*arguments)

    # Traces and profiles show this name.
    on_mesh.__name__ = getattr(function, "func", function).__name__
    return on_mesh


def _valid_first(batches: Rows) -> Rows:
    order = jnp.argsort(~batches.valid[:, :, -1], axis=1, stable=True)
    return batches.map(lambda x: jax.vmap(lambda rows, order: rows[order])(x, order))
