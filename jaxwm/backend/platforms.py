"""What a program is compiled for, and how. CPUs and accelerators want different forms of it."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

Options = Mapping[str, int | bool | str]

QUICK_OPTIONS: dict[str, int | bool] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):  # These still have an older, quicker code generator.
    QUICK_OPTIONS["xla_cpu_use_fusion_emitters"] = False

_CPU_OPTIONS: dict[str, int | str] = {
    # That pass drops optimisation barriers before XLA fuses kernels, which they are to prevent.
    "xla_disable_hlo_passes": "cse_barrier_expander",
    # Higher levels take a fifth longer to compile, and their kernels are no faster.
    "xla_backend_optimization_level": 1,
}
if jax.__version_info__ < (0, 12):
    # These fail on a barrier in a tiny loop that they have made one kernel of.
    _CPU_OPTIONS["xla_disable_hlo_passes"] = "cse_barrier_expander,small-while-loop-hoisting"
    # Their YNNPACK convolves at a third of Eigen's speed.
    _CPU_OPTIONS["xla_cpu_experimental_ynn_fusion_type"] = (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    )


def target() -> str:
    """The platform on which the program being traced will run: "cpu", "gpu" or "tpu".

    Training traces under the mesh of its devices, which need not be this machine's.
    """
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device.platform if device else jax.default_backend()


def is_for_cpu() -> bool:
    """Whether the program being traced will run on a CPU."""
    return target() == "cpu"


def jit(
    function: Callable,
    quick: bool,
    compiler_options: Options | None = None,
    platform: str | None = None,
    **options: Any,
) -> jax.stages.Wrapped:
    """`jax.jit`, with the options that suit a `platform`, by default this machine's.

    If `quick`, it compiles several times sooner, to a slower program.
    """
    for_xla = {
        **(_CPU_OPTIONS if (platform or jax.default_backend()) == "cpu" else {}),
        **(QUICK_OPTIONS if quick else {}),
        **(compiler_options or {}),
    }
    return jax.jit(function, compiler_options=for_xla or None, **options)
