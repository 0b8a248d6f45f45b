# shellcheck shell=bash disable=SC2034
# The shape of deepseek-ai/DeepSeek-V3, and of R1. A run refuses a --hf-checkpoint that has another.
# deepseek-V3.json stands in for the model's config.json where the model is not at hand.
MODEL_ARGS=(
  --num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --vocab-size 129280 --untie-embeddings-and-output-weights
  --num-attention-heads 128 --kv-channels 128 --rotary-base 10000 --rotary-scaling-factor 40
  --num-experts 256 --moe-router-topk 8 --moe-ffn-hidden-size 2048 --moe-layer-freq '[0]*3+[1]*58'
  --moe-router-score-function sigmoid --moe-router-dtype fp32 --moe-grouped-gemm --moe-permute-fusion
)
