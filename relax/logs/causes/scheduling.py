"""Failures of Ray: starting it, and placing a job on its nodes."""

from relax.logs.causes.entry import Cause

SCHEDULING = (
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
            Failed to (?:download|install) .*runtime.env|Failed to download runtime_env file package
            Failed to create (?:a )?(?:virtualenv|conda env)|Request Entity Too Large.*packages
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
        "ray_start_failed",
        "Ray itself did not come up. Under Slurm or in a container it counts all of the machine's CPUs, and starts "
        "too many workers: give it the number that was granted, as in ray.init(num_cpus=N). Otherwise read raylet.err, "
        "gcs_server.err and dashboard_agent.log in the session's logs, and keep Ray's temporary folder local.",
        symptoms=r"""
            (?:Failed|Unable) to register worker.* (?:to|with) Raylet|node timed out during startup
            waiting for node to start ?up|node has not been updated within|Ray processes failed to start
            Failed to start (?:the )?(?:GCS|raylet|Ray\b)|raylet may not have started|Timed out waiting for node info
            raylet exited immediately|Timed out waiting for file \S*(?:_port|session_)|No available agent to submit job
            Could not connect to socket \S*(?:raylet|plasma)|Session name \S+ does not match persisted
            object store (?:memory )?size.* (?:is greater than|exceeds /dev/shm)|cap object store memory usage at
            Ray subprocesses exited unexpectedly|No node info found|Can't find a `?node_ip_address\.json
            Failed to get the system config from raylet|Unable to (?:get|find) (?:the )?node info
            runtime env agent timed out|Raylet could not connect to Runtime Env Agent|raylet fate shares with the agent
            Failed to get cluster ID from GCS server|GCS (?:server )?(?:failed|did not) (?:to )?start
            Timed out waiting for GCS to start
            Failed to connect to socket at address:? ?\S*(?:raylet|plasma)
            Timed out while waiting for (?:the )?(?:raylet|node)
        """,
        waits=r"processes that the driver needs to connect to have not registered",
        warnings=r"Failed to start the dashboard|have not registered within the timeout",
        guesses=r"^[^@]* @ [^@]*ray/(?:_private/)?(?:node|services)\.py",
        own=r"""
            (?:Ray|the cluster) (?:did not|could not|failed to) (?:start|come up)
            ^the cluster did not form in
        """,
        explains=("native_crash", "node_lost", "unreachable_address", "unknown"),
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
            World size \(\d+\) is larger than the number of available|cluster does not have enough
            only \d+ (?:GPU|node)s? .*available
            Insufficient (?:nvidia\.com/gpu|cpu|memory)\b|ProcessGroupNCCL is only supported with GPUs
            Unable to allocate resources: |Requested node configuration is not available|tasks? with infeasible resource
            No HIP GPUs are available|Failed to infer device type|CUDA device but torch\.cuda\.is_available\(\) is False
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
)
