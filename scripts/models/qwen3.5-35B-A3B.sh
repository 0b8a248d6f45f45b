# shellcheck shell=bash disable=SC2034
# The shape of Qwen/Qwen3.5-35B-A3B. A run refuses a --hf-checkpoint that has another.
# qwen3.5-35B-A3B.json stands in for the model's config.json where the model is not at hand.
MODEL_ARGS=(
  --num-layers 40 --hidden-size 2048 --vocab-size 248320 --untie-embeddings-and-output-weights
  --num-attention-heads 16 --num-query-groups 2 --kv-channels 256 --qk-layernorm
  --rotary-base 10000000 --rotary-percent 0.25
  --num-experts 256 --moe-router-topk 8 --moe-ffn-hidden-size 512 --moe-layer-freq 1
  --moe-router-score-function softmax --moe-router-dtype fp32 --moe-grouped-gemm --moe-permute-fusion
)
