"""A machine runs out of something."""

from relax.logs.causes.entry import Cause

LIMITS = (
    Cause(
        "cuda_oom",
        "A GPU ran out of memory. In training, lower --max-tokens-per-gpu or --micro-batch-size, or add recomputation "
        "or model parallelism: `relax check --gpu-memory-gb N` estimates each stage, and `relax plan` finds a layout "
        "that fits. In an engine, change "
        "--sglang-mem-fraction-static: down if it shares the GPU, up if its weights and cache do not fit. If the job "
        "ran for some steps first, see whether memory grew with each: offloading between a colocated trainer and "
        "engine can leak, and turning it off ends that. Check with nvidia-smi that no old process holds the GPU.",
        definite=r"""
            \b(?:CUDA|HIP|NPU|XPU|GPU|MPS backend) (?:ran )?out of memory|torch\.(?:cuda\.)?OutOfMemoryError
            (?:cuda|hip|CUresult|triton|cumem)\w* ?(?:error|failure).*out of memory
            CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|CU(?:BLAS|DNN|SPARSE)_STATUS_ALLOC_FAILED
            Failed to CUDA (?:calloc|malloc)|cudaMalloc\w* failed
            leave no GPU memory|(?:Prefill|Decode) out of memory
            Out of memory\. Try to lower your batch size|The memory capacity is unbalanced
            No available memory for the cache blocks|KV cache is needed, which is larger than the available
            Free memory on device .* is less than desired|larger than the maximum number of tokens that can be stored
            CUDA calloc|(?:CUDA|HIP|cuBLAS|NCCL)\b.* out of (?:device )?memory
            OutOfMemoryError: .*(?:Tried to allocate|on device)
            Not enough memory\. Please|No enough (?:GPU )?memory|alloc_req_slots runs out of memory|CUDA OOM
            hipErrorOutOfMemory
            Memory usage increased after sleeping|Error in memory profiling|Not enough (?:GPU|CUDA|device) memory
            max_total_num_tokens.*(?:<= ?0|is negative)|Try to (?:increase|lower) --mem-fraction-static
            CUresult error: 2\b
        """,
        keywords=r"\b(?:GPU|CUDA|device) memory\b|\bOOM\b|out of memory",
        own=r"^the job cannot fit ",
        explains=("nccl_error", "cuda_error", "unknown"),
    ),
    Cause(
        "host_oom",
        "A node ran out of main memory, or its process was killed as if it had (dmesg or the pod's status tells "
        "which). Give the node more memory or a larger /dev/shm, offload less to the CPU, or run fewer data and "
        "reward workers on it.",
        definite=r"""
            killed due to (?:memory pressure|the node running low on memory)|ray\.exceptions\.OutOfMemoryError
            RayOutOfMemoryError|exceeds the memory usage threshold|Worker exit type: NODE_OUT_OF_MEMORY
            \bOOMKilled\b|\boom[-_]kill(?: event|:|er:)|invoked oom-killer|out of memory: Kill|cgroup out of memory
            (?:srun|slurmstepd): error:.*(?:Out Of Memory|memory limit)|low on resource: memory
            DefaultCPUAllocator: (?:can't|not enough)|\b(?:_?Array|Arrow)?MemoryError\b|std::bad_alloc
            Cannot allocate memory$|\[Errno 12\]|Cannot allocate memory \(12\)|ObjectStoreFullError
            insufficient shared memory|out of shared memory|memory allocation of \d+ bytes failed
            unable to (?:mmap|write to file </torch_).*|Failed to allocate (?:\w+ )?(?:pinned|host|CPU) memory
            No space left on device.*(?:/dev/shm|/psm_|/torch_\d)|(?:/dev/shm|/psm_|/torch_\d).*No space left on device
        """,
        symptoms=r"""
            ^Killed$|\d+ Killed\b|killed by signal: Killed|(?:signal|with) (?:9 \()?<?(?:Signals\.)?SIGKILL
            (?:exit|return) ?(?:code|status) ?[:=]? ?(?:-9|137)\b
        """,
        explains=("native_crash", "nccl_error", "node_lost", "unknown"),
    ),
    Cause(
        "disk_full",
        "A disk is full. Check `df -h` on that node for the run directory, Ray's temporary folder (spilled objects "
        "and logs) and the model cache. Free space or move them, and keep fewer checkpoints.",
        definite=r"""
            No space left on device|Disk quota exceeded|\bENOSPC\b|\[Errno (?:27|28|122)\]|File too large
            OutOfDiskError|Local disk is full|Not enough (?:free )?disk space|database or disk is full
            PytorchStreamWriter failed writing|inline_container.*unexpected pos \d+ vs
            low on resource: ephemeral-storage|ephemeral local storage usage exceeds|exceeded its local ephemeral
            os error (?:28|122)\b|StorageFull|basic_ios::clear: iostream error
        """,
        warnings=r"is over \d+(?:\.\d+)?% full",
        explains=("unknown",),
    ),
    Cause(
        "process_limit",
        "A node ran out of threads, processes or open files. Raise `ulimit -u` and `ulimit -n`, and a container's pid "
        "limit, before Ray starts. Ray starts a worker with many threads for each CPU, so also give it fewer CPUs, "
        "and set OMP_NUM_THREADS=1 and RAY_worker_num_grpc_internal_threads=1.",
        definite=r"""
            pthread_create(?:\(\))?(?: has)? failed|can't start new thread|Thread creation failed|RLIMIT_NPROC
            (?:thread|fork|spawn|ThreadPoolBuildError)\b.*Resource temporarily unavailable|fork: retry|Cannot fork
            (?:failed|unable|could ?n[o']t|cannot) (?:to )?(?:create|spawn|start) (?:a )?(?:new |worker |native )?thread
            Too many open files|\[Errno 2[34]\]|\bEMFILE\b|received 0 items of ancdata|filedescriptor out of range
            OMP: Error #34|inotify (?:watch|instance) limit|what\(\): +Resource temporarily unavailable
            blas_thread_init|fork\(\) failed|pipe creation failed|fork rejected by pids controller
            The global thread pool has not been initialized|thread constructor failed
            Resource temporarily unavailable \[system:11\]
            Resource temporarily unavailable \(src/thread|ThreadPoolBuildError.*WouldBlock
        """,
        guesses=r"""
            Resource temporarily unavailable[^@]* @ [^@]*(?:fork|spawn|subprocess|thread)
            ^(?:BlockingIO|Runtime|OS)Error: (?:\[Errno 11\] )?Resource temporarily unavailable @
        """,
        explains=("native_crash", "ray_start_failed", "node_lost", "nccl_error", "unknown"),
    ),
)
