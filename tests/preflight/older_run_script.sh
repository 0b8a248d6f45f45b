#!/usr/bin/env bash
# A job in the style of earlier Relax and slime scripts: the flags that they commonly pass, Ray's own command line,
# no "$@", and a start that takes down Ray. Only `relax check` may run it.
set -ex
[[ -n "${RELAX_CAPTURE_COMMAND:-}" ]]

ray stop --force
sleep 600

# shellcheck source=scripts/models/qwen3-30B-A3B.sh
source "${MODEL_CONFIG_DIR}/qwen3-30B-A3B.sh"
base=/nowhere/exps

ray job submit ${RAY_NO_WAIT:+--no-wait} --address=http://127.0.0.1:8265 --runtime-env-json="${RUNTIME_ENV_JSON}" \
  -- python3 -m relax.entrypoints.train \
  --resource '{"actor": [1, 8], "rollout": [1, 8], "advantages": [1, 0]}' --colocate --max-staleness 0 \
  --num-data-storage-units 1 --num-iters-per-train-update 8 --use-health-check --use-fault-tolerance \
  "${MODEL_ARGS[@]}" --rotary-percent 1.0 --moe-token-drop-policy probs --moe-layer-freq '[1]*48' \
  --hf-checkpoint $base/Qwen3-30B-A3B/ --ref-load $base/Qwen3-30B-A3B/ \
  --megatron-to-hf-mode bridge --warm-hf-checkpoint-page-cache \
  --load $base/trained/ --save $base/trained/ --save-interval 100 \
  --prompt-data $base/dapo-math-17k/dapo-math-17k.jsonl --input-key prompt --label-key label \
  --apply-chat-template --rollout-shuffle --rm-type dapo --reward-key score \
  --num-rollout 200 --rollout-batch-size 32 --n-samples-per-prompt 8 --global-batch-size 256 --balance-data \
  --rollout-max-response-len 8192 --rollout-temperature 1 \
  --eval-prompt-data aime $base/aime-2024/aime-2024.jsonl --eval-interval 20 --skip-eval-before-train --log-passrate \
  --n-samples-per-eval-prompt 8 --eval-max-response-len 16384 --eval-top-p 0.7 \
  --tensor-model-parallel-size 4 --sequence-parallel --pipeline-model-parallel-size 1 --context-parallel-size 2 \
  --expert-model-parallel-size 8 --expert-tensor-parallel-size 1 \
  --recompute-granularity full --recompute-method uniform --recompute-num-layers 1 \
  --micro-batch-size 1 --use-dynamic-batch-size --max-tokens-per-gpu 20480 --log-probs-max-tokens-per-gpu 40960 \
  --moe-token-dispatcher-type flex --moe-flex-dispatcher-backend deepep \
  --moe-router-load-balancing-type none --moe-aux-loss-coeff 0.0 --use-rollout-routing-replay --use-slime-router \
  --advantage-estimator grpo --eps-clip 0.2 --eps-clip-high 0.28 --entropy-coef 0.00 --use-tis \
  --use-kl-loss --kl-loss-coef 0.00 --kl-loss-type low_var_kl --calculate-per-token-loss \
  --optimizer adam --lr 1e-6 --lr-decay-style constant --weight-decay 0.1 --adam-beta1 0.9 --adam-beta2 0.98 \
  --optimizer-cpu-offload --overlap-cpu-optimizer-d2h-h2d --use-precision-aware-optimizer \
  --rollout-num-gpus-per-engine 8 --sglang-mem-fraction-static 0.7 --sglang-cuda-graph-bs 1 2 4 8 16 24 32 \
  --use-clearml --use-metrics-service --tb-project-name maths --tb-experiment-name moe \
  --attention-dropout 0.0 --hidden-dropout 0.0 --attention-backend flash \
  --accumulate-allreduce-grads-in-fp32 --attention-softmax-in-fp32 2>&1 | tee job.log
