"""Four simulated devices, one compilation cache for the whole test run, and seeded properties.

With JAXWM_TEST_PLATFORM=cuda the tests run on the GPUs, and skip where they need more of them.
"""

import gc
import os
import shutil
import tempfile
from pathlib import Path

import hypothesis
import jax
import pytest

from jaxwm.backend.platforms import QUICK_OPTIONS
from jaxwm.parallel.process import run_cpu_calls_in_place
from jaxwm.reporting.console import show_messages

ROOT = Path(__file__).parents[1]

os.environ["JAX_PLATFORMS"] = PLATFORM = os.environ.get("JAXWM_TEST_PLATFORM", "cpu")
# Tiny programs spend their time being traced and compiled.
FLAGS = QUICK_OPTIONS | {"xla_cpu_parallel_codegen_split_count": 1}
gc.set_threshold(50_000, 20, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)
if PLATFORM == "cuda":  # Tests share the GPU, compare bits, and expect full float32 products.
    FLAGS |= {"xla_gpu_autotune_level": 0, "xla_gpu_deterministic_ops": True}
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    jax.config.update("jax_default_matmul_precision", "highest")
os.environ["XLA_FLAGS"] = " ".join(f"--{k}={str(v).lower()}" for k, v in FLAGS.items())
# Subprocesses import the toy environments from here.
os.environ["PYTHONPATH"] = str(ROOT)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each would compile the package again.
jax.config.update("jax_platforms", PLATFORM)
jax.config.update("jax_num_cpu_devices", 4)
run_cpu_calls_in_place()
show_messages()

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="hold every preset to every check")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        os.environ["XDG_CACHE_HOME"] = cache = tempfile.mkdtemp(prefix="jaxwm-tests-")
        os.environ["XDG_CONFIG_HOME"] = os.path.join(cache, "config")
        config.add_cleanup(lambda: shutil.rmtree(cache))
    # Workers and subprocesses share even the smallest programs.
    options = {
        "jax_compilation_cache_dir": os.path.join(os.environ["XDG_CACHE_HOME"], "programs"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in options.items():
        os.environ[name.upper()] = str(value)
        jax.config.update(name, value)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A file's tests share fixtures, so they go to one worker unless they name another group."""
    if not config.option.full:
        spared = [item for item in items if is_only_for_full(item)]
        config.hook.pytest_deselected(items=spared)
        items[:] = [item for item in items if not is_only_for_full(item)]
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def is_only_for_full(item):
    marks = {mark.name for mark in item.iter_markers()}
    is_spared = {"thorough", "akin"} <= marks and not {"for_models", "model"} <= marks
    return "full" in marks or is_spared


@pytest.fixture
def without_pages(monkeypatch):
    """Drawing report.html takes longer than a tiny run."""
    monkeypatch.setattr("jaxwm.training.reporter.write_page", lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def one_device_by_default():
    """Runs use one device, as they do in a subprocess, unless a test asks for four."""
    from tests.helpers import using_devices

    with using_devices(1):
        yield
