#!/usr/bin/env bash
# Sets up .venv if needed, then trains: launch/train.sh --config configs/planet.py:cpu
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/launch/setup.sh"
# exec lets a scheduler's SIGTERM reach the trainer, which then saves.
exec "${JAXWM_VENV:-$root/.venv}/bin/python" -m jaxwm.main train "$@"
