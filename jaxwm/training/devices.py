"""The only module that knows about devices: state is replicated, and batches are sharded."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxwm.data.rows import Rows
from jaxwm.errors import UserError

_MAX_CACHE_BYTES = 2 * 2**30

QUICK_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):  # These still have an older, quicker code generator.
    QUICK_OPTIONS["xla_cpu_use_fusion_emitters"] = False


class Devices:
    """A one-axis mesh. Learning uses all of it, and acting its first device."""

    def __init__(self, devices: Sequence[Any] | None = None) -> None:
        self._devices = list(devices or jax.devices())
        mesh = jax.make_mesh(
            (len(self._devices),), ("batch",), (AxisType.Auto,), devices=self._devices
        )
        self._replicated = NamedSharding(mesh, PartitionSpec())
        self._sharded = NamedSharding(mesh, PartitionSpec(None, "batch"))

    @property
    def is_cpu(self) -> bool:
        """Whether there is no accelerator."""
        return self._devices[0].platform == "cpu"

    def describe(self) -> str:
        """For example "4 x TPU v4 (tpu)"."""
        first = self._devices[0]
        return f"{len(self._devices)} x {first.device_kind} ({first.platform})"

    def require(self, kind: str) -> None:
        """Refuses to spend days on a CPU when the config asked for an accelerator."""
        if kind == "accelerator" and self.is_cpu:
            raise UserError(
                "device is 'accelerator', but JAX found only a CPU; install the cuda or tpu "
                "extra, or pass --config.device=any"
            )

    def replicate(self, tree: Any) -> Any:
        """Copies a tree to every device."""
        return jax.device_put(tree, self._replicated)

    def for_acting(self, tree: Any) -> Any:
        """The first device's copy of a replicated tree."""
        if len(self._devices) == 1:
            return tree
        return jax.tree.map(lambda x: x.addressable_data(0), tree)

    def shard(self, batches: Rows) -> Rows:
        """Splits [K, B, ...] along B, first padding it with invalid rows until it divides."""
        if self.is_cpu and len(self._devices) == 1:
            return batches  # A compiled call takes these sooner than `device_put` would.
        size = batches.reward.shape[1]
        padded = batches.padded(size + -size % len(self._devices), axis=1)
        return jax.device_put(padded, self._sharded)

    def compile_update(self, update: Callable[..., Any], quick: bool) -> Any:
        """Compiles a function whose results are replicated."""
        return jit(update, quick, out_shardings=self._replicated)


def jit(function: Callable[..., Any], quick: bool, **options: Any) -> Any:
    """`jax.jit`. If `quick`, it compiles several times sooner, to a slower program."""
    return jax.jit(function, compiler_options=QUICK_OPTIONS if quick else None, **options)


def use_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless the user has set up JAX's cache already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        jax.config.update("jax_compilation_cache_dir", str(Path(home) / "jaxwm"))
        jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
