# shellcheck shell=bash disable=SC2034
# What the GPU run scripts share: GRPO on DAPO-Math-17k, evaluated on AIME 2024. The same EXP_DIR again resumes.
#   EXP_DIR       where the run directory goes (./runs)
#   MODEL_DIR     holds the model's Hugging Face folder, such as Qwen3-4B/ (EXP_DIR)
#   DATA_DIR      holds dapo-math-17k/dapo-math-17k.jsonl and aime-2024/aime-2024.jsonl, with the columns
#                 prompt and label (EXP_DIR)
#   NUM_ROLLOUT   steps to train (200)
#   PROJECT_NAME  the project in a tracker, once a flag such as --use-wandb turns one on (relax)

# shellcheck source=scripts/recipes/folders.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/folders.sh"

RECIPE_ARGS=(
  --apply-chat-template --rollout-shuffle
  --rm-type dapo

  --num-rollout "${NUM_ROLLOUT:-200}" --rollout-batch-size 32 --n-samples-per-prompt 8 --global-batch-size 128
  --rollout-max-prompt-len 2048 --rollout-max-response-len 8192

  --algorithm grpo --eps-clip 0.2 --eps-clip-high 0.28 --calculate-per-token-loss --use-tis
  --lr 1e-6 --weight-decay 0.1 --adam-beta2 0.98

  --eval-prompt-data aime "$DATA_DIR/aime-2024/aime-2024.jsonl" --eval-interval 20
  --n-samples-per-eval-prompt 8 --eval-max-response-len 16384 --eval-top-p 0.7

  --save-interval 20 --tb-project-name "${PROJECT_NAME:-relax}"
)
# The flag adds files when it is repeated, and data that is named on the command line should replace this.
[[ " $* " == *" --prompt-data"[\ =]* ]] || RECIPE_ARGS+=(--prompt-data "$DATA_DIR/dapo-math-17k/dapo-math-17k.jsonl")
