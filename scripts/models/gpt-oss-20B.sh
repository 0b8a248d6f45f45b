# shellcheck shell=bash disable=SC2034
# The shape of openai/gpt-oss-20b. A run refuses a --hf-checkpoint that has another.
# gpt-oss-20B.json stands in for the model's config.json where the model is not at hand.
MODEL_ARGS=(
  --num-layers 24 --hidden-size 2880 --vocab-size 201088 --untie-embeddings-and-output-weights
  --num-attention-heads 64 --num-query-groups 8 --kv-channels 64 --add-qkv-bias
  --rotary-base 150000 --rotary-scaling-factor 32
  --num-experts 32 --moe-router-topk 4 --moe-ffn-hidden-size 2880 --moe-layer-freq 1
  --moe-router-score-function softmax --moe-router-dtype fp32 --moe-grouped-gemm --moe-permute-fusion
)
