"""What mended particular failures, according to their public reports. It comes before the cause's general advice."""

from relax.logs.patterns import FirstOf

# By cause: a pattern for the failure's line or the lines around it, and the remedy.
REMEDIES = {
    "cuda_oom": {
        r"torch_memory_saver|cumem_allocator|wake_up|resume_memory": (
            "An engine could not take its memory back from the trainer on the same GPU: lower its share, or offload "
            "the trainer's optimizer."
        ),
        r"memory capacity is unbalanced|less than desired": "Another process already held part of this GPU.",
        r"increased after sleeping|Error in memory profiling": (
            "Another process's use of this GPU changed while the engine measured its own. Give the job its GPUs alone, "
            "and let the trainer finish offloading first."
        ),
    },
    "host_oom": {
        r"shared memory|/dev/shm": "/dev/shm is too small: start the container with a larger shm-size.",
    },
    "process_limit": {
        r"open files|ancdata|Errno 24": "Run `ulimit -n 65536` before `ray start`, on every node.",
    },
    "weight_sync_failed": {
        r"pidfd_|expandable_segments": (
            "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False. Sharing such memory between processes needs ptrace "
            "rights and Linux 5.6, which many containers lack."
        ),
        r"flush|server is idle": (
            "Requests were still running during the update: pause generation and abort them before the flush."
        ),
        r"lora|base_layer|base_model\.": (
            "The engine does not know the names that LoRA gives the tensors. Send merged weights, or use a version of "
            "the engine that the framework supports with LoRA."
        ),
        r"rebuild_cuda|_shared?_cuda|device_uuid|IPC": (
            "CUDA IPC failed. Both processes must see the same GPU, and the container must allow IPC between them."
        ),
    },
    "bad_checkpoint": {
        r"_OptimStateKey|Missing optimizer state": (
            "The parameters named never had a gradient, such as a vision tower in a run without images, so no "
            "optimizer state was saved. Freeze them, or train on data that uses them."
        ),
        r"Weights only load failed": (
            "From torch 2.6, torch.load refuses other objects than tensors. If you trust the file, set "
            "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1."
        ),
        r"HeaderTooLarge|header too large|invalid load key, 'v'": "The file may be a Git LFS pointer: check its size.",
        r"unpadded elements|\(TP, PP\) mismatch|world.size": (
            "This optimizer state fits only the layout that saved it. Resume with that layout, or without the "
            "optimizer (Megatron's no-load-optim)."
        ),
        r"OptimizerParamScheduler": "The schedule has changed: pass Megatron's override-opt_param-scheduler flag.",
    },
    "version_mismatch": {
        r"same device(?s:.*)deepspeed|deepspeed(?s:.*)same device": (
            "DeepSpeed 0.14.2 does this with Adam offload: pin 0.14.0, or turn the offload off."
        ),
        r"inflight params|param in flight|ds_numel": (
            "ZeRO-3 lost track of a prefetch. Try another version of DeepSpeed."
        ),
        r"has no attribute|keyword argument|positional argument": (
            "One package calls another in a way that its installed version does not support. Install the versions that "
            "the framework pins."
        ),
    },
    "nccl_error": {
        r"Duplicate GPU": (
            "Two ranks of one group are on the same GPU. An engine that shares the trainer's GPU must get its weights "
            "by CUDA IPC or from disk, and not by NCCL."
        ),
        r"mismatch between collectives|op\.preamble": (
            "The ranks made different collective calls, so look for a branch or a number of micro-batches that differs "
            "between them. The network is not at fault."
        ),
    },
    "cuda_error": {
        r"sglang(?s:.*)illegal memory": "In SGLang this is often a lack of memory: lower --sglang-mem-fraction-static.",
    },
    "import_error": {
        r"C compiler|Python\.h|gcc|cannot find -l": (
            "Triton compiles a small module at run time, so each node needs gcc, Python's headers and libcuda.so. "
            "Turning off torch.compile avoids most of that."
        ),
    },
    "ray_start_failed": {
        r"agent": (
            "One of Ray's agents died or did not answer: its log in the session's folder says why. Give each agent a "
            "free port, and list the node's own address in no_proxy."
        ),
    },
    "native_crash": {
        r"Floating.point|SIGFPE": (
            "On H20 GPUs this is a bug of cuBLAS 12.3: install nvidia-cublas-cu12 12.4.5.8 or later."
        ),
        r"none_dealloc": (
            "A compiled extension dropped references to None, so the job dies after about as many steps each time. "
            "vLLM's sleep mode did this: upgrade vLLM, or turn sleep mode off."
        ),
    },
    "unreachable_address": {
        r"RateLimit|Too Many Requests": "The service limits its rate: send fewer requests at a time.",
        r"huggingface\.co": "Download the model first and give its folder, or set HF_ENDPOINT to a mirror.",
    },
    "missing_file": {
        r"world_size_\d+_rank": "These shards are saved for one number of GPUs: resume with as many, or merge them.",
        r"Parent directory": "The folder was made on another node, or not yet: save to storage that every node mounts.",
        r"\.triton|torchinductor": "Processes raced for a compiler's cache: give each node a local TRITON_CACHE_DIR.",
        r"Input/output error|Stale file|Transport endpoint": "The storage itself failed: check that node's mount.",
        r"gated repo": "The model is gated: accept its terms on the Hub, and set HF_TOKEN on every node.",
    },
    "bad_data": {
        r"data_source|default_compute_score": "verl has no reward for these rows' data_source: fix it, or add one.",
        r"Nested data conversions|offset overflow": (
            "A nested column is too large for one Arrow array: write the Parquet file with smaller row groups, or "
            "store that column as JSON text."
        ),
    },
    "bad_config": {
        r"chat_template is not set": "This model has no chat template: give it one, or use its instruct version.",
        r"AF_UNIX path": "Ray's sockets have too long a path: point RAY_TMPDIR or TMPDIR at a short one, such as /tmp.",
        r"Expandable segments are not compatible|expandable_segments": (
            "Remove expandable_segments:True from PYTORCH_CUDA_ALLOC_CONF: an engine that frees its memory between "
            "steps cannot work with it."
        ),
        r"(?:Attribute|Type|Name|UnboundLocal|ZeroDivision|Key)Error: |on the same device": (
            "This was raised inside a framework and not in your code, which most often means that a setting led it "
            "down an untested path. Turn off the setting that this code serves, or the one that you changed last, or "
            "upgrade the framework."
        ),
    },
    "unknown": {
        r"(?:inductor|triton)(?s:.*)(?:JSONDecode|Unpickling|EOF)Error": (
            "A compiler's cache is damaged: delete it, or set TORCHINDUCTOR_FORCE_DISABLE_CACHES=1."
        ),
        r"Pointer argument .* cannot be accessed from Triton": (
            "A kernel was given memory that is not on the GPU. In a colocated job, a request reached an engine that "
            "had released its memory: finish or abort requests first."
        ),
    },
    "ended_early": {
        r"TIME LIMIT": "Slurm's time limit ran out: ask for more time, or submit again to resume.",
        r"stopping training early|exiting program after \d": (
            "A time limit in the job's settings ran out: submit it again."
        ),
        r"SIGTERM|SIGHUP|got signal|exit code (?:143|-15)|CANCELLED AT": (
            "Something outside ended the job: a scheduler, a user, or a closed terminal."
        ),
    },
    "doctor_halt": {
        r"LOGPROB_DRIFT": "`relax explain RUN --gap` says why the engine and the trainer disagree.",
        r"GRAD_PATHOLOGY": "`relax explain RUN --step N` runs the bad step again, and names the samples behind it.",
    },
}
_MATCHERS = {
    cause: FirstOf((remedy, pattern) for pattern, remedy in entries.items()) for cause, entries in REMEDIES.items()
}


def remedy_for(cause: str, text: str) -> str | None:
    return _MATCHERS[cause](text) if cause in _MATCHERS else None
