#!/usr/bin/env bash
# The batch script of `jaxwm sweep --slurm` and of launch/slurm.sh. It runs its arguments, and on
# USR1 stops them and requeues the job.
set -uo pipefail

is_out_of_time=
tasks_here=${SLURM_NTASKS_PER_NODE:-$((${SLURM_NTASKS_PER_GPU:-0} * ${SLURM_GPUS_ON_NODE:-1}))}
if ((${SLURM_JOB_NUM_NODES:-1} > 1 || ${SLURM_NTASKS:-1} > 1 || tasks_here > 1)); then
  # Locks may not reach between nodes, so the tasks must find everything installed.
  if [[ $1 = */launch/train.sh ]]; then "${1%/*}/setup.sh" || exit; fi
  # The first task to exit must not end the others' save.
  options=(--kill-on-bad-exit=0)
  # Some versions of srun do not inherit this.
  [ -z "${SLURM_CPUS_PER_TASK:-}" ] || options+=("--cpus-per-task=$SLURM_CPUS_PER_TASK")
  # Binding hides a node's other GPUs, which NCCL reaches directly. The trainer divides them itself.
  [ -z "${SLURM_JOB_GPUS:-}" ] || options+=(--gpu-bind=none)
  srun "${options[@]}" "$@" --distributed &
  trainer=$!
  # srun answers SIGTERM by killing its tasks. scancel signals the tasks, and not this script.
  trap 'is_out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
  # When Slurm ends a job, it signals the tasks itself.
  trap : TERM
else
  "$@" &
  trainer=$!
  trap 'is_out_of_time=1; kill -TERM "$trainer"' USR1
  trap 'kill -TERM "$trainer"' TERM
fi

# A trapped signal ends the wait while the trainer is still saving.
while kill -0 "$trainer" 2>/dev/null; do wait "$trainer"; done
wait "$trainer"
status=$?

# Slurm itself requeues a preempted job, and a cancelled one must stay cancelled.
if [ -n "$is_out_of_time" ] && [ "$status" = 143 ]; then
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
