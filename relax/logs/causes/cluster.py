"""Failures of the installed software and the network."""

from relax.logs.causes.entry import NOT_USERS, Cause

CLUSTER = (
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
            Error building extension|ninja: build stopped|Ninja build failed|Unsupported gpu architecture|nvcc fatal
            only supports (?:Ampere|GPUs with)|only supported on GPUs with compute|requires? (?:a )?compute capability
            '_OpNamespace' .* has no attribute|No such operator \w+::
            Model architectures \S+ (?:are not supported|failed to be)
            has no SGLang implementation|data did not match any variant of untagged enum
            Tokenizer class \w+ does not exist
            Feature type '\w+' not found|PTX .*(?:unsupported|version)|forward compatibility was attempted
            Failed to initialize NVML
            TensorDict does not support membership checks|does not support numpy \d
            A module that was compiled using NumPy 1
            No matching distribution found|ResolutionImpossible|is not supported on (?:this GPU|sm_?\d)
            Unknown CUDA arch
            `?rope_scaling`? must be a dictionary with|Unknown RoPE scaling type
            unsupported (?:GNU|Microsoft Visual Studio) version
            not compiled with CUDA enabled|No available kernel\. Aborting|PyTorch was buil[dt] without
        """,
        guesses=rf"""
            unexpected keyword argument[^@]* @ [^@]*-packages/(?:torch|transformers|vllm|sglang|megatron|deepspeed|peft)
            (?:ServerArgs|EngineArgs|SamplingParams|TransformerConfig)\S* got an unexpected keyword argument
            module '(?:torch|transformers|ray|vllm|sglang|numpy|triton|megatron|deepspeed|pyarrow)\S*' has no attribute
            ^TypeError[^@]*(?:(?:keyword|positional) argument|multiple values for|abstract method)[^@]* {NOT_USERS}
            ^AttributeError: (?:module|type object|partially initialized) [^@]* {NOT_USERS}
            ^AttributeError: '\w*(?:Config|(?:Tokenizer|Processor|LLM)\w*|Cache|Args|Attention)' [^@]* {NOT_USERS}
            on the same device[^@]* @ library [^@]*/(?:deepspeed|transformers|peft|accelerate)/
            still have inflight params|Cannot partition a param in flight|^AssertionError[^@]*'ds_numel'
            ^KeyError: '(?:qwen|llama|gemma|glm|deepseek|mistral)\w*' @
            ^Exception: Request failed: 404[^@]* @ framework
            ^KeyError: [^@]*For(?:CausalLM|ConditionalGeneration)'[^@]* {NOT_USERS}
            no current event loop in thread 'MainThread'[^@]* @ [^@]*uvloop
        """,
        keywords=r"\bversions?\b|\bupgrade\b|[a-z] ?>= ?\d+\.\d+\.\d",
        own=r"cannot use it with this driver|but Relax needs \d|needs a newer Relax|this version of Relax reads",
        fallback=r"""
            ^(?:Attribute|Type|Name)Error[^@]* @ library|INTERNAL ASSERT FAILED
            ^(?:triton|torch\._(?:dynamo|inductor))\.
            ^ValueError: (?:too many|not enough) values to unpack[^@]* @ (?:framework|library)
        """,
        often_benign=True,
    ),
    Cause(
        "nccl_timeout",
        "A collective operation timed out, and no rank reported why. One rank is slow or stuck, or the ranks make "
        "different calls, as when their numbers of micro-batches differ. While it hangs, `relax stacks JOB` names the "
        "rank whose stack differs from the others'. If the ranks only waited for a long rollout or save, raise "
        "--distributed-timeout-minutes.",
        symptoms=r"""
            Watchdog caught collective operation timeout|ran for \d+ milliseconds before timing out
            watchdog got stuck|Timeout at NCCL work|collective timeout
            NCCL (?:operation |collective )?(?:timeout|timed out)
            Timed out waiting \d+ms for (?:send|recv) operation|failed to pass monitoredBarrier
            Heartbeat monitor timed out
            Timed out initializing process group in store based barrier|retrieving ncclUniqueId .*wait timeout
            wait timeout after \d+ms, keys
            Observed flight recorder dump signal|Received a dump signal|DeepEP (?:error: CPU recv )?timeout
            HCCL.*time ?out
            wait for key.*timed out|Rank \d+ successfully reached monitoredBarrier, but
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
            mlx5: .*got completion with error|Error while (?:creating|attaching to) shared memory segment
            nvshmem.*(?:init|setup) failed
            Detected mismatch between collectives|op\.preamble\.length <= op\.nbytes
            NCCL (?:internal|unhandled \w+) error
            peer access is not supported between|HCCL function error
        """,
        symptoms=r"NCCL error|ncclRemoteError|NCCL communicator (?:was aborted|encountered error)",
        warnings=r"NCCL WARN",
        keywords=r"\bNCCL\b",
        explains=("native_crash", "unknown"),
        retryable=True,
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
            ReadTimeout|Read timed out|API(?:Connection|Timeout)Error|RateLimitError|Too Many Requests
            CERTIFICATE_VERIFY_FAILED
            Bad Gateway|Gateway Time-?out|Request failed with status code 50[234]|No available (?:workers|servers?)\b
            failed to connect to all addresses|server can't be reached|Service Unavailable|socket\.timeout
            Run initialization has timed out
            Servers? (?:\S+ )?(?:failed to|did not) (?:start|become (?:ready|healthy)) (?:with)?in|SSLError
            gloo/transport/tcp/device\.cc
            PoolTimeout|keepalive watchdog timeout|ObjectFetchTimedOutError
        """,
        own=r"no Ray .*answers at|could not join the Ray cluster|^the judge is down: its server",
        guesses=r"""
            ^\S*TimeoutError[^@]* @ [^@]*/(?:aiohttp|httpx|httpcore|urllib3)/
        """,
        explains=("unknown",),
        retryable=True,
    ),
)
