#!/usr/bin/env bash
# Starts a Ray head on this machine, or reuses a live one. Run it, or source it from a run script.
#   bash scripts/entrypoint/local.sh          prints the cluster's address
#   bash scripts/entrypoint/local.sh down     takes down exactly that cluster
# It sets no shell options, since they would stay set in the shell that sources it.

# shellcheck source=scripts/entrypoint/common.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"

if [[ "${BASH_SOURCE[0]}" == "$0" ]]; then
  [[ -n "${RELAX_CAPTURE_COMMAND:-}" ]] || exec relax cluster "${@:-up}"
elif [[ -n "${RELAX_CAPTURE_COMMAND:-}" ]]; then
  # The run script is only being read for its command, also if it calls `ray job submit ... -- COMMAND` itself.
  export RELAX_ENTRYPOINT_MODE=local RUNTIME_ENV_JSON='{}' RAY_ADDRESS="${RAY_ADDRESS:-127.0.0.1:6379}"
  ray() {
    while [[ $# -gt 0 && "$1" != -- ]]; do shift; done
    [[ $# -eq 0 ]] || relax submit "$@"
  }
else
  relax_exports="$(relax cluster up --exports)" || return
  eval "$relax_exports"
  unset relax_exports RAY_API_SERVER_ADDRESS # That address would override RAY_ADDRESS.
fi
