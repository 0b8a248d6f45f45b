#!/usr/bin/env bash
# GRPO on Qwen3-4B, on one node of 8 GPUs (NUM_GPUS) that the trainer and the engines use in turn.
# Extra arguments go to `relax train`. scripts/recipes/dapo-math.sh lists the variables and the files that it needs.
# Try it first, on any machine: relax rehearse scripts/training/text/run-qwen3-4B-8xgpu.sh
set -euo pipefail

root="$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/../../.." && pwd)"
experiment=qwen3-4B-8xgpu
# shellcheck source=scripts/recipes/dapo-math.sh
source "$root/scripts/recipes/dapo-math.sh"
# shellcheck source=scripts/models/qwen3-4B.sh
source "$MODEL_CONFIG_DIR/qwen3-4B.sh"
gpus="${NUM_GPUS:-8}"

JOB_ARGS=(
  --hf-checkpoint "$MODEL_DIR/Qwen3-4B"
  --run-dir "$EXP_DIR/$experiment"

  --resource "{\"actor\": [1, $gpus], \"rollout\": [1, $gpus]}" --colocate

  --tensor-model-parallel-size 2 --sequence-parallel
  --recompute-granularity full --max-tokens-per-gpu 10240

  --rollout-num-gpus-per-engine 2 --sglang-mem-fraction-static 0.7
)

relax submit --name "$experiment" -- python3 -m relax.entrypoints.train \
  "${MODEL_ARGS[@]}" "${RECIPE_ARGS[@]}" "${JOB_ARGS[@]}" "$@"
