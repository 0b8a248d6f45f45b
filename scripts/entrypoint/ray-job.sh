#!/usr/bin/env bash
# Checks the cluster at RAY_ADDRESS, cleans up after ended jobs, and runs a run script, which submits to it.
#   RAY_ADDRESS=10.0.0.5:6379 WORKING_DIR=./ bash scripts/entrypoint/ray-job.sh RUN_SCRIPT [ARGUMENTS]
set -euo pipefail

# shellcheck source=scripts/entrypoint/common.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
exec relax submit --script "$@"
