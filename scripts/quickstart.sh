#!/usr/bin/env bash
# Trains a small model on a small task, and prints its held-out accuracy before and after.
# Usage: scripts/quickstart.sh [FLAGS]      (any flags of `relax train`, such as --prompt-data mine.csv)
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

bash "$root/scripts/setup.sh"
exec "$root/.venv/bin/relax" train "$root/configs/quickstart.yaml" "$@"
