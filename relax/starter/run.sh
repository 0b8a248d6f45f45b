#!/usr/bin/env bash
# Submits config.yaml as a job. Extra arguments go to `relax train`, and the run directory goes in EXP_DIR (./runs).
#   bash run.sh                                   on this machine; `relax cluster down` ends its cluster
#   RAY_ADDRESS=HOST WORKING_DIR=./ EXP_DIR=/shared/runs bash scripts/entrypoint/ray-job.sh run.sh
#   bash scripts/entrypoint/spmd-multinode.sh run.sh        on every pod of a new cluster
set -euo pipefail

run_dir="${EXP_DIR:-runs}/job-$(date +%Y%m%d-%H%M%S)-$$"
[[ "$run_dir" == /* ]] || run_dir="$PWD/$run_dir"
CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")"

if [[ -z "${RELAX_ENTRYPOINT_MODE:-}" ]]; then
  # shellcheck source=scripts/entrypoint/local.sh
  source scripts/entrypoint/local.sh
fi

relax submit config.yaml --run-dir "$run_dir" "$@"
