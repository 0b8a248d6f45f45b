#!/usr/bin/env bash
# GRPO on DeepSeek-V3, on 16 nodes of 8 GPUs of 80 GB or more. Its FP8 weights are trained, served and saved in bf16.
# They then take 1.34 TB, so an engine spans 8 nodes. The offloaded trainer takes up to 660 GB of each node's memory.
# Extra arguments go to `relax train`. scripts/recipes/dapo-math.sh lists the variables and the files that it needs.
# Try it first, on any machine: relax rehearse scripts/training/text/run-deepseek-V3-128xgpu.sh
set -euo pipefail

root="$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/../../.." && pwd)"
experiment=deepseek-V3-128xgpu
# shellcheck source=scripts/recipes/dapo-math.sh
source "$root/scripts/recipes/dapo-math.sh"
# shellcheck source=scripts/models/deepseek-V3.sh
source "$MODEL_CONFIG_DIR/deepseek-V3.sh"

JOB_ARGS=(
  --hf-checkpoint "$MODEL_DIR/DeepSeek-V3"
  --run-dir "$EXP_DIR/$experiment"

  --resource '{"actor": [1, 128], "rollout": [1, 128]}' --colocate

  --tensor-model-parallel-size 8 --pipeline-model-parallel-size 4 --decoder-last-pipeline-num-layers 13
  --expert-model-parallel-size 32 --expert-tensor-parallel-size 1
  --recompute-granularity full --max-tokens-per-gpu 10240 --optimizer-cpu-offload
  --use-rollout-routing-replay

  --rollout-num-gpus-per-engine 64 --sglang-start-timeout 7200 --startup-timeout 7200
)

relax submit --name "$experiment" -- python3 -m relax.entrypoints.train \
  "${MODEL_ARGS[@]}" "${RECIPE_ARGS[@]}" "${JOB_ARGS[@]}" "$@"
