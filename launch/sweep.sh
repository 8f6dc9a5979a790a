#!/usr/bin/env bash
# Runs a training command once for each task and seed. A failed run does not stop the others.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=launch/common.sh
source "$root/launch/common.sh"
usage="launch/sweep.sh [--dry-run] [--tasks A,B] [--seeds 0,1,2] -- COMMAND..."

tasks=("") seeds=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do
  case $1 in
    --dry-run) dry_run=1 ;;
    --tasks=* | --seeds=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
    --tasks | --seeds)
      [[ ${2:-} =~ [^,[:space:]] && $2 != -* ]] || fail "$1 needs a list, as in $usage"
      # read stops at the end of a line, so every separator becomes a space.
      read -ra "${1#--}" <<<"${2//[,[:space:]]/ }"
      shift
      ;;
    *) fail "unknown option $1; use $usage" ;;
  esac
  shift
done
[ $# -gt 1 ] || fail "the command goes after --, as in $usage"
shift

for seed in ${seeds[@]+"${seeds[@]}"}; do
  [[ $seed =~ ^[0-9]+$ ]] || fail "a seed is a whole number, and not $seed"
done
for argument; do
  case ${argument%%=*} in
    --workdir) fail "--workdir would put every run into one folder; leave it out" ;;
    --config.seed) fail "--config.seed would do nothing; use --seeds" ;;
    --seeds)
      [ ${#seeds[@]} = 0 ] || fail "give --seeds to the sweep or to the command, and not to both"
      seeds=("")
      ;;
    --config.env.name) [ -z "${tasks[0]}" ] || fail "--config.env.name would do nothing beside --tasks" ;;
  esac
done

[ ${#seeds[@]} -gt 0 ] || seeds=(0 1 2)

failed=()
for task in "${tasks[@]}"; do
  for seed in "${seeds[@]}"; do
    status=0
    perform "$@" ${task:+"--config.env.name=$task"} ${seed:+"--config.seed=$seed"} || status=$?
    # SIGINT and SIGTERM are meant for the whole sweep.
    case $status in 130 | 143) exit "$status" ;; esac
    [ "$status" = 0 ] || failed+=("${task:+$task }seed ${seed:-of the command}")
  done
done
if [ ${#failed[@]} -gt 0 ]; then
  printf 'failed: %s\n' "${failed[@]}" >&2
  exit 1
fi
