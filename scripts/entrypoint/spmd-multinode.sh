#!/usr/bin/env bash
# Run on every pod. The pod that MASTER_ADDR names becomes the head, waits for the others and runs the script.
#   bash scripts/entrypoint/spmd-multinode.sh RUN_SCRIPT [ARGUMENTS]
#   bash scripts/entrypoint/spmd-multinode.sh <(echo sleep 10d)      only forms the cluster
set -euo pipefail

# shellcheck source=scripts/entrypoint/common.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
exec relax cluster join "$@"
