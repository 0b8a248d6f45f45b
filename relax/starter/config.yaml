# relax check config.yaml      tries the settings, the data and the reward
# relax train config.yaml      takes a few minutes on a laptop's CPU; `relax train --help` lists every setting
hf_checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm: grpo

# JSON Lines, JSON, Parquet or CSV, with the columns prompt and label.
prompt_data: data/train.jsonl
rollout_shuffle: true
eval_prompt_data:
  held_out: data/eval.jsonl

custom_rm_path: reward.py:reward

num_rollout: 30
rollout_batch_size: 8
n_samples_per_prompt: 8
rollout_max_response_len: 8

lr: 2.0e-5
adam_beta2: 0.99
