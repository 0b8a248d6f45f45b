"""How the Megatron trainer spreads the model over its ranks, and what it trades for memory."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from relax.config.megatron_shape import ShapeSettings
from relax.config.section import Words

Recomputable = Literal["core_attn", "layernorm", "mlp", "moe", "moe_act"]


class MegatronSettings(ShapeSettings):
    """Megatron"""

    tensor_model_parallel_size: PositiveInt = 1
    """Ranks that split each matrix (TP). The ranks that no kind of parallelism takes are data parallel."""
    sequence_parallel: bool = False
    """Split the norms and the residual stream over the TP ranks too. Always on for a model with experts."""
    pipeline_model_parallel_size: PositiveInt = 1
    """Stages that split the layers (PP)."""
    decoder_first_pipeline_num_layers: PositiveInt | None = None
    """Layers of the first stage. Default: an equal share."""
    decoder_last_pipeline_num_layers: PositiveInt | None = None
    """Layers of the last stage. Default: an equal share."""
    context_parallel_size: PositiveInt = 1
    """Ranks that split each sequence (CP). A pass holds this many times --max-tokens-per-gpu."""
    expert_model_parallel_size: PositiveInt = 1
    """Ranks that split the experts (EP)."""
    expert_tensor_parallel_size: PositiveInt | None = None
    """Ranks that split each expert's matrices. Default: --tensor-model-parallel-size, or 1 if they have biases."""
    recompute_granularity: Literal["full", "selective"] | None = None
    """Recompute whole layers, or only --recompute-modules, in the backward pass. Default: nothing."""
    activation_checkpointing: bool = False
    """The same as --recompute-granularity full, which the torch trainer follows too."""
    recompute_activations: bool = False
    """The same as --recompute-granularity selective."""
    recompute_method: Literal["uniform", "block"] = "uniform"
    """Under full: every layer, in runs of --recompute-num-layers, or only that many layers of each stage."""
    recompute_num_layers: PositiveInt = 1
    """See --recompute-method."""
    recompute_modules: Annotated[list[Recomputable], Words] = Field(default=["core_attn"])
    """What selective recomputes."""
    optimizer_cpu_offload: bool = False
    """Keep Adam's moments in host memory. It saves 8 bytes of GPU memory for each weight that a rank updates."""
    transformer_impl: Literal["auto", "transformer_engine", "local"] = "auto"
    """Whose layers to use. auto takes Transformer Engine's where it is installed. The CPU always uses local."""
    attention_backend: Literal["auto", "flash", "fused", "unfused"] = "auto"
    """Transformer Engine's attention kernel."""
    no_rope_fusion: bool = False
    """Do without Transformer Engine's rotary kernel."""
    moe_grouped_gemm: bool = False
    """Multiply all of a rank's experts in one kernel, under Transformer Engine."""
    moe_permute_fusion: bool = False
    """Sort tokens by expert in one kernel, under Transformer Engine."""
    moe_router_dtype: Literal["fp32", "fp64"] | None = None
    """The dtype of the router's scores. Default: fp32 for a sigmoid router, and otherwise --dtype."""
    moe_token_dispatcher_type: Literal["alltoall", "allgather", "flex"] = "alltoall"
    """How tokens reach their experts. flex uses DeepEP where it is installed; all else is done by all-to-all."""
    moe_enable_deepep: bool = False
    """The same as --moe-token-dispatcher-type flex."""
    distributed_timeout_minutes: PositiveInt = 30
    """How long a rank waits for its peers in one collective."""

    @property
    def expert_tensor_ranks(self) -> int:
        return self.expert_tensor_parallel_size or self.tensor_model_parallel_size

    @property
    def model_parallel_ranks(self) -> int:
        """The fewest ranks that the layout takes. Attention and the experts each tile the ranks of a stage."""
        attention = self.tensor_model_parallel_size * self.context_parallel_size
        experts = self.expert_tensor_ranks * self.expert_model_parallel_size
        return math.lcm(attention, experts) * self.pipeline_model_parallel_size

    @property
    def recompute(self) -> Literal["full", "selective"] | None:
        if self.activation_checkpointing:
            return "full"
        return self.recompute_granularity or ("selective" if self.recompute_activations else None)

    @model_validator(mode="after")
    def _uneven_stages_need_a_pipeline(self) -> Self:
        uneven = self.decoder_first_pipeline_num_layers or self.decoder_last_pipeline_num_layers
        if uneven and self.pipeline_model_parallel_size == 1:
            raise ValueError(
                "--decoder-first-pipeline-num-layers and --decoder-last-pipeline-num-layers need "
                "--pipeline-model-parallel-size 2 or more."
            )
        return self
