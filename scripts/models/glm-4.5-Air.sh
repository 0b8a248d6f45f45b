# shellcheck shell=bash disable=SC2034
# The shape of zai-org/GLM-4.5-Air. A run refuses a --hf-checkpoint that has another.
# glm-4.5-Air.json stands in for the model's config.json where the model is not at hand.
MODEL_ARGS=(
  --num-layers 46 --hidden-size 4096 --ffn-hidden-size 10944 --vocab-size 151552 --untie-embeddings-and-output-weights
  --num-attention-heads 96 --num-query-groups 8 --kv-channels 128 --add-qkv-bias
  --rotary-base 1000000 --rotary-percent 0.5
  --num-experts 128 --moe-router-topk 8 --moe-ffn-hidden-size 1408 --moe-layer-freq '[0]+[1]*45'
  --moe-router-score-function sigmoid --moe-router-dtype fp32 --moe-grouped-gemm --moe-permute-fusion
)
