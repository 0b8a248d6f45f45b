#!/usr/bin/env bash
# GRPO on SmolLM2-135M-Instruct, on CPUs: the quick start, submitted as a job. Extra arguments go to `relax train`.
#   NUM_ROLLOUT   steps to train (30)
#   MODEL_DIR     a folder that holds SmolLM2-135M-Instruct/ (default: download it from the Hugging Face Hub)
#   EXP_DIR       where the run directory goes (./runs); on a cluster, storage that every node shares
set -euo pipefail

root="$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/../../.." && pwd)"
if [[ -z "${RELAX_ENTRYPOINT_MODE:-}" ]]; then
  # shellcheck source=scripts/entrypoint/local.sh
  source "$root/scripts/entrypoint/local.sh"
fi

experiment=smollm2-135M-cpu
model="${MODEL_DIR:-HuggingFaceTB}/SmolLM2-135M-Instruct"
[[ -z "${MODEL_DIR:-}" || ! -f "$MODEL_DIR/config.json" ]] || model="$MODEL_DIR"
# A job runs inside its upload, so if that is this checkout, the cluster needs no copy of its own.
config="$root/configs/quickstart.yaml"
[[ ! "${WORKING_DIR:-}" -ef "$root" ]] || config=configs/quickstart.yaml
runs="${EXP_DIR:-runs}"
[[ "$runs" == /* ]] || runs="$PWD/$runs"

relax submit --name "$experiment" -- python3 -m relax.entrypoints.train "$config" \
  --hf-checkpoint "$model" \
  --num-rollout "${NUM_ROLLOUT:-30}" \
  --run-dir "$runs/$experiment-$(date +%Y%m%d-%H%M%S)-$$" \
  "$@"
