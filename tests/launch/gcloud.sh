#!/bin/bash
# A stand-in for gcloud. It records its arguments, and each host is a folder that serves as HOME.
# The file "states" holds what the next listings say, of which the last one stays.
cd "$CLOUD" || exit
printf '%s\0' gcloud "$@" END >>calls
homes=("$CLOUD/host0")
[[ " $* " != *" --worker=all "* ]] || homes+=("$CLOUD/host1")
case $2 in
  tpus) steps="WAITING_FOR_RESOURCES ACTIVE" hosts=(host0 host1) && shift 3 ;;
  instances) steps="STAGING RUNNING" hosts=(host0) && shift 2 ;;
  *) shift ;;
esac
read -r state later <states

if [[ " $* " = *" --worker=all "* ]] && held=$(ssh-add -l); then
  key=$HOME/.ssh/google_compute_engine
  if [[ ! -e $key || $held != *"$(<"$key")"* ]]; then
    echo "ERROR: the agent lacks gcloud's key" >&2
    exit 1
  fi
fi

case $1 in
  "${FAILING:-}") exit 1 ;;
  list)
    printf '%s\t%s\n' box-2 FAILED ${state:+box "$state"}
    echo "${later:-$state}" >states
    ;;
  create) [ -z "$state" ] && mkdir "${hosts[@]}" && echo "$steps" >states ;;
  start) echo "$steps" >states ;;
  delete) rm -rf "${hosts[@]}" && : >states ;;
  scp) for home in "${homes[@]}"; do cp "$2" "$home"; done ;;
  ssh)
    for word; do [[ $word != --command=* ]] || command=${word#*=}; done
    shells=() status=0
    for home in "${homes[@]}"; do
      (cd "$home" && exec env -i HOME="$home" PATH="$PATH" setsid sh -c "$command") &
      shells+=($!)
    done
    for shell in "${shells[@]}"; do
      wait "$shell" || status=$?
      # A closed connection hangs up on whatever was left in its session.
      kill -HUP -- "-$shell" 2>/dev/null
    done
    exit "$status"
    ;;
  *) exit 1 ;;
esac
