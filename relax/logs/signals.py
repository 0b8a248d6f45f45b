"""Messages that say something about a job, but name no cause."""

# Consequences of a failure elsewhere. They show that the job failed.
CASCADE = r"""
    Actor(?:Died|Unavailable)Error|RayActorError|RayTaskError|RaySystemError|OwnerDiedError|ObjectLostError
    TaskCancelledError|ChildFailedError|ProcessExitedException|ProcessRaisedException|CalledProcessError
    BrokenProcessPool
    The actor died|Exception raised in creation task|Caught \w+ in DataLoader worker|UnserializableException
    Connection (?:closed|reset) by (?:remote )?peer|BrokenPipeError|\bEOFError|RemoteDisconnected|ServerDisconnected
    RemoteProtocolError|httpx\.ReadError|HTTPStatusError|HTTPError: 5\d\d|ClientResponseError: 5\d\d|DistStoreError
    Received sigquit from a child|Engine(?:Dead|Generate)Error|Engine ?core .*(?:failed|died)|WorkerProc .*failed
    (?:Server|engine|scheduler|worker) (?:process )?(?:terminated|exited|died) unexpectedly|scheduler is dead
    Max retries .*reached|failed after \d+ (?:retries|attempts)|Deploying application \S+ failed|DeploymentUnavailable
    assert \w+\.is_alive\(\)|GetTimeoutError|Failed to complete .* after \d+ attempts|failed to get register_center
    ExceptionGroup: |terminate called|Error executing job with overrides|driver shutting down
    DataLoader worker .* exited unexpectedly|CheckpointException ranks:|Error\.__init__\(\) missing \d+ required
"""

# Alarming lines that healthy jobs print.
HARMLESS = r"""
    Ignore import error|metrics exporter agent|Failed to (?:export|publish|report) metrics|event aggregator
    Unable to register cu\w+ factory|Could not (?:load dynamic library|find TensorRT)
    computation placer already registered
    destroy_process_group\(\) was not called|leaked (?:semaphore|shared_memory)|df: .*\.triton|compiler_compat/ld:
    NCCL INFO|errno: 97 - Address family not supported|hostname of the client socket cannot be retrieved
    pip's dependency resolver|KV cache pool is full|OVERFLOW! Rank|Compile with `?TORCH_USE_CUDA_DSA
    could not find the metadata file|dataset_state_dict\S* does not exist
    \b(?:Future|Deprecation)Warning:
    Token indices sequence length is longer|Timeout during comparison|^wandb: (?:Network|ERROR)
    Sending process \d+ closing|No module named .vllm\._version
"""

# Settings, environments and traced commands, which can contain any word.
DUMP = r"""
    ^\s*[\w.-]+ \.{3,} |^\++ \w|^(?:export|env:|declare -x) |^Running entrypoint for job|^(?-i:[A-Z][A-Z0-9_]+)=
    ^(?:server_args=|args[:=] ?|arguments: )?(?:ServerArgs|Namespace)\(|^\s+['"][\w./]+['"]: |^\{'\w+': \{
"""

# The process says that it continues after an error.
SURVIVED = r"""
    \bretry(?:ing)?\b[^=_]|\bretrying$|will (?:be )?(?:retr|restart)|try(?:ing)? (?:again in|another|the next|port)
    \bcontinuing\b|\bignor(?:ed|ing)\b|\bskipp(?:ed|ing)\b|fall(?:ing|s)? ?back|non-?fatal|\bharmless\b|\brecovered\b
    (?:scor|assign|return|sett?)ing .*\b(?:0|zero|default)\b|\brestarting\b|\bdisabling\b|will be disabled|\boptional\b
    ^(?:Left out|Gave the lowest reward to) \d|^Waiting for|not ready yet
    \brequeued\b|(?:failed|unable|could not) (?:to )?import\b|\bfrom scratch\b
"""
# Routine at start-up. Unless such a line also reports an error, a traceback that follows it is another matter.
NOTICE = r"fall(?:ing|s)? ?back|\bdisabling\b|will be disabled|\boptional\b|from scratch|^Waiting for|setting .*default"
GAVE_UP = r"giving up|gave up|no (?:more )?retries|will not be (?:retried|restarted)|retries exhausted|fork: retry"
# A bare `print` with one of these words reports a fault, and does not merely mention something.
ALARMING = r"error|exception|fatal|\bfail|\babort|\b(?:can|could) ?n[o']t\b|unable|no such file|no module|not in struct"
# Python prints these tracebacks, and carries on.
IGNORED = r"Exception ignored (?:in|on|while)|Error in atexit|--- Logging error ---"

# Ray logs these at warning level, although they report a real failure.
RAY_REPORT = r"has been marked dead|worker died or was killed|killed due to memory pressure|Raylet is terminated"

MOVED_ON = r"Application '\S+' is ready|server is fired up|Resized to \d+ |succeeded (?:after|on) (?:attempt|retry|\d)"
FINISHED = r"training (?:is |has )?(?:complete|finished|done)|finished training|Final validation metrics"
# The job's processes wind down, whether or not the training is complete.
SHUTDOWN = r"""
    wandb: (?:Synced \d|Find logs at|Run (?:history|summary):|Waiting for W&B process to finish|You can sync this run)
    \*\*\* SIGTERM received|swanlab: .*Experiment .* has completed
"""

JOB_STARTED = r"Job '\S+' submitted successfully"
JOB_SUCCEEDED = r"Job '\S+' succeeded"
JOB_FAILED = r"""
    Job '\S+' failed|Job entrypoint command failed|relax: error: |srun: error: .*Exited with exit code
    slurmstepd: error: .*CANCELLED
"""
