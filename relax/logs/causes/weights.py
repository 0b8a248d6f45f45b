"""Failures of the model's weights and vocabulary: sending them, loading them, and tokens that they lack."""

from relax.logs.causes.entry import Cause

# The functions and folders through which each framework sends its weights.
_IN_SYNC = (
    r"@ .*(?:update_(?:named_)?(?:weight|param)|sync_(?:\w+_)?(?:weights|params)|broadcast_to_vllm|refit|"
    r"weight_(?:sync|transfer|updat)|_move_model_to_vllm|in rollout_mode|collect_lora_params|megatron_to_hf|"
    r"(?:send|receive|broadcast)_weights|init_communicator|checkpoint_engine/|"
    r"sharding_manager/\S+ line \d+, in __enter)"
)
_IN_LOAD = r"@ .*in _?(?:load|resume)\w*_(?:checkpoint|ckpt)"

WEIGHTS = (
    Cause(
        "weight_sync_failed",
        "New weights did not get from the trainer to an engine. Try --weight-sync disk: if that works, the transport "
        "is at fault. If not, the two name or shape the tensors differently, as with a quantized engine, LoRA or a "
        "model that one of them does not support. No request may run during the update. If the weights arrive "
        "but the log-probs disagree, `relax explain RUN --gap` names the tensor.",
        definite=r"""
            pidfd_(?:getfd|open)|\b(?:cu|cuda|hip)Ipc\w+.*(?:fail|error|invalid)|IPC handle.*(?:not found|fail|invalid)
            Tensors allocated with expandable_segments:True cannot be shared|Invalid device_uuid=
            Cache flush failed|Timeout while flushing cache|(?:failed|unable) to flush (?:the )?cache
            (?:Failed|Unable) to (?:update|sync\w*|broadcast|send|receive|transfer|refit) (?:\w+ ){0,2}(?:weight|param)
            \bweights?[ _-](?:update|sync\w*|transfer|broadcast|refit)(?: \S+){0,3} (?:failed|timed out)
            \b(?:updat|sync|send)\w*[ _]weights?\w*(?: \S+){0,5} (?:failed|timed out)|Worker failed to update weights
            is too large to fit in the bucket|Failed to initialize custom process group
            Error.* for url:? \S*/(?:update_weights|init_weights_update_group|flush_cache|update_named_param)
            Weight update group already initialized|check tensor equality failed|Group \S+ not in \[
            Online weight updates are not supported|weights of the ModelRunner are partially updated
            Please call `init_weights_update_group` first|should be called only when server is idle
            Failed to get weights iterator|weight version .*(?:mismatch|does not match)
        """,
        overrides=rf"""
            ^[^@]*(?:invalid|not (?:permitted|supported)|mapping of)[^@]* @ .*(?:rebuild_cuda|_share_cuda_|_shared_cuda)
            ^[^@]*(?:shape|\bsizes?\b|dimension|AuthenticationError)[^@]* {_IN_SYNC}
            ^[^@]*(?:CUDA error: invalid (?:argument|resource)|wait timeout after)[^@]* {_IN_SYNC}
        """,
        guesses=rf"""
            ^\S*(?:Key|Value|Assertion|Runtime|Index|Timeout|NotImplemented|Unpickling)Error[^@]* {_IN_SYNC}
        """,
        own=r"""
            weights could not be sent|^Sending weights by|^weight version \d+ lacks|^Weights cannot be sent
            server could not load weights|has the weights .* not this run's|^Cannot write weights for the engines
            ^An engine (?:took no weights|cannot see .* --weight-sync)|engine and the trainer do not hold the same model
        """,
        fallback=rf"""
            ^\S*(?:Attribute|Type|OS|EOF)Error[^@]* {_IN_SYNC}
        """,
        explains=("nccl_error", "unknown"),
        often_benign=True,
    ),
    Cause(
        "bad_checkpoint",
        "A checkpoint is incomplete or damaged, or lacks state that this job expects. If a save or a download was cut "
        "short, resume from the one before (--load) or fetch it again. If the model, the optimizer or the parallel "
        "sizes have changed since it was saved, put them back, or start from its weights alone (--hf-checkpoint).",
        definite=r"""
            Error while deserializing header|Header(?:TooLarge|TooSmall)|MetadataIncompleteBuffer|incomplete metadata
            PytorchStreamReader failed|failed finding central directory|invalid load key|pickle data was truncated
            Invalid magic number; corrupt|unexpected EOF.*corrupted|Weights only load failed
            storage has wrong (?:byte )?size
            Unable to load weights from pytorch checkpoint|Consistency check failed: file should be of size
            Missing (?:key|optimizer state).* in checkpoint|(?:Missing|Unexpected) key\(s\) in state_dict
            from model not in state dict|state.dict not found in|not found in (?:the )?(?:state.dict|checkpoint)
            _OptimStateKey.* is empty|loaded state dict (?:has a different number|contains a parameter group)
            Could not find parameter group .* checkpoint|in current run .* and checkpoint
            and checkpoint ?value .* do not
            weights were not initialized from checkpoint|ZeRORuntimeException: The checkpoint
            ZeRO checkpoint.*world size
            checkpoint(?: \S+){0,3} (?:is|was|may be|appears) (?:\w+ )?(?:corrupt|damaged|incomplete|truncated)
            Invalid metadata file|Missing (?:object )?shards after|Invalid access pattern for
            Can't find a valid checkpoint at
            No valid checkpoint found|Number of unpadded elements must be same|not in model_sharded_state_dict
            Wrong state_dict format
            data iterator has different length than checkpointed|ShardedTensor\.flattened_range is not supported
            InvalidHeader
            Optimizer shape .* does not match model shape|\(TP, PP\) mismatch after resume|file not fully covered
        """,
        overrides=rf"""
            ^EOFError[^@]* @ (?:.*torch/serialization|[^@]*checkpoint)
            ^(?:Type|Attribute|Key|Index)Error[^@]* @ [^@]*(?:optim[^@]* in \w*load_\w*state|dist_checkpointing/)
            ^\S*(?:JSONDecode|UnicodeDecode|Unpickling)Error[^@]* {_IN_LOAD}
        """,
        guesses=rf"""
            ^\S*(?:CheckpointingException|SafetensorError|BadZipFile)
            ^\S*(?:Key|Value|Assertion|Runtime|Index|OS|Decode)Error[^@]* {_IN_LOAD}
            ^[^@]* @ [^@]*(?:dist_checkpointing/|distributed/checkpoint/|torch/serialization|fsdp/_optim_utils)
            ^[^@]* @ [^@]*optim[^@]* in load_state_dict|^KeyError: '(?:exp_avg|param_groups|optimizer|step)
            RNG state (?:is wrong size|must be)
            ^(?:StopIteration|AssertionError)[^@]* @ [^@]*stateful_dataloader/[^@]* in __init__
        """,
        keywords=r"(?:from|in|of|load\w*|saved|resum\w+) (?:the |a |this )?(?:checkpoint|ckpt)\b",
        own=r"""
            ^no checkpoint is whole|^its .* is missing or altered|(?:checkpoint|safetensors)\S* is damaged
            ^cannot read the weights in|has no weight_map|is quantized, but its scales|^the batch .* is damaged
        """,
        fallback=rf"""
            ^(?:Type|Attribute)Error[^@]*NoneType[^@]* {_IN_LOAD}
            ^\S*Error[^@]* @ .*optim[^@]* in load_state_dict
        """,
        explains=("shape_mismatch", "unknown"),
        often_benign=True,
    ),
    Cause(
        "token_out_of_vocab",
        "A token id lies outside the vocabulary. Many models pad their embedding, and the policy can sample an id in "
        "the padding, which fails when it is decoded or fed back in a later turn. Mask those ids, make them unlikely "
        "with --rollout-top-p or --rollout-top-k, or give vLLM skip_tokenizer_init=True. If it fails at once, the "
        "tokenizer belongs to another model, or has added tokens that the embedding lacks.",
        definite=r"""
            (?:token|\bids?\b).*\bout.of.(?:the )?vocab|out-of-vocab\w* token|piece id is out of range
            (?:token|input).ids?\b.*(?:exceeds?|outside|greater than|larger than|>=?|beyond) .*(?:vocab|max token id)
            token.id \S+ (?:is )?out of (?:range|bounds)|Assertion `srcIndex < srcSelectDimSize`
            Assertion `t >= 0 && t <
            index out of range in self$|\bTarget \d+ is out of bounds
            unknown token.id|Invalid token.id|token.id \S+ (?:is )?not (?:found )?in (?:the )?vocab
            contains? (?:values|ids) greater than the vocab
            logit_bias must has keys in|vocab.size.*(?:smaller|less) than.*(?:tokenizer|token.id)
        """,
        guesses=r"""
            ^(?:Overflow|Index|Key)Error[^@]* @ [^@]*tokeniz[^@]* in _?(?:decode|convert_ids?_to_token)
            ^TypeError[^@]*NoneType[^@]* @ [^@]*in (?:convert_tokens_to_string|detokenize\w*)
            index \d{5,6} is out of bounds for dimension \d with size \d{5,6}\b
            ^OverflowError: out of range integral type conversion
        """,
        explains=("cuda_error", "unknown"),
        often_benign=True,
    ),
)
