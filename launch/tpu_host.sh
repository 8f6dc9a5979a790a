#!/usr/bin/env bash
# What tpu.sh runs on each host of a TPU.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=launch/common.sh
source "$root/launch/common.sh"
# Outside the tree, which every setup replaces.
kept=$HOME/.jaxwm
export JAXWM_VENV=$kept/venv JAXWM_DEVICE=tpu PYTHONUNBUFFERED=1
mkdir -p "$kept"
# Unlike a process id, a lock cannot outlive a crash or a restart.
exec 8>"$kept/lock"

claim() {
  flock --nonblock 8 || fail "$HOSTNAME is already training or being set up; follow or stop it"
  rm -f "$kept/pid"
}

is_training() { [ -s "$kept/pid" ] && ! flock --nonblock --shared "$kept/lock" true; }

install_packages() {
  # A TPU host has no GPU, so Mesa renders in software.
  local packages=(libegl1 libgl1 libgl1-mesa-dri python3-venv)
  dpkg -s "${packages[@]}" >/dev/null 2>&1 && return
  # A new VM is often busy with its own updates.
  for _ in {1..10}; do
    sudo apt-get update -qq &&
      sudo DEBIAN_FRONTEND=noninteractive apt-get install -y -qq -o DPkg::Lock::Timeout=60 \
        "${packages[@]}" >/dev/null && return
    sleep 10
  done
  echo "error: $HOSTNAME cannot install ${packages[*]}" >&2
  exit 1
}

# Ubuntu 22.04 has Python 3.10. uv fetches 3.12 where it is missing.
make_venv() {
  [ ! -x "$JAXWM_VENV/bin/pip" ] || return 0
  rm -rf "$JAXWM_VENV"
  python3 -m venv "$kept/uv"
  "$kept/uv/bin/pip" install --quiet uv
  "$kept/uv/bin/uv" venv --quiet --no-project --seed --python 3.12 "$JAXWM_VENV"
}

supervise() {
  # A shutdown signals every process, and this one has to outlast the save.
  trap : TERM
  local status=0
  (echo "$BASHPID" >"$kept/pid" && exec "$root/launch/train.sh" "$@" 8>&- 9>&-) || status=$?
  echo "$status" >"$kept/status"
}

report() {
  flock --shared 8
  [ -e "$kept/log" ] || fail "nothing has run on $HOSTNAME"
  if [ ! -s "$kept/status" ]; then
    echo "The run on $HOSTNAME was cut off, as by a restart." >&2
    exit 1
  fi
  status=$(<"$kept/status")
  echo "The run on $HOSTNAME ended with status $status." >&2
}

case ${1:-} in
  setup)
    claim
    [ "$root" != "$HOME/jaxwm" ] || fail "setup needs a new copy of the tree; use launch/tpu.sh setup"
    rm -rf "$HOME/jaxwm"
    mv "$root" "$HOME/jaxwm"
    install_packages
    make_venv
    "$HOME/jaxwm/launch/setup.sh" "${@:2}"
    ;;
  check) claim ;;
  run)
    claim
    rm -f "$kept/status"
    cd "$root"
    echo "Started on $HOSTNAME at $(date -u +%FT%TZ)" >>"$kept/log"
    # Its own session keeps it from ending with ssh's. It inherits the lock as descriptor 9.
    setsid "$root/launch/tpu_host.sh" supervise "${@:2}" 9>&8 </dev/null >>"$kept/log" 2>&1 &
    until [ -s "$kept/pid" ]; do
      kill -0 $! 2>/dev/null || [ -s "$kept/pid" ] || fail "the run did not start; see $kept/log"
      sleep 0.1
    done
    ;;
  supervise) supervise "${@:2}" ;;
  follow)
    if is_training; then
      tail --lines=40 --follow --sleep-interval=0.2 --pid="$(<"$kept/pid")" "$kept/log"
    elif [ -e "$kept/log" ]; then
      tail --lines=40 "$kept/log"
    fi
    report
    exit "$status"
    ;;
  stop)
    # Another host's signal may have ended this one already.
    if is_training; then kill -TERM "$(<"$kept/pid")" 2>/dev/null || true; fi
    report
    ;;
  *) fail "this script is for launch/tpu.sh to run" ;;
esac
