"""Failures of the machines, the network and Ray."""

from relax.logs.causes.entry import Cause

CLUSTER = (
    Cause(
        "cuda_oom",
        "A GPU ran out of memory. In training, lower --max-tokens-per-gpu or --micro-batch-size, or add recomputation "
        "or model parallelism. In an engine, change --sglang-mem-fraction-static: down if it shares the GPU, up if "
        "its weights and cache do not fit. Check with nvidia-smi that no old process holds the GPU.",
        definite=r"""
            \b(?:CUDA|HIP|NPU|XPU|GPU|MPS backend) (?:ran )?out of memory|torch\.(?:cuda\.)?OutOfMemoryError
            (?:cuda|hip|CUresult|triton|cumem)\w* ?(?:error|failure).*out of memory
            CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|CU(?:BLAS|DNN|SPARSE)_STATUS_ALLOC_FAILED
            Failed to CUDA (?:calloc|malloc)|cudaMalloc\w* failed
            Not enough memory\. Please try to increase|leave no GPU memory|(?:Prefill|Decode) out of memory
            Out of memory\. Try to lower your batch size|The memory capacity is unbalanced
            No available memory for the cache blocks|KV cache is needed, which is larger than the available
            Free memory on device .* is less than desired|larger than the maximum number of tokens that can be stored
        """,
        keywords=r"\b(?:GPU|CUDA|device) memory\b|\bOOM\b|out of memory",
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
        """,
        warnings=r"is over \d+(?:\.\d+)?% full",
        explains=("unknown",),
    ),
    Cause(
        "runtime_env_conflict",
        "Ray could not set up the job's runtime environment. Give each field and variable either to the job or to "
        "ray.init, not both (or set RAY_OVERRIDE_JOB_RUNTIME_ENV=1). Variables must be strings, and the working "
        "directory must be small: exclude weights and data.",
        definite=r"""
            Failed to merge the Job's runtime env|Specifying the same runtime_env fields
            RuntimeEnvSetupError|Failed to set ?up runtime env|runtime_env setup failed|Failed to create runtime env
            runtime_env\S* .*(?:must be of type|cannot (?:both )?be (?:set|specified))|field of runtime_env cannot
            Package size .* exceeds the maximum|Failed to upload (?:package|working_dir)
            is not a valid (?:runtime_env )?URI
            Failed to (?:parse|decode|load) .*runtime.env|'pip' field and 'conda' field
        """,
        guesses=r"@ .*ray/(?:_private/)?runtime_env/",
        keywords=r"runtime.env",
    ),
    Cause(
        "stale_serve_app",
        "Something that an earlier job left on the cluster is in the way. Run `relax cleanup` and submit again. "
        "Never use `serve shutdown` on a shared cluster: it removes everyone's apps.",
        definite=r"""
            Prefix \S+ is being used by application|route.prefix .*(?:already|is being) (?:in use|used)
            The name .* is already taken|ActorAlreadyExistsError|Actor with name .* already exists
            placement group .*name.* already exists|(?:application|deployment) .*already (?:exists|deployed|running)
            (?:application|deployment) .*(?:while it is|is still|is currently) being deleted
            cached Serve client .*(?:dead|stale)|Serve (?:instance|controller) .*has already been shut down
        """,
        warnings=r"""
            new client HTTP config differs|Stopping \d+ replicas? of .* with outdated versions
            Recovering (?:target|current) state for|(?:from|by) (?:a|the|an) (?:previous|earlier) (?:job|run) .*still
        """,
        explains=("unreachable_address", "port_in_use", "insufficient_resources", "unknown"),
        retryable=True,
    ),
    Cause(
        "port_in_use",
        "Another process holds a port that the job needs; `ss -ltnp` on that node shows which. Run `relax cleanup` "
        "if an ended job left it, or choose another port.",
        definite=r"""
            Address already in use|EADDRINUSE|\[Errno (?:98|48)\]|server socket has failed to (?:listen|bind)
            \bport\b.* (?:is )?already (?:in use|used|allocated|taken|occupied)
            \bport \d+ is (?:in use|taken|not available)
            Failed to bind (?:Ray Serve HTTP proxy )?to|Failed to start the grpc server|error while attempting to bind
            is trying to use a port number \d+ that is used by|port at \d+ is not available|is used by a process already
        """,
        keywords=r"\b(?:free|available|open) ports?\b|\bbind\b",
        explains=("unreachable_address", "unknown"),
        retryable=True,
    ),
    Cause(
        "node_lost",
        "A node left the cluster: it was preempted, rebooted or cut off. Check `ray status`, replace the node, and "
        "submit again with the same run directory to resume.",
        definite=r"""
            its node has died|node it was running on is dead|NodeDiedError|Worker exit type: NODE_DIED
            has been marked dead|missed too many heartbeats|Node is dead because|health check failed due to missing
            node was (?:preempted|terminated|drained)|due to node (?:preemption|failure)
            DUE TO (?:NODE FAILURE|PREEMPTION)
            srun: error: Node failure|lost due to node|node \S+ (?:has died|is dead|was lost|died)
        """,
        symptoms=r"""
            LocalRayletDiedError|local raylet (?:died|is dead|failed|has died)|Raylet is terminated|raylet (?:has )?died
            GCS may have been (?:killed|terminated)|Job supervisor actor died
        """,
        explains=("nccl_error", "unknown"),
        retryable=True,
    ),
    Cause(
        "insufficient_resources",
        "The job asks for more GPUs, CPUs or memory than are free. Compare `ray status` with --resource, wait for "
        "missing nodes, or share GPUs with --colocate. `relax cleanup` frees what ended jobs still hold.",
        definite=r"""
            Total available \w+ [\d.]+ is less than total desired|cannot be satisfied in this ray cluster
            (?:Task|Actor)UnschedulableError|The (?:task|actor) is not schedulable|Cannot provide a placement group
            number of required \w+ exceeds|Current node has no \w+ available|larger than the number of available GPUs
            (?:not enough|insufficient) (?:free |available |cluster )?(?:GPUs|CPUs|[GC]PU resources|resources|nodes)\b
            placement group.*(?:timed out|infeasible|could not be (?:scheduled|created|placed))
            Timed? ?out .*waiting for .*(?:placement group|resources)|No CUDA GPUs are available|no GPUs found
            Job supervisor actor (?:could not be scheduled|failed to start within)|0/\d+ nodes are available
            (?:needs|requires|asks for|requested) [\d.]+ (?:GPU|CPU)s?\b.*\b(?:has|have|only|available|free)\b
        """,
        waits=r"""
            No available node types can fulfill|resource request cannot be scheduled right now
            have taken more than \d+s to be scheduled|cannot be scheduled right now|no (?:available )?node.*infeasible
            Waiting for (?:creating )?(?:a |the )?placement group|infeasible resource requests
            ^Waiting: the \w+.* asks for
        """,
        keywords=r"placement.group|\bbundles?\b|(?:available|enough|more|only \d+) GPUs",
        own=r"asks for .* but the cluster has|nodes have joined",
        explains=("unreachable_address", "stalled", "unknown"),
    ),
    Cause(
        "version_mismatch",
        "Two parts were built for different versions of each other. Use one image, with the same Ray and Python, on "
        "every node and on the client, and rebuild compiled packages such as flash-attn against the installed torch.",
        definite=r"""
            undefined symbol|symbol lookup error|Version mismatch|version `?\w+_[\d.]+'? not found
            binary incompatibility
            driver on your system is too old|driver version is insufficient|Driver/library version mismatch
            unsupported display driver / cuda driver|compiled with an unsupported toolchain|CUDAMismatchException
            no kernel image is available|not compatible with the current PyTorch
            operator torchvision::\w+ does not exist
            (?:compiled|built) (?:with|using|against|for) .*(?:different|cannot be run)|does not match the version
            detected CUDA version .* mismatches|cuDNN version incompatibility|Python minor versions differ
            is required for a normal functioning|VersionConflict|ContextualVersionConflict|VersionError
            is installed with version .* less than|requires? [\w-]+ ?(?:version )?(?:>=|==|<=|<|>) ?\d+\.\d
            \bversion \S+ (?:is )?(?:not supported|unsupported|incompatible|too old|does not match)
            version \(\S+\) does not match|incompatible (?:\w+ )?version|Detected incompatible Protobuf
            Transformers does not recognize this architecture|require users to upgrade torch
            Descriptors cannot (?:not )?be
            is already used by a Transformers config|unsupported pickle protocol|code\(\) (?:argument|takes|expected)
            Can't get attribute '\w+' on <module '(?:ray|torch|numpy|cloudpickle|pandas)
        """,
        guesses=r"""
            unexpected keyword argument[^@]* @ [^@]*-packages/(?:torch|transformers|vllm|sglang|megatron|deepspeed|peft)
            (?:ServerArgs|EngineArgs|SamplingParams|TransformerConfig)\S* got an unexpected keyword argument
            module '(?:torch|transformers|ray|vllm|sglang|numpy|triton|megatron|deepspeed|pyarrow)\S*' has no attribute
        """,
        keywords=r"\bversions?\b|\bupgrade\b|[a-z] ?>= ?\d+\.\d+\.\d",
        own=r"cannot use it with this driver|but Relax needs \d|needs a newer Relax|this version of Relax reads",
        often_benign=True,
    ),
    Cause(
        "nccl_timeout",
        "A collective operation timed out, and no rank reported why. One rank is slow or stuck, or the ranks make "
        "different calls. Set RELAX_FAULTHANDLER_INTERVAL_SEC and NCCL_DEBUG=INFO, and look for the rank whose "
        "stack differs from the others'.",
        symptoms=r"""
            Watchdog caught collective operation timeout|ran for \d+ milliseconds before timing out
            watchdog got stuck|Timeout at NCCL work|collective timeout
            NCCL (?:operation |collective )?(?:timeout|timed out)
            Timed out waiting \d+ms for (?:send|recv) operation|failed to pass monitoredBarrier
            Heartbeat monitor timed out
            Timed out initializing process group in store based barrier|retrieving ncclUniqueId .*wait timeout
            wait timeout after \d+ms, keys
        """,
        explains=("native_crash", "nccl_error", "unknown"),
        retryable=True,
    ),
    Cause(
        "nccl_error",
        "NCCL failed. Run again with NCCL_DEBUG=INFO and read its first WARN line. Check that no two ranks share a "
        "GPU, that NCCL_SOCKET_IFNAME and NCCL_IB_HCA name working interfaces, and that /dev/shm is large enough.",
        definite=r"""
            NCCL error.*(?:unhandled (?:cuda|system) error|internal error|invalid (?:usage|argument))
            nccl(?:UnhandledCuda|System|Internal)Error|ncclInvalid(?:Usage|Argument)|Duplicate GPU detected
            NET/IB ?: Got (?:completion|async)|Call to ibv_\w+ failed|Bootstrap : no socket interface found
        """,
        symptoms=r"NCCL error|ncclRemoteError|NCCL communicator (?:was aborted|encountered error)",
        warnings=r"NCCL WARN",
        keywords=r"\bNCCL\b",
        explains=("native_crash", "unknown"),
        retryable=True,
    ),
    Cause(
        "cuda_error",
        "A GPU kernel or the GPU itself failed. Run again with CUDA_LAUNCH_BLOCKING=1 to find the call. A device-side "
        "assert usually means an index, such as a token id, is out of range. If the same GPU keeps failing, look "
        "for Xid lines in dmesg and take the node out.",
        definite=r"""
            \b(?:CUDA|HIP|cuDNN|cuBLAS) (?:runtime |driver )?error ?[:(]|Triton Error \[CUDA\]|CUDA_ERROR_[A-Z]
            illegal memory access|device-side assert triggered|unspecified launch failure|misaligned address
            CU(?:BLAS|DNN|SOLVER|SPARSE)_STATUS_[A-Z]|(?-i:cudaError[A-Z])|torch\.AcceleratorError
            uncorrectable (?:ECC|NVLink)
            \.cuh?:\d+:.*Assertion `[^p].* failed|NVRM: Xid|fallen off the bus|Memory access fault by GPU
            CUDA unknown error|CUDA driver initialization failed|Unexpected error from cudaGetDeviceCount
            Cannot re-initialize CUDA in forked|Found no NVIDIA driver
        """,
        explains=("unknown",),
    ),
    Cause(
        "unreachable_address",
        "An address did not answer. Check that the service runs, that the address is one that other nodes can reach "
        "(not 127.0.0.1), that no_proxy lists the nodes, and that GLOO_SOCKET_IFNAME names the right interface.",
        symptoms=r"""
            Connection ?refused|No route to host|Network is unreachable|Connection timed out|ConnectTimeout|ConnectError
            Name or service not known|Temporary failure in name resolution|gaierror|NameResolutionError
            Failed to resolve
            client socket has (?:timed out|failed to connect)|Gloo connectFullMesh failed
            Unable to find (?:address|interface) for
            Timed out after \d+ seconds waiting for clients|RendezvousConnectionError|Cannot assign requested address
            (?:Failed|Unable|Could ?n[o']t|Cannot|Can't) (?:to )?(?:connect to|reach|establish a new connection)
            All connection attempts failed|ProxyError|Tunnel connection failed|Max retries exceeded with url
            Could not find any running Ray instance|Timed out while waiting for GCS|ray client connection timeout
            could not be retrieved \(gai error|requested URL could not be retrieved|\bis (?:unreachable|not reachable)
        """,
        own=r"no Ray .*answers at|could not join the Ray cluster|^the judge is down: its server",
        explains=("unknown",),
        retryable=True,
    ),
    Cause(
        "native_crash",
        "A process died with no Python exception: it crashed in compiled code, or something killed it. Look for a "
        "stack dump above this line, and in dmesg on that node for a segfault or the out-of-memory killer. If it "
        "recurs in one library, check that library's build against the installed torch.",
        definite=r"""
            Segmentation fault|Segfault encountered|SIG(?:SEGV|BUS|ILL|FPE) received|Caught signal (?:11|7|4|8)\b
            Fatal Python error: (?:Bus error|Illegal instruction|Floating.point)
            (?:Bus error|Illegal instruction).*core dumped
            (?:signal|with) (?:\d+ \()?<?(?:Signals\.)?SIG(?:SEGV|BUS|ILL|FPE)|Floating point exception
            (?:exit|return) ?(?:code|status) ?[:=]? ?(?:-11|139|-7|135|-4|132|-8|136)\b
            double free or corruption|(?:free|malloc|realloc|munmap_chunk)\(\): |corrupted (?:size vs|double-linked)
            stack smashing detected|LLVM ERROR
        """,
        symptoms=r"""
            SIGABRT|Fatal Python error|core dumped|Check failed: |(?:exit|return) ?(?:code|status) ?[:=]? ?(?:-6|134)\b
            Worker unexpectedly exits|worker died or was killed|its worker process has died|WorkerCrashedError
        """,
        own=r"^(?:trainer rank|rank|engine|the trainer|the SGLang server)\b[^:]* died|ActorDiedError|The actor died",
        explains=("unknown",),
        retryable=True,
    ),
    Cause(
        "stalled",
        "The job is alive but makes no progress. See what each actor waits for: `ray status` for resources that are "
        "pending, and `py-spy dump --pid PID` or RELAX_FAULTHANDLER_INTERVAL_SEC for stacks.",
        symptoms=r"Watchdog timeout \(|no progress (?:for|in) \d",
        own=r"\bstalled: |has taken over \d|took (?:over|no weights for) [\d.]+ s|was not ready within|down: no answer",
        explains=("native_crash", "unknown"),
    ),
)
