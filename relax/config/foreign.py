"""What becomes of the flags in run scripts that were written for other systems."""

ALIASES = {"advantage_estimator": "algorithm", "max_actor_ckpt_to_keep": "keep_checkpoints"}

ENTRYPOINT_FLAG = "--slime-defaults"
"""`python3 -m relax.entrypoints.train` passes this, and run scripts rely on the defaults that it brings."""
SLIME_FLAG = "--slime-program"
"""Says which of slime's programs a run script submitted."""
NOT_CARRIED_OVER = "not_carried_over."
"""`relax migrate` puts this before the name of what it could not translate, so that the file is refused."""

# These steer other systems' internals and cannot change a result, so a script may keep them.
_SWITCHES = """
    accumulate_allreduce_grads_in_fp32 allgather_cp async_save attention_softmax_in_fp32 balance_by_flops balance_data
    bf16 check_weight_update_equal cross_entropy_loss_fusion deterministic_mode disable_wandb_random_suffix
    enable_experimental get_mismatch_metrics group_query_attention keep_old_actor log_correct_samples log_multi_turn
    moe_router_fusion moe_shared_expert_overlap no_bias_dropout_fusion no_bias_swiglu_fusion
    no_check_for_nan_in_loss_and_grad no_gradient_accumulation_fusion no_masked_softmax_fusion no_persist_layer_norm
    no_position_embedding no_save_optim no_save_rng offload offload_rollout offload_train overlap_cpu_optimizer_d2h_h2d
    overlap_grad_reduce overlap_param_gather recompute_loss_function release_train update_weight_disk_keep_files
    use_distributed_optimizer use_distributed_post use_fault_tolerance use_flash_attn use_gloo_process_groups
    use_health_check use_metrics_service use_precision_aware_optimizer use_rollout_entropy
    use_rotary_position_embeddings use_slime_router use_streaming_dataset wandb_always_use_train_step
    warm_hf_checkpoint_page_cache
"""
_WITH_A_VALUE = """
    critic_save cross_entropy_fusion_impl data_pad_size_multiplier distributed_backend log_interval log_probs_chunk_size
    log_reward_category loss_mask_type make_vocab_size_divisible_by megatron_to_hf_mode model_name
    moe_flex_dispatcher_backend moe_token_drop_policy mtp_loss_scaling_factor mtp_num_layers num_data_storage_units
    num_gpus_per_node num_iters_per_train_update padded_vocab_size prefill_num_servers qkv_format qwen_gdn_backend
    ref_actor_config rollout_data_transport rollout_health_check_first_wait rollout_health_check_interval
    rollout_health_check_timeout seq_length streaming_buffer_size timeline_dump_dir update_weight_buffer_size
    update_weight_delta_checksum update_weight_delta_encoding update_weight_disk_dir update_weight_local_checkpoint_dir
    update_weight_mode wandb_dir
"""
_NO_DROPOUT = ((0,), "dropout makes the trainer's log-probs differ from the engine's")
# These would change the result. Each is accepted with the values that turn it off, and has its reason.
MUST_BE_OFF: dict[str, tuple[tuple[object, ...], str]] = {
    "attention_dropout": _NO_DROPOUT,
    "hidden_dropout": _NO_DROPOUT,
    "lora_dropout": _NO_DROPOUT,
    "moe_aux_loss_coeff": ((0,), "the router has no loss of its own here"),
    "moe_z_loss_coeff": ((0,), "the router has no loss of its own here"),
    "moe_router_bias_update_rate": ((0,), "the router's bias is not trained here"),
    "moe_router_load_balancing_type": (
        ("none", "aux_loss", "seq_aux_loss", "global_aux_loss", None),
        "the trainer must route tokens as the engine does",
    ),
    "update_weights_interval": ((1,), "the engines get the weights after every step"),
}
NOT_NEEDED = dict.fromkeys(_SWITCHES.split(), False) | dict.fromkeys([*_WITH_A_VALUE.split(), *MUST_BE_OFF], True)
"""For each, whether it takes a value."""

# `relax.config.slime` says these in our settings. Each has the kind of its value, or None for a switch.
TRANSLATED: dict[str, tuple[type | None, str]] = {
    "actor_num_nodes": (int, "--resource"),
    "actor_num_gpus_per_node": (int, "--resource"),
    "rollout_num_gpus": (int, "--resource"),
    "num_steps_per_rollout": (int, "--global-batch-size"),
    "rollout_max_context_len": (int, "--rollout-max-prompt-len, or --max-episode-tokens"),
    "rollout_seed": (int, "--seed"),
    "loss_type": (str, "--algorithm"),
    "rollout_function_path": (str, "--algorithm sft, or --fully-async"),
    "disable_compute_advantages_and_returns": (None, "--algorithm sft"),
    "normalize_advantages": (None, "--algorithm ppo or reinforce_pp, which always do"),
    "partial_rollout_max_aborted_count": (int, "--max-staleness"),
    "eval_config": (str, "--eval-prompt-data"),
    "eval_input_key": (str, "--eval-prompt-data"),
    "eval_label_key": (str, "--eval-prompt-data"),
    "eval_tool_key": (str, "--eval-prompt-data"),
    "eval_reward_key": (str, "--eval-prompt-data"),
    "eval_max_prompt_len": (int, "--eval-prompt-data"),
    "update_weight_transport": (str, "--weight-sync"),
    "wandb_key": (str, "the variable WANDB_API_KEY"),
    "wandb_host": (str, "the variable WANDB_BASE_URL"),
}

# Each reason, with the flags that it rules out. They would change the result.
_LACKING = {
    "multi-token prediction layers are not trained": "enable_mtp_training",
    "the trainer computes in bfloat16 or float32": "fp16 fp8_format fp8_recipe fp8_param_gather fp4_format",
    "the teacher's KL is not added to another algorithm's advantage. --algorithm distill --teacher-load trains on it "
    "alone": "use_opd",
    "it is a setting of --use-opd": "opd_type opd_kl_coef opd_teacher_load",
    "the importance weights are those of --tis-mode. Others go in a --policy-loss of your own": (
        "custom_tis_function_path use_opsm opsm_delta"
    ),
    "your own code gets its values from --algorithm-args": "custom_config_path",
    "write it as an --advantage-fn": "custom_reward_post_process_path custom_advantage_function_path",
    "write it as a --policy-loss": "custom_loss_function_path custom_pg_loss_reducer_function_path",
    "a response ends at a token, from --rollout-stop-token-ids": "rollout_stop",
    "the reference keeps its weights for the whole run": "ref_update_interval",
    "only towers can be frozen, and --lora-rank freezes the model": (
        "freeze_params_name_list only_train_params_name_list"
    ),
    "the routing that is replayed is the engine's, by --use-rollout-routing-replay": "use_routing_replay",
}
LACKING = {name: reason for reason, names in _LACKING.items() for name in names.split()}
LACKING_VARIABLES = {"OPEN_TRAINING_INT4_FAKE_QAT_FLAG": "there is no quantization-aware training"}

# These are said another way here.
INSTEAD = {"max_global_restart": "--max-restarts", "train_env_vars": "the variable RELAX_FORWARD_ENV"}
