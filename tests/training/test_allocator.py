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
