#!/bin/bash
# A stand-in for ssh-add and ssh-keygen. A key's file holds its fingerprint.
# The file "agent" lists the keys in the agent. Without it, there is no agent.
case "${0##*/} $1" in
  "ssh-keygen -lf") echo "3072 $(<"$2") user@home (RSA)" ;;
  ssh-keygen*) echo SHA256:made >"${!#}" ;;
  "ssh-add -l") [ -e "$CLOUD/agent" ] || exit 2 && grep . "$CLOUD/agent" ;;
  ssh-add*) [ "${FAILING:-}" != passphrase ] && ssh-keygen -lf "$1" >>"$CLOUD/agent" ;;
esac
