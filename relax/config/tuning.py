"""How a trainer fits a model in memory, and how a trainer is profiled."""

from typing import Annotated, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from relax.config.section import Section, Words


class TuningSettings(Section):
    """LoRA, memory and profiling"""

    lora_rank: NonNegativeInt = 0
    """Train a LoRA adapter of this rank instead of the model. It needs the lora extra."""
    lora_alpha: PositiveFloat | None = None
    """The adapter is scaled by this over its rank. Default: twice the rank."""
    lora_target_modules: Annotated[list[str], Words] = []
    """The linear layers that get an adapter, such as q_proj v_proj. Default: all in the language model's blocks."""
    fsdp_reshard_after_forward: bool = True
    """On several torch ranks, gather a layer again for the backward pass (ZeRO 3) instead of keeping it (ZeRO 2)."""
    fsdp_cpu_offload: bool = False
    """On several torch ranks, keep the weights' shards, their gradients and Adam in host memory."""
    activation_offload: bool = False
    """The torch trainer keeps activations in host memory until the backward pass."""
    optimizer_in_backward: bool = False
    """The torch trainer updates each weight as its gradient arrives, and never holds them all. It needs --clip-grad 0,
    and an update that fits in one pass."""
    profile_step_start: PositiveInt | None = None
    """Write a Chrome trace of each trainer rank to RUN/profile, for each step from this one."""
    profile_step_end: PositiveInt | None = None
    """The last step that is traced. Default: --profile-step-start."""

    @property
    def lora_scale(self) -> float:
        return (self.lora_alpha or 2 * self.lora_rank) / self.lora_rank

    def profiles(self, step: int) -> bool:
        start = self.profile_step_start
        return start is not None and start <= step <= (self.profile_step_end or start)

    @model_validator(mode="after")
    def _each_has_what_it_needs(self) -> Self:
        if self.profile_step_end and not self.profiles(self.profile_step_end):
            raise ValueError("--profile-step-end needs a --profile-step-start that is not after it.")
        if (self.lora_alpha or self.lora_target_modules) and not self.lora_rank:
            raise ValueError("--lora-alpha and --lora-target-modules need --lora-rank.")
        return self
