"""Training on a CPU reuses freed memory. The page faults are counted in a fresh process."""

import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")

COUNT_FAULTS = """
import resource, jaxwm
from jaxwm.training.train import starting

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(2**27)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with starting(jaxwm.load_config("sac:debug")):
    print(faults(), faults())
"""


@pytest.mark.parametrize(
    ("users_own", "is_reused"), [({}, True), ({"MALLOC_MMAP_MAX_": "65536"}, False)]
)
def test_a_freed_block_is_reused_unless_the_user_tunes_the_allocator(users_own, is_reused):
    untuned = {k: x for k, x in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_"))}
    environment = untuned | users_own | {"JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", COUNT_FAULTS], env=environment)
    first, second = map(int, output.split()[-2:])
    assert (second < first / 10) == is_reused


LEFT_BEHIND = """
import os, jax, numpy as np, psutil, jaxwm
from jaxwm.envs import rendering
from jaxwm.training.train import starting

def state():
    return dict(os.environ), jax.config.values["jax_compilation_cache_dir"]

config = jaxwm.load_config("sac:debug")
jax.devices()
before = state()
with starting(config):
    rendering.choose_backend(required=False)
    assert state()[0] != before[0] and state()[1]
assert state() == before
array = np.ones(2**25)
held = psutil.Process().memory_info().rss
del array
print((held - psutil.Process().memory_info().rss) // 2**20)
"""


def test_the_callers_allocator_variables_and_cache_are_as_they_were():
    unset = "MALLOC_", "MUJOCO_", "JAX_COMPILATION_CACHE_DIR"
    env = {name: x for name, x in os.environ.items() if not name.startswith(unset)}
    freed = subprocess.check_output([sys.executable, "-c", LEFT_BEHIND], env=env, text=True)
    assert int(freed.split()[-1]) >= 250
