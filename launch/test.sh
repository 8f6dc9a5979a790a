#!/usr/bin/env bash
# Sets up .venv if needed, then tests on the CPU. Arguments go to pytest; -m "" adds the slow tests.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/launch/setup.sh" dev
cd "$root"
JAX_PLATFORMS=cpu exec "${JAXWM_VENV:-$root/.venv}/bin/python" -m pytest --numprocesses 2 --dist loadgroup "$@"
