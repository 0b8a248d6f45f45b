"""Which back ends run, and where."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from relax.config.section import Section

Role = Literal["actor", "rollout", "critic", "reference", "actor_fwd", "genrm", "reward_model", "advantages"]


class PlacementSettings(Section):
    """Back ends and placement"""

    train_backend: Literal["torch", "megatron"] = "torch"
    """The trainer. A command line with GPUs in --resource and no YAML file defaults to megatron."""
    rollout_backend: Literal["torch", "sglang"] = "torch"
    """The engine. A command line with GPUs in --resource and no YAML file defaults to sglang."""
    resource: dict[Role, tuple[PositiveInt, NonNegativeInt]] = {}
    """Replicas and total GPUs of each role, such as {"actor": [1, 8], "rollout": [1, 8]}. Default: automatic."""
    colocate: bool = False
    """The trainer and the engines share their GPUs, and offload in turn."""
    rollout_num_gpus_per_engine: PositiveInt = 1
    """GPUs of one engine: its tensor-parallel size. An engine larger than a node takes a whole number of nodes."""
    gpus_per_node: PositiveInt | None = None
    """GPUs of one node, for an engine that spans several. Default: as many as the cluster's largest node has, which
    `relax check` takes to be 8."""
    gpu_memory_gb: PositiveFloat | None = None
    """The memory of one GPU as it is sold, such as 80. A job that cannot fit is refused. Default: that of this
    machine's GPUs, if it has any."""
    skip_memory_check: bool = False
    """Go on with a job that is estimated not to fit the GPUs' memory."""
    weight_sync: Literal["auto", "shared", "collective", "disk"] = "auto"
    """How weights reach the engines. auto shares memory where it can, and otherwise broadcasts."""
    weight_sync_bucket_mb: PositiveInt = 256
    """Size of one transfer of weights. A larger tensor travels alone."""
    cpu_threads: PositiveInt | None = None
    """Threads of each trainer rank and engine. Default: a node's cores, split among those that work at once."""
    in_process: bool = False
    """Run without Ray: one trainer rank, one engine and your own reward functions, all in this process."""
    ray_address: str | None = None
    """The cluster to join. Default: RAY_ADDRESS; without that, the run starts a private cluster."""
