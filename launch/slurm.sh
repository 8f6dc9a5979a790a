#!/usr/bin/env bash
# Submits one run to Slurm. At its time limit it saves and goes back into the queue.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=launch/common.sh
source "$root/launch/common.sh"
usage="launch/slurm.sh [--dry-run] [SBATCH_OPTION...] -- --config CONFIG [TRAIN_ARGUMENT...]"

options=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do
  if [ "$1" = --dry-run ]; then dry_run=1; else options+=("$1"); fi
  shift
done
[ $# -gt 1 ] || fail "the arguments for training go after --, as in $usage"
shift

# Slurm runs a copy of the script, which cannot find the clone by itself.
perform sbatch --job-name=jaxwm --requeue --open-mode=append --signal=B:USR1@180 \
  ${options[@]+"${options[@]}"} "$root/jaxwm/cli/slurm_job.sh" "$root/launch/train.sh" "$@"
