# shellcheck shell=bash
# What the launch scripts share.
dry_run=

fail() {
  echo "error: $*" >&2
  exit 2
}

# Runs a command. In a dry run it prints it instead, quoted so that it can be pasted.
perform() {
  if [ -n "$dry_run" ]; then
    printf '%q ' "$@"
    echo
  else
    "$@"
  fi
}
