#!/usr/bin/env bash
# GRPO on Qwen3-32B, on 4 nodes of 8 GPUs. MODEL_DIR, DATA_DIR and EXP_DIR must be storage that they all share.
#   on every node: bash scripts/entrypoint/spmd-multinode.sh scripts/training/text/run-qwen3-32B-32xgpu.sh
# Extra arguments go to `relax train`. scripts/recipes/dapo-math.sh lists the variables and the files that it needs.
# Try it first, on any machine: relax rehearse scripts/training/text/run-qwen3-32B-32xgpu.sh
set -euo pipefail

root="$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/../../.." && pwd)"
experiment=qwen3-32B-32xgpu
# shellcheck source=scripts/recipes/dapo-math.sh
source "$root/scripts/recipes/dapo-math.sh"
# shellcheck source=scripts/models/qwen3-32B.sh
source "$MODEL_CONFIG_DIR/qwen3-32B.sh"

JOB_ARGS=(
  --hf-checkpoint "$MODEL_DIR/Qwen3-32B"
  --run-dir "$EXP_DIR/$experiment"

  --resource '{"actor": [1, 32], "rollout": [1, 32]}' --colocate

  --tensor-model-parallel-size 8 --sequence-parallel --pipeline-model-parallel-size 2
  --recompute-granularity full --max-tokens-per-gpu 20480

  --rollout-num-gpus-per-engine 4 --sglang-mem-fraction-static 0.7
)

relax submit --name "$experiment" -- python3 -m relax.entrypoints.train \
  "${MODEL_ARGS[@]}" "${RECIPE_ARGS[@]}" "${JOB_ARGS[@]}" "$@"
