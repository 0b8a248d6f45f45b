#!/usr/bin/env bash
# GRPO on GLM-4.5-Air, on four nodes of 8 GPUs of 80 GB or more. Adam's moments take 215 GB of each node's host memory.
# Extra arguments go to `relax train`. scripts/recipes/dapo-math.sh lists the variables and the files that it needs.
# Try it first, on any machine: relax rehearse scripts/training/text/run-glm-4.5-Air-32xgpu.sh
set -euo pipefail

root="$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/../../.." && pwd)"
experiment=glm-4.5-Air-32xgpu
# shellcheck source=scripts/recipes/dapo-math.sh
source "$root/scripts/recipes/dapo-math.sh"
# shellcheck source=scripts/models/glm-4.5-Air.sh
source "$MODEL_CONFIG_DIR/glm-4.5-Air.sh"

JOB_ARGS=(
  --hf-checkpoint "$MODEL_DIR/GLM-4.5-Air"
  --run-dir "$EXP_DIR/$experiment"

  --resource '{"actor": [1, 32], "rollout": [1, 32]}' --colocate

  --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2
  --expert-model-parallel-size 16 --expert-tensor-parallel-size 1
  --recompute-granularity full --max-tokens-per-gpu 10240 --optimizer-cpu-offload
  --use-rollout-routing-replay

  --rollout-num-gpus-per-engine 8
)

relax submit --name "$experiment" -- python3 -m relax.entrypoints.train \
  "${MODEL_ARGS[@]}" "${RECIPE_ARGS[@]}" "${JOB_ARGS[@]}" "$@"
