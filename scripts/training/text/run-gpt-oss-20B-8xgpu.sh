#!/usr/bin/env bash
# GRPO on gpt-oss-20b, on one node of 8 GPUs of 80 GB or more. Its MXFP4 experts are trained, served and saved in bf16.
# Extra arguments go to `relax train`. scripts/recipes/dapo-math.sh lists the variables and the files that it needs.
# Try it first, on any machine: relax rehearse scripts/training/text/run-gpt-oss-20B-8xgpu.sh
set -euo pipefail

root="$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/../../.." && pwd)"
experiment=gpt-oss-20B-8xgpu
# shellcheck source=scripts/recipes/dapo-math.sh
source "$root/scripts/recipes/dapo-math.sh"
# shellcheck source=scripts/models/gpt-oss-20B.sh
source "$MODEL_CONFIG_DIR/gpt-oss-20B.sh"

JOB_ARGS=(
  --hf-checkpoint "$MODEL_DIR/gpt-oss-20b"
  --run-dir "$EXP_DIR/$experiment"

  --resource '{"actor": [1, 8], "rollout": [1, 8]}' --colocate

  --tensor-model-parallel-size 2 --expert-model-parallel-size 8 --expert-tensor-parallel-size 1
  --recompute-granularity full --max-tokens-per-gpu 10240
  --use-rollout-routing-replay

  --rollout-num-gpus-per-engine 2
)

relax submit --name "$experiment" -- python3 -m relax.entrypoints.train \
  "${MODEL_ARGS[@]}" "${RECIPE_ARGS[@]}" "${JOB_ARGS[@]}" "$@"
