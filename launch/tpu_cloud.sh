# shellcheck shell=bash disable=SC2154
# The gcloud calls of tpu.sh, which sets name, zone, type, project, spot and image.

# The Cloud TPU API has types like v6e-16, and Compute Engine has types like ct6e-standard-4t.
is_queued() { [[ $type = v* ]]; }

choose_route() {
  local usual=
  case $type in
    v[234]-[0-9]*) usual=tpu-ubuntu2204-base ;;
    v5litepod-[0-9]*) usual=v2-alpha-tpuv5-lite ;;
    v5p-[0-9]*) usual=v2-alpha-tpuv5 ;;
    v6e-[0-9]*) usual=v2-alpha-tpuv6e ;;
    ct5p-*[0-9]t | ct6e-*[0-9]t) usual=ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e ;;
    tpu7x-*[0-9]t) usual=ubuntu-accel-2404-amd64-tpu-tpu7x ;;
  esac
  image=${image:-$usual}
  [ -n "$image" ] || fail "unknown type $type; use one like v6e-8 or ct6e-standard-4t, or add --image"
  if is_queued; then ready=ACTIVE; else ready=RUNNING; fi
}

compute() { perform gcloud compute "$@" ${project:+"--project=$project"}; }

request() {
  if is_queued; then
    # Without --scopes, these hosts may use every API, and so buckets.
    compute tpus queued-resources create "$name" --zone="$zone" --node-id="$name" \
      --accelerator-type="$type" --runtime-version="$image" ${spot:+--spot} "$@"
  else
    compute instances create "$name" --zone="$zone" --machine-type="$type" \
      --image-project=ubuntu-os-accelerator-images --image-family="$image" \
      --boot-disk-size=200GB --maintenance-policy=TERMINATE --scopes=cloud-platform \
      ${spot:+--provisioning-model=SPOT} ${spot:+--instance-termination-action=DELETE} "$@"
  fi
}

remove() {
  if is_queued; then
    compute tpus queued-resources delete "$name" --zone="$zone" --force --quiet
  else
    compute instances delete "$name" --zone="$zone" --quiet
  fi
}

# Sets state, which is empty for a TPU that is gone. A dry run takes it to be $1.
# Unlike describe, list tells a missing TPU from a failed call.
read_state() {
  local rows
  if is_queued; then
    rows=$(compute tpus queued-resources list --zone="$zone" --format='value(name.basename(),state.state)')
  else
    rows=$(compute instances list --zones="$zone" --format='value(name,status)')
  fi
  if [ -n "$dry_run" ]; then
    echo "$rows"
    state=$1
  else
    state=$(awk -v name="$name" '$1 == name { print $2 }' <<<"$rows")
  fi
}

wait_until_settled() {
  local shown=
  while true; do
    read_state "$1"
    case $state in "$ready" | SUSPENDED | FAILED | TERMINATED | STOPPED | "") return ;; esac
    [ "$state" = "$shown" ] || echo "$name is $state. Waiting..." >&2
    shown=$state
    sleep 20
  done
}

wait_until_ready() {
  wait_until_settled "$ready"
  if [ "$state" != "$ready" ]; then
    echo "error: $name is ${state:-gone}; resume or delete it" >&2
    exit 1
  fi
  # A VM is RUNNING before it accepts connections. For queued resources, gcloud itself retries.
  is_queued && return
  for _ in {1..12}; do
    on_hosts true && return
    sleep 10
  done
  echo "error: $name is running, but ssh cannot reach it" >&2
  exit 1
}

# Arguments go to request.
revive() {
  if is_queued; then wait_until_settled SUSPENDED; else wait_until_settled ""; fi
  if [ -z "$state" ]; then
    request "$@"
  elif [ "$state" = "$ready" ]; then
    return
  elif is_queued; then
    # A preempted request is never filled again, and keeps its name until it is deleted.
    remove
    request "$@"
  else
    compute instances start "$name" --zone="$zone"
  fi
}

# gcloud refuses to reach several hosts while ssh-agent holds keys and its own is not among them.
offer_key() {
  local key=$HOME/.ssh/google_compute_engine held fingerprint status=0
  held=$(ssh-add -l 2>/dev/null) || status=$?
  # 1 is an agent without keys, and more is no agent.
  [ "$status" -le 1 ] || return 0
  if [ ! -e "$key" ]; then
    echo "Making $key, as gcloud would." >&2
    (umask 077 && mkdir -p "${key%/*}")
    ssh-keygen -q -t rsa -f "$key" || fail "gcloud needs a key; run ssh-keygen -t rsa -f $key"
  fi
  read -r _ fingerprint _ <<<"$(ssh-keygen -lf "$key")"
  [[ -z $fingerprint || $held != *"$fingerprint"* ]] || return 0
  ssh-add "$key" || fail "gcloud needs its key in ssh-agent; run ssh-add $key"
}

copy_to_hosts() {
  if is_queued; then
    compute tpus tpu-vm scp "$1" "$name:" --zone="$zone" --worker=all
  else
    compute scp "$1" "$name:" --zone="$zone"
  fi
}

on_hosts() {
  if is_queued; then
    compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all --command="$1"
  else
    compute ssh "$name" --zone="$zone" --command="$1"
  fi
}

# Words for a host's shell, each after a space. Bash 3.2's %q would leave a ~ to be expanded.
quoted() {
  local word apostrophe="'\"'\"'"
  for word; do
    word=${word//\'/$apostrophe}
    printf " '%s'" "$word"
  done
}
