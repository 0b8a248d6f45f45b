"""What becomes of the flags in run scripts that were written for other systems."""

ALIASES = {"advantage_estimator": "algorithm"}

# `python3 -m relax.entrypoints.train` passes this flag, which run scripts written for slime rely on.
SLIME_DEFAULTS_FLAG = "--slime-defaults"
SLIME_DEFAULTS = {"apply_chat_template": False}

# These steer other systems' internals and cannot change a result, so a script may keep them.
_SWITCHES = """
    accumulate_allreduce_grads_in_fp32 attention_softmax_in_fp32 balance_data bf16 group_query_attention
    no_gradient_accumulation_fusion no_masked_softmax_fusion no_persist_layer_norm no_save_rng offload
    overlap_cpu_optimizer_d2h_h2d overlap_grad_reduce overlap_param_gather recompute_loss_function
    use_distributed_optimizer use_fault_tolerance use_flash_attn use_gloo_process_groups use_health_check
    use_metrics_service use_precision_aware_optimizer use_rotary_position_embeddings use_slime_router
    warm_hf_checkpoint_page_cache
"""
_WITH_A_VALUE = """
    cross_entropy_fusion_impl log_interval log_probs_chunk_size make_vocab_size_divisible_by megatron_to_hf_mode
    moe_flex_dispatcher_backend moe_token_drop_policy num_data_storage_units num_iters_per_train_update seq_length
    timeline_dump_dir update_weight_buffer_size
"""
# These would change the result. Each is accepted with the values that turn it off, and has its reason.
MUST_BE_OFF: dict[str, tuple[tuple[object, ...], str]] = {
    "attention_dropout": ((0,), "dropout makes the trainer's log-probs differ from the engine's"),
    "hidden_dropout": ((0,), "dropout makes the trainer's log-probs differ from the engine's"),
    "moe_aux_loss_coeff": ((0,), "the router has no loss of its own here"),
    "moe_z_loss_coeff": ((0,), "the router has no loss of its own here"),
    "moe_router_bias_update_rate": ((0,), "the router's bias is not trained here"),
    "moe_router_load_balancing_type": (
        ("none", "aux_loss", "seq_aux_loss", "global_aux_loss", None),
        "the trainer must route tokens as the engine does",
    ),
}
NOT_NEEDED = dict.fromkeys(_SWITCHES.split(), False) | dict.fromkeys([*_WITH_A_VALUE.split(), *MUST_BE_OFF], True)
"""For each, whether it takes a value."""

# These are said another way here.
INSTEAD = {
    "actor_num_gpus_per_node": "--resource",
    "actor_num_nodes": "--resource",
    "loss_type": "--algorithm, or --policy-loss",
    "max_global_restart": "--max-restarts",
    "rollout_num_gpus": "--resource",
    "train_env_vars": "the variable RELAX_FORWARD_ENV",
    "wandb_key": "the variable WANDB_API_KEY, which stays out of logs",
}
