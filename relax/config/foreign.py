"""What becomes of the flags in run scripts that were written for other systems."""

ALIASES = {"advantage_estimator": "algorithm"}

# `python3 -m relax.entrypoints.train` passes this flag, which run scripts written for slime rely on.
SLIME_DEFAULTS_FLAG = "--slime-defaults"
SLIME_DEFAULTS = {"apply_chat_template": False}

# These steer other systems' internals and cannot change a result, so a script may keep them. True: takes a value.
NOT_NEEDED = {
    "balance_data": False,
    "cross_entropy_fusion_impl": True,
    "log_interval": True,
    "log_probs_chunk_size": True,
    "megatron_to_hf_mode": True,
    "no_save_rng": False,
    "num_data_storage_units": True,
    "num_iters_per_train_update": True,
    "offload": False,
    "recompute_loss_function": False,
    "timeline_dump_dir": True,
    "update_weight_buffer_size": True,
    "use_fault_tolerance": False,
    "use_gloo_process_groups": False,
    "use_health_check": False,
    "use_metrics_service": False,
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
