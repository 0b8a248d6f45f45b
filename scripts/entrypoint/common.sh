# shellcheck shell=bash
# Sourced by the entrypoints: finds the checkout, and makes sure that `relax` is a command.

RELAX_ROOT="$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/../.." && pwd)"
if [[ -x "$RELAX_ROOT/.venv/bin/relax" && ! -x "${VIRTUAL_ENV:-${CONDA_PREFIX:-/nowhere}}/bin/relax" ]]; then
  PATH="$RELAX_ROOT/.venv/bin:$PATH"
elif ! command -v relax >/dev/null; then
  PATH="$PATH:$RELAX_ROOT/scripts/entrypoint/bin"
fi
export PATH MODEL_CONFIG_DIR="${MODEL_CONFIG_DIR:-$RELAX_ROOT/scripts/models}"
