#!/usr/bin/env bash
# GRPO on Qwen3-4B, on one node of 8 GPUs (NUM_GPUS): half of them train while the others keep generating.
# Extra arguments go to `relax train`. scripts/recipes/dapo-math.sh lists the variables and the files that it needs.
# Try it first, on any machine: relax rehearse scripts/training/text/run-qwen3-4B-8xgpu-async.sh
set -euo pipefail

root="$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/../../.." && pwd)"
experiment=qwen3-4B-8xgpu-async
# shellcheck source=scripts/recipes/dapo-math.sh
source "$root/scripts/recipes/dapo-math.sh"
# shellcheck source=scripts/models/qwen3-4B.sh
source "$MODEL_CONFIG_DIR/qwen3-4B.sh"
gpus=$((${NUM_GPUS:-8} / 2))

JOB_ARGS=(
  --hf-checkpoint "$MODEL_DIR/Qwen3-4B"
  --run-dir "$EXP_DIR/$experiment"

  --resource "{\"actor\": [1, $gpus], \"rollout\": [1, $gpus]}"
  --fully-async --max-staleness 2

  --tensor-model-parallel-size 2 --sequence-parallel
  --recompute-granularity full --max-tokens-per-gpu 10240

  --rollout-num-gpus-per-engine 1 --sglang-mem-fraction-static 0.8
)

relax submit --name "$experiment" -- python3 -m relax.entrypoints.train \
  "${MODEL_ARGS[@]}" "${RECIPE_ARGS[@]}" "${JOB_ARGS[@]}" "$@"
