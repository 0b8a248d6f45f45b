# Teaches a 135M model to answer a question about an order in one word. It takes a few minutes on two CPU cores.
hf_checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct

prompt_data: data/orders_train.jsonl
apply_chat_template: true  # Run scripts submit this file through slime's entrypoint, where it is off by default.
rollout_shuffle: true
eval_prompt_data:
  held_out: data/orders_eval.jsonl

# Word overlap gives a wordy answer some credit, so there is a slope to climb before any answer is exact.
rm_type: f1
eval_rm_type: exact

num_rollout: 30
rollout_batch_size: 8
n_samples_per_prompt: 8
rollout_max_response_len: 8

lr: 2.0e-5
adam_beta2: 0.99
