"""What becomes of the flags in run scripts that were written for other systems."""

ALIASES = {"advantage_estimator": "algorithm"}

# `python3 -m relax.entrypoints.train` passes this flag, which run scripts written for slime rely on.
SLIME_DEFAULTS_FLAG = "--slime-defaults"
SLIME_DEFAULTS = {"apply_chat_template": False}

# These steer other systems' internals and cannot change a result, so a script may keep them. True: takes a value.
NOT_NEEDED = {
    "accumulate_allreduce_grads_in_fp32": False,
    "attention_softmax_in_fp32": False,
    "balance_data": False,
    "bf16": False,
    "cross_entropy_fusion_impl": True,
    "group_query_attention": False,
    "log_interval": True,
    "log_probs_chunk_size": True,
    "make_vocab_size_divisible_by": True,
    "megatron_to_hf_mode": True,
    "moe_flex_dispatcher_backend": True,
    "moe_token_drop_policy": True,
    "no_gradient_accumulation_fusion": False,
    "no_masked_softmax_fusion": False,
    "no_persist_layer_norm": False,
    "no_save_rng": False,
    "num_data_storage_units": True,
    "num_iters_per_train_update": True,
    "offload": False,
    "overlap_cpu_optimizer_d2h_h2d": False,
    "overlap_grad_reduce": False,
    "overlap_param_gather": False,
    "recompute_loss_function": False,
    "seq_length": True,
    "timeline_dump_dir": True,
    "update_weight_buffer_size": True,
    "use_distributed_optimizer": False,
    "use_fault_tolerance": False,
    "use_flash_attn": False,
    "use_gloo_process_groups": False,
    "use_health_check": False,
    "use_metrics_service": False,
    "use_precision_aware_optimizer": False,
    "use_rotary_position_embeddings": False,
    "use_slime_router": False,
    "warm_hf_checkpoint_page_cache": False,
}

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
