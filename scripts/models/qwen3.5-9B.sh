# shellcheck shell=bash disable=SC2034
# The shape of Qwen/Qwen3.5-9B. A run refuses a --hf-checkpoint that has another.
# qwen3.5-9B.json stands in for the model's config.json where the model is not at hand.
MODEL_ARGS=(
  --num-layers 32 --hidden-size 4096 --ffn-hidden-size 12288 --vocab-size 248320 --untie-embeddings-and-output-weights
  --num-attention-heads 16 --num-query-groups 4 --kv-channels 256 --qk-layernorm
  --rotary-base 10000000 --rotary-percent 0.25
)
