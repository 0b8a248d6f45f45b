"""A kernel or a process crashes, or hangs."""

from relax.logs.causes.entry import Cause

CRASHES = (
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
            CUDA (?:kernel )?(?:failure|failed with error)|Cuda failure '?\w|CUDA-capable device\(s\) is/are busy
            GPU is lost
            Capture cuda graph failed: .*CUDA|out of resource: shared memory
            an illegal instruction was encountered|ACL stream synchronize failed|HSA_STATUS_ERROR|GPU Hang
        """,
        explains=("unknown",),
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
            Fatal Python error: \w+: |pure virtual method called|malloc_consolidate\(\)
        """,
        symptoms=r"""
            SIGABRT|Fatal Python error|core dumped|Check failed: |(?:exit|return) ?(?:code|status) ?[:=]? ?(?:-6|134)\b
            Worker unexpectedly exits|worker died or was killed|its worker process has died|WorkerCrashedError
            process in the process pool was terminated abruptly
        """,
        own=r"^(?:trainer rank|rank|engine|the trainer|the SGLang server)\b[^:]* died|ActorDiedError|The actor died"
        r"|: The SGLang server died [\w ]+\((?:signal|a rank)",
        explains=("unknown",),
        retryable=True,
    ),
    Cause(
        "stalled",
        "The job stopped making progress. If the line names a rank or an engine, start at the function that it is in. "
        "While the job is alive, `relax stacks JOB` shows what each process waits for and names the odd one out, and "
        "`ray status` shows resources that are pending.",
        symptoms=r"""
            Watchdog timeout \(|no progress (?:for|in) \d
            RPC call to \w+ timed out|Engine iteration timed out|Timeout during (?:rollout|generation)
            RayChannelTimeoutError|Timed out (?:while )?waiting for (?:a )?(?:rollouts?|batch|samples)\b
        """,
        own=r"\bstalled\b|has taken over \d|took over [\d.]+ s|was not ready within|down: no answer",
        waits=r"""
            No available shared memory broadcast block found
        """,
        warnings=r"""
            Server couldn't get a response from detokenizer
        """,
        explains=("native_crash", "unknown"),
    ),
)
