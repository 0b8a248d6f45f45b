#!/usr/bin/env bash
# GRPO on Qwen3.5-35B-A3B and text, on one node of 8 GPUs of 80 GB or more. Adam's moments take 280 GB of host memory.
# The trainer needs the package fla-core to be fast. The vision tower is not trained, and is saved as it is.
# Extra arguments go to `relax train`. scripts/recipes/dapo-math.sh lists the variables and the files that it needs.
# Try it first, on any machine: relax rehearse scripts/training/text/run-qwen3.5-35B-A3B-8xgpu.sh
set -euo pipefail

root="$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/../../.." && pwd)"
experiment=qwen3.5-35B-A3B-8xgpu
# shellcheck source=scripts/recipes/dapo-math.sh
source "$root/scripts/recipes/dapo-math.sh"
# shellcheck source=scripts/models/qwen3.5-35B-A3B.sh
source "$MODEL_CONFIG_DIR/qwen3.5-35B-A3B.sh"

JOB_ARGS=(
  --hf-checkpoint "$MODEL_DIR/Qwen3.5-35B-A3B"
  --run-dir "$EXP_DIR/$experiment"

  --resource '{"actor": [1, 8], "rollout": [1, 8]}' --colocate

  --tensor-model-parallel-size 2 --expert-model-parallel-size 8 --expert-tensor-parallel-size 1
  --recompute-granularity full --max-tokens-per-gpu 10240 --optimizer-cpu-offload
  --use-rollout-routing-replay

  --rollout-num-gpus-per-engine 4
)

relax submit --name "$experiment" -- python3 -m relax.entrypoints.train \
  "${MODEL_ARGS[@]}" "${RECIPE_ARGS[@]}" "${JOB_ARGS[@]}" "$@"
