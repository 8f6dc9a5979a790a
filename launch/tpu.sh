#!/usr/bin/env bash
# Rents a Cloud TPU and trains on it. docs/tpu.md is the manual. It has to work in macOS's bash 3.2.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=launch/common.sh
source "$root/launch/common.sh"
# shellcheck source=launch/tpu_cloud.sh
source "$root/launch/tpu_cloud.sh"
usage="usage: launch/tpu.sh [--dry-run] [OPTION...] COMMAND NAME [-- ARGUMENT...]
  create NAME [-- GCLOUD_OPTION...]    ask for the TPU and wait for it
  setup  NAME [-- EXTRA...]            copy the working tree to it and install
  run    NAME -- TRAIN_ARGUMENT...     start training, with --workdir gs://BUCKET/PATH
  follow NAME                          show the log until the run ends
  stop   NAME                          save and end the run
  resume NAME [-- TRAIN_ARGUMENT...]   replace the TPU if it is gone, set up, and run again
  delete NAME                          give the TPU back
options, which create remembers: --zone ZONE --type TYPE [--project ID] [--spot] [--image IMAGE]"

# What a preempted TPU cannot remember is kept on this computer, as words ended by NUL.
remember() {
  [ -z "$dry_run" ] || return 0
  mkdir -p "$memory"
  local file=$memory/$1 word
  shift
  for word; do printf '%s\0' "$word"; done >"$file"
}

recall() {
  recalled=()
  [ -e "$memory/$1" ] || return 0
  local word
  while IFS= read -r -d '' word; do recalled+=("$word"); done <"$memory/$1"
}

check_workdir() {
  local workdir='' previous='' word
  for word; do
    [ "$previous" != --workdir ] || workdir=$word
    [[ $word != --workdir=* ]] || workdir=${word#*=}
    previous=$word
  done
  case $workdir in
    gs://?*) ;;
    /*) echo "warning: $workdir must be on a disk that all hosts share and that outlives them" >&2 ;;
    *) fail "a TPU's disk goes with it, so training needs -- --config CONFIG --workdir gs://BUCKET/PATH" ;;
  esac
}

# Tracked files that still exist, and new Python files. Any other new file may hold credentials.
pack() (
  cd "$root"
  {
    git ls-files -z --cached | while IFS= read -r -d '' file; do
      if [ -e "$file" ]; then printf './%s\0' "$file"; fi
    done
    git ls-files -z --others --exclude-standard | while IFS= read -r -d '' file; do
      if [[ $file = *.py && -n $(find "./$file" -perm -040) ]]; then
        printf './%s\0' "$file"
      else
        echo "Left behind, until you git add it: $file" >&2
      fi
    done
  } | COPYFILE_DISABLE=1 tar -czf "$1" --no-xattrs --null -T -
)

set_up() {
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  [ -n "$dry_run" ] || pack "$scratch/jaxwm.tar.gz"
  wait_until_ready
  copy_to_hosts "$scratch/jaxwm.tar.gz"
  # The copy in use is replaced only once the new script has seen that nothing is running.
  local unpack="rm -rf jaxwm.new && mkdir jaxwm.new && tar -xzf jaxwm.tar.gz -C jaxwm.new"
  on_hosts "$unpack && jaxwm.new/launch/tpu_host.sh$(quoted setup "$@")"
  remember extras "$@"
}

ask_hosts() {
  local script=jaxwm/launch/tpu_host.sh
  on_hosts "test -x $script || { echo error: run setup first >&2; exit 2; }; $script$(quoted "$@")"
}

start() {
  # Asking first keeps a run from starting on only some of the hosts.
  ask_hosts check
  remember training "$@"
  if is_queued; then ask_hosts run --distributed "$@"; else ask_hosts run "$@"; fi
  [ -n "$dry_run" ] || echo "Started. To watch: launch/tpu.sh follow $name" >&2
}

zone='' type='' project='' spot='' image='' words=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do
  case $1 in
    -h | --help) echo "$usage" && exit ;;
    --dry-run) dry_run=1 ;;
    --spot) spot=1 ;;
    --zone=* | --type=* | --project=* | --image=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
    --zone | --type | --project | --image)
      [[ -n ${2:-} && $2 != -* ]] || fail "$1 needs a value"
      printf -v "${1#--}" %s "$2"
      shift
      ;;
    -*) fail "unknown option $1; the arguments for training go after --" ;;
    *) words+=("$1") ;;
  esac
  shift
done
[ $# = 0 ] || shift
[ ${#words[@]} = 2 ] || fail "expected a command and a name"$'\n'"$usage"
command=${words[0]} name=${words[1]}
case $command in
  create | setup | run | resume) ;;
  follow | stop | delete) [ $# = 0 ] || fail "$command takes nothing after --" ;;
  *) fail "unknown command $command"$'\n'"$usage" ;;
esac
[[ $name =~ ^[a-z]([-a-z0-9]*[a-z0-9])?$ ]] || fail "a name is like my-tpu-1, and not $name"
[[ -z $spot$image || $command = create || $command = resume ]] || fail "--spot and --image would do nothing for $command"

memory=${XDG_STATE_HOME:-$HOME/.local/state}/jaxwm/tpu/$name
recall options
if [ ${#recalled[@]} -gt 0 ]; then
  [ "$command" != create ] || fail "$name was already created; resume or delete it"
  [ -z "$zone$type$project$spot$image" ] || fail "$name keeps the options it was created with; leave them out"
  zone=${recalled[0]} type=${recalled[1]} project=${recalled[2]} spot=${recalled[3]} image=${recalled[4]}
fi
[[ -n $zone && -n $type ]] || fail "$name is new to this computer, so it needs --zone and --type"
choose_route
[ -n "$dry_run" ] || command -v gcloud >/dev/null || fail "gcloud is missing; install the Google Cloud CLI"
if [[ $command = setup || $command = resume ]]; then
  git -C "$root" rev-parse 2>/dev/null || fail "git picks the files to copy, and $root is not a clone"
fi
# This comes before any request, since a TPU is billed from its start.
if is_queued && [[ -z $dry_run && $command != delete ]]; then offer_key; fi

case $command in
  create)
    # Remembered first, so that a request interrupted by Ctrl-C can still be deleted.
    remember options "$zone" "$type" "$project" "$spot" "$image"
    remember gcloud "$@"
    request "$@" || { rm -rf "$memory" && exit 1; }
    wait_until_ready
    ;;
  setup)
    recall extras
    [ $# -gt 0 ] || set -- ${recalled[@]+"${recalled[@]}"}
    set_up "$@"
    ;;
  run)
    check_workdir "$@"
    start "$@"
    ;;
  follow | stop) ask_hosts "$command" ;;
  resume)
    recall training
    [ $# -gt 0 ] || set -- ${recalled[@]+"${recalled[@]}"}
    check_workdir "$@"
    recall gcloud
    revive ${recalled[@]+"${recalled[@]}"}
    remember options "$zone" "$type" "$project" "$spot" "$image"
    recall extras
    set_up ${recalled[@]+"${recalled[@]}"}
    start "$@"
    ;;
  delete)
    read_state "$ready"
    if [ -n "$state" ]; then remove; else echo "There is no $name in $zone." >&2; fi
    [ -n "$dry_run" ] || rm -rf "$memory"
    ;;
esac
