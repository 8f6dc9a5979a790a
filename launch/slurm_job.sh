#!/usr/bin/env bash
# The batch script of slurm.sh. It runs its arguments, and on USR1 stops them and requeues the job.
set -uo pipefail

"$@" &
trainer=$!
is_out_of_time=
trap 'is_out_of_time=1; kill -TERM "$trainer"' USR1
# Slurm itself requeues a preempted job, and a cancelled one must stay cancelled.
trap 'kill -TERM "$trainer"' TERM

# A trapped signal ends the wait while the trainer is still saving.
while kill -0 "$trainer" 2>/dev/null; do wait "$trainer"; done
wait "$trainer"
status=$?

if [ -n "$is_out_of_time" ] && [ "$status" = 143 ]; then
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
