"""Sets up this process for JAX, and leaves a caller's as it was."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.extend.backend
from jax.experimental.compilation_cache import compilation_cache

log = logging.getLogger(__name__)

_MAX_CACHE_BYTES = 2 * 2**30
_CACHE_OPTIONS = (
    "jax_enable_compilation_cache",
    "jax_compilation_cache_dir",
    "jax_compilation_cache_max_size",
    "jax_persistent_cache_min_compile_time_secs",
)
# The choice of a renderer sets variables that start with these.
_RENDERING = "MUJOCO_", "JAXWM_EGL", "PYOPENGL_"


@contextlib.contextmanager
def prepared() -> Iterator[None]:
    """Uses the compilation cache, and afterwards restores it and the variables of rendering."""
    options = {name: jax.config.values[name] for name in _CACHE_OPTIONS}
    variables = {name: x for name, x in os.environ.items() if name.startswith(_RENDERING)}
    use_compilation_cache()
    if is_changed := any(jax.config.values[name] != x for name, x in options.items()):
        compilation_cache.reset_cache()  # JAX looks at these options only once.
    try:
        yield
    finally:
        if is_changed:
            for name, value in options.items():
                jax.config.update(name, value)
            compilation_cache.reset_cache()
        for name in [name for name in os.environ if name.startswith(_RENDERING)]:
            del os.environ[name]
        os.environ.update(variables)


def run_cpu_calls_in_place() -> None:
    """Stops a CPU from queueing calls, which would only take cores and caches from Python.

    It has no effect once JAX has found its devices, or on any other device.
    """
    if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        jax.config.update("jax_cpu_enable_async_dispatch", False)


def use_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless the user has set up JAX's cache already."""
    is_set_up = jax.config.values["jax_compilation_cache_dir"]
    is_alone = jax.process_count() == 1
    if not is_alone and jax.default_backend() == "cpu":
        # Read back from the cache, such programs can deadlock in their sums over hosts.
        jax.config.update("jax_enable_compilation_cache", False)
    elif is_alone and not is_set_up:  # Only host 0 writes it, so several need a shared folder.
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        jax.config.update("jax_compilation_cache_dir", str(Path(home) / "jaxwm"))
        jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def use_cpu() -> None:
    """Leaves the accelerators to a job that is training. JAX must not have looked for them yet."""
    jax.config.update("jax_platforms", "cpu")


def use_cpu_if_taken() -> None:
    """Shares a GPU with a job that is training, and leaves it a TPU, which serves one process."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        jax.devices()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        log.warning("Using the CPU, since the accelerator cannot be had: %s", cause)
        use_cpu()
        jax.extend.backend.clear_backends()
