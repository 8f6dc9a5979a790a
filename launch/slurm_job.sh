#!/usr/bin/env bash
# The batch script of slurm.sh. It runs its arguments, and on USR1 stops them and requeues the job.
set -uo pipefail

is_out_of_time=
if ((${SLURM_JOB_NUM_NODES:-1} > 1 || ${SLURM_NTASKS:-1} > 1 || ${SLURM_NTASKS_PER_NODE:-1} > 1)); then
  # Some versions of srun do not inherit --cpus-per-task. JAX picks a task's GPU by its place among
  # all of the node's, so none may be hidden. The first task to exit must not end the others' save.
  srun --kill-on-bad-exit=0 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    ${SLURM_GPUS_PER_TASK:+--gpu-bind=none} "$@" --distributed &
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
