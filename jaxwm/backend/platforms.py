"""Tells traced code what it is compiled for, since CPUs and accelerators want different forms."""

import jax


def target() -> str:
    """The platform on which the program being traced will run: "cpu", "gpu" or "tpu".

    Training traces under the mesh of its devices, which need not be this machine's.
    """
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device.platform if device else jax.default_backend()


def is_for_cpu() -> bool:
    """Whether the program being traced will run on a CPU."""
    return target() == "cpu"
