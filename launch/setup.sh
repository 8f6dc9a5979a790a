#!/usr/bin/env bash
# Makes .venv in the clone and installs jaxwm there. Does nothing when that is up to date.
# Usage: launch/setup.sh [EXTRA...]     for example dev, wandb or bench
# PYTHON picks the interpreter, JAXWM_VENV the folder, and JAXWM_DEVICE one of cpu, cuda, cuda13
# and tpu.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${JAXWM_VENV:-$root/.venv}
# shellcheck source=launch/common.sh
source "$root/launch/common.sh"

find_python() {
  for candidate in ${PYTHON:+"$PYTHON"} python3.12 python3.13 python3.11 python3; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12), (3, 13)])' 2>/dev/null; then
      echo "$candidate"
      return
    fi
    [ -z "${PYTHON:-}" ] || fail "PYTHON=$PYTHON is not Python 3.11, 3.12 or 3.13"
  done
  fail "jaxwm needs Python 3.11, 3.12 or 3.13. Install one (apt-get install python3.12-venv, or uv python install 3.12), or set PYTHON."
}

find_device() {
  # No pipe: under pipefail it would fail whenever its reader ended first.
  if [[ $(nvidia-smi -L 2>/dev/null) = *"GPU "[0-9]*"(UUID: "* ]]; then
    echo cuda
  # TPUs are PCI devices with Google's vendor id, and appear as /dev/accel* or through VFIO.
  elif { [ -e /dev/accel0 ] || [ -e /dev/vfio/0 ]; } && grep -qs 0x1ae0 /sys/bus/pci/devices/*/vendor; then
    echo tpu
  else
    echo cpu
  fi
}

# CUDA 13 needs driver 580 and compute capability 7.5. Both builds of cuDNN write the same files, so
# a folder keeps the one that it has. With no GPU to ask, as on a login node, CUDA 12 is the safer.
cuda_extra() {
  local gpus
  gpus=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null) || true
  if compgen -G "$venv/lib/*/site-packages/jax_cuda12_plugin" >/dev/null; then
    echo cuda
  elif compgen -G "$venv/lib/*/site-packages/jax_cuda13_plugin" >/dev/null ||
    awk -F, '/^[0-9]/ { if ($1 + 0 >= 580 && $2 + 0 >= 7.5) new++; else old++ } END { exit old || !new }' <<<"$gpus"; then
    echo cuda13
  else
    echo cuda
  fi
}

extras=("$@")
device=${JAXWM_DEVICE:-$(find_device)}
case $device in
  cuda) extras+=("$(cuda_extra)") ;;
  cuda13 | tpu) extras+=("$device") ;;
  cpu) ;;
  *) fail "JAXWM_DEVICE must be cpu, cuda, cuda13 or tpu, not $device" ;;
esac
if [[ " ${extras[*]-} " = *" bench "* && " ${extras[*]-} " = *" cuda "* ]]; then
  fail "bench brings PyTorch for CUDA 13, whose cuDNN would overwrite that of JAX for CUDA 12. It needs driver 580 or later, and a new $venv"
fi

# One stamp per extra, so that asking for fewer never installs again.
stamps=$venv/installed-$(echo "$root" | cat - "$root/pyproject.toml" "$root/constraints.txt" | cksum | tr -d ' ')
is_current() {
  for extra in base ${extras[@]+"${extras[@]}"}; do [ -e "$stamps/$extra" ] || return 1; done
}
is_current && exit 0

# Jobs that start together on a shared disk take turns.
mkdir -p "$venv"
if command -v flock >/dev/null; then
  exec 9>"$venv/setup.lock"
  flock 9 || echo "warning: $venv cannot be locked, so let no other job install there now" >&2
  is_current && exit 0
fi

if [ ! -x "$venv/bin/pip" ]; then
  python=$(find_python)
  "$python" -m venv "$venv" || fail "cannot make $venv. On Debian or Ubuntu: apt-get install python3-venv"
fi
list=$(IFS=,; echo "${extras[*]-}")
echo "Installing jaxwm${list:+[$list]} into $venv..." >&2
(cd "$root" && "$venv/bin/python" -m pip install --quiet --constraint constraints.txt --editable ".${list:+[$list]}" >&2)
# pyproject.toml says why Python 3.13 gets dm_control this way.
if [ -d "$venv/lib/python3.13" ]; then
  "$venv/bin/python" -m pip install --quiet --constraint "$root/constraints.txt" --no-deps dm_control >&2
fi
mkdir -p "$stamps"
for extra in base ${extras[@]+"${extras[@]}"}; do touch "$stamps/$extra"; done

if ! "$venv/bin/python" -c 'from jaxwm.envs.rendering import choose_backend; choose_backend(required=True)' 2>/dev/null; then
  echo "warning: nothing here can render pixels. On Debian or Ubuntu: apt-get install libegl1 libgl1-mesa-dri" >&2
fi
