"""verl's keys, by what becomes of each. `A.` stands for `actor_rollout_ref.`"""

import re
from typing import Any

_MEGATRON = "A.actor.megatron."
_OVERRIDE = _MEGATRON + "override_transformer_config."
_SAME_IN_MEGATRON = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"),
    *("expert_model_parallel_size", "expert_tensor_parallel_size", "sequence_parallel"),
)
_SAME_IN_THE_OVERRIDE = (
    *("recompute_granularity", "recompute_method", "recompute_num_layers", "recompute_modules", "attention_backend"),
    *("moe_grouped_gemm", "moe_permute_fusion", "moe_router_dtype", "moe_token_dispatcher_type", "moe_enable_deepep"),
    *("moe_aux_loss_coeff", "moe_z_loss_coeff", "moe_router_load_balancing_type", "moe_router_bias_update_rate"),
)

# Each key with our name for it, and with verl's default where that differs from ours.
RENAMED: dict[str, tuple[str, Any]] = {
    "A.model.path": ("hf_checkpoint", None),
    "A.model.trust_remote_code": ("trust_remote_code", None),
    "data.train_files": ("prompt_data", None),
    "data.prompt_key": ("input_key", None),
    "data.apply_chat_template_kwargs": ("apply_chat_template_kwargs", None),
    "data.shuffle": ("rollout_shuffle", True),
    "data.seed": ("seed", None),
    "data.train_batch_size": ("rollout_batch_size", 1024),
    "data.max_prompt_length": ("rollout_max_prompt_len", 512),
    "data.max_response_length": ("rollout_max_response_len", 512),
    "A.rollout.n": ("n_samples_per_prompt", 1),
    "A.rollout.temperature": ("rollout_temperature", None),
    "A.rollout.top_p": ("rollout_top_p", None),
    "A.rollout.top_k": ("rollout_top_k", None),
    "A.rollout.tensor_model_parallel_size": ("rollout_num_gpus_per_engine", 2),
    "A.rollout.enable_rollout_routing_replay": ("use_rollout_routing_replay", None),
    "A.rollout.val_kwargs.n": ("n_samples_per_eval_prompt", None),
    "A.rollout.val_kwargs.top_p": ("eval_top_p", None),
    "A.rollout.val_kwargs.top_k": ("eval_top_k", None),
    "A.actor.ppo_epochs": ("ppo_epochs", None),
    "A.actor.ppo_max_token_len_per_gpu": ("max_tokens_per_gpu", None),
    "A.rollout.log_prob_max_token_len_per_gpu": ("log_probs_max_tokens_per_gpu", None),
    "A.actor.clip_ratio_low": ("eps_clip", 0.2),
    "A.actor.clip_ratio_high": ("eps_clip_high", 0.2),
    "A.actor.tau_pos": ("sapo_tau_pos", None),
    "A.actor.tau_neg": ("sapo_tau_neg", None),
    "A.actor.entropy_coeff": ("entropy_coef", None),
    "A.actor.use_kl_loss": ("use_kl_loss", None),
    "A.actor.kl_loss_coef": ("kl_loss_coef", None),
    "A.actor.freeze_vision_tower": ("freeze_vision_tower", None),
    "A.actor.grad_clip": ("clip_grad", None),
    "A.actor.optim.clip_grad": ("clip_grad", None),
    "A.actor.optim.lr": ("lr", 1e-6),
    "A.actor.optim.weight_decay": ("weight_decay", 0.01),
    "A.actor.optim.min_lr": ("min_lr", None),
    "A.actor.optim.lr_decay_style": ("lr_decay_style", None),
    "A.actor.optim.lr_scheduler_type": ("lr_decay_style", None),
    "A.actor.optim.warmup_style": ("lr_decay_style", None),
    "A.actor.optim.override_optimizer_config.optimizer_cpu_offload": ("optimizer_cpu_offload", None),
    "algorithm.gamma": ("gamma", None),
    "trainer.project_name": ("tb_project_name", "verl_examples"),
    "trainer.experiment_name": ("tb_experiment_name", "gsm8k"),
    "trainer.default_local_dir": ("run_dir", None),
    "trainer.max_actor_ckpt_to_keep": ("keep_checkpoints", None),
    "trainer.total_training_steps": ("num_rollout", None),
    _OVERRIDE + "num_layers_in_first_pipeline_stage": ("decoder_first_pipeline_num_layers", None),
    _OVERRIDE + "num_layers_in_last_pipeline_stage": ("decoder_last_pipeline_num_layers", None),
    **{_MEGATRON + name: (name, None) for name in _SAME_IN_MEGATRON},
    **{_OVERRIDE + name: (name, None) for name in _SAME_IN_THE_OVERRIDE},
}

# These would change the result, and are accepted only with verl's default.
ONLY_THE_DEFAULT: dict[str, tuple[Any, str]] = {
    "data.truncation": ("error", "a prompt that is too long is skipped, and never cut"),
    "data.train_max_samples": (-1, "every row is trained on"),
    "data.val_max_samples": (-1, "every held-out row is scored"),
    "A.actor.shuffle": (False, "a step's samples are dealt into updates in order"),
    "A.actor.optim.min_lr_ratio": (0, "give min_lr"),
    "A.actor.router_replay.mode": ("disabled", "use_rollout_routing_replay replays the engine's routing"),
    "A.rollout.do_sample": (True, "training samples"),
    "A.rollout.ignore_eos": (False, "a response ends at its end-of-turn token"),
    "A.rollout.dtype": ("bfloat16", "the engine follows dtype"),
    "A.rollout.multi_turn.enable": (False, "give the tools as functions, in tools"),
    "A.model.lora.lora_A_init_method": ("kaiming", "an adapter starts as in PEFT"),
    "A.model.target_modules": ("all-linear", "name the layers in lora_target_modules"),
    "algorithm.use_pf_ppo": (False, "there is no policy filtration"),
    "algorithm.rollout_correction.rollout_rs": (None, "there is no rejection sampling, besides tis_mode mask"),
    "algorithm.rollout_correction.bypass_mode": (False, "use_rollout_logprobs takes the engine's log-probs"),
    "trainer.val_only": (False, "`relax eval` scores a model"),
    "reward_model.launch_reward_fn_async": (False, "rewards are always computed beside the rollout"),
}

# These choose how verl computes, places or reports, and cannot change a result.
NOT_NEEDED = re.compile(
    r"""
    .*(profiler|fsdp_config|micro_batch_size|ulysses_sequence_parallel_size|use_dynamic_bsz|use_remove_padding).*
    | .*\.(strategy|use_torch_compile|use_shm|use_liger|use_fused_kernels|nccl_timeout|trust_remote_code|checkpoint\..*)
    | .*(_offload|offload_fraction|_fusion|_overlap|_with_chunking|entropy_checkpointing|_token_len_per_gpu)
    | A\.(ref\.(?!model\.).*|hybrid_engine|model\.fused_kernel_options\..*)
    | A\.actor\.megatron\.(use_dist\w+|dist_checkpointing_path|\w+_mbridge|virtual_pipeline_model_parallel_size)
    | A\.actor\.megatron\.override_transformer_config\.(account_for_\w+|deallocate_\w+|persist_layer_norm)
    | A\.actor\.optim\.override_optimizer_config\.(overlap_\w+|use_precision_aware_optimizer)
    | A\.rollout\.(name|mode|engine_kwargs\..*|checkpoint_engine\..*|enforce_eager|free_cache_engine|load_format
        |enable_chunked_prefill|enable_prefix_caching|max_num_\w+|max_model_len|layered_summon|multi_stage_wake_up
        |calculate_log_probs|disable_log_stats|(data|expert)_parallel_size|multi_turn\.format|gpu_memory_utilization)
    | critic\.(megatron\..*|model\.enable_gradient_checkpointing)
    | data\.(filter_overlong_prompts\w*|return_raw_chat|val_batch_size|dataloader_num_workers)
    | reward_model\.(rollout\..*|num_workers|use_reward_loop|enable_resource_pool|n_gpus_per_node|nnodes)
    | reward_model\.reward_kwargs\.overlong_buffer_cfg\.log
    | trainer\.(log_val_generations|max_critic_ckpt_to_keep|use_legacy_worker_impl|balance_batch|device|resume_mode
        |default_hdfs_dir|rollout_data_dir|validation_data_dir)
    | ray_kwargs\..*
    """,
    re.VERBOSE,
)
