"""Flags of Megatron run scripts that choose nothing here.

Some only tune kernels or communication, and are accepted with any value. The others would change the result, and are
accepted only with the value that turns them off.
"""

from typing import Any

from pydantic import PositiveInt, ValidationInfo, field_validator

from relax.config.section import Section, flag

_DROPOUT = "dropout makes the trainer's log-probs differ from the engine's"
_ROUTER_LOSS = "the router has no loss of its own here"
_WHY_ONLY_ZERO = {
    "attention_dropout": _DROPOUT,
    "hidden_dropout": _DROPOUT,
    "moe_aux_loss_coeff": _ROUTER_LOSS,
    "moe_z_loss_coeff": _ROUTER_LOSS,
    "moe_router_bias_update_rate": "the supported routers have no bias",
}


class FixedMegatronSettings(Section):
    """Megatron flags that are accepted and change nothing"""

    attention_dropout: float = 0.0
    """Must be 0."""
    hidden_dropout: float = 0.0
    """Must be 0."""
    moe_aux_loss_coeff: float = 0.0
    """Must be 0."""
    moe_z_loss_coeff: float = 0.0
    """Must be 0."""
    moe_router_bias_update_rate: float = 0.0
    """Must be 0."""
    moe_router_load_balancing_type: str = "none"
    """none, or an auxiliary loss, whose weight is 0."""
    moe_token_drop_policy: str | None = None
    """No token is ever dropped."""
    bf16: bool = False
    """The default on a GPU; see --dtype."""
    accumulate_allreduce_grads_in_fp32: bool = False
    """Always on."""
    attention_softmax_in_fp32: bool = False
    """Always on."""
    use_distributed_optimizer: bool = False
    """Always on."""
    use_precision_aware_optimizer: bool = False
    """Master weights and Adam's moments are always fp32."""
    overlap_cpu_optimizer_d2h_h2d: bool = False
    """Offloaded moments are always copied one tensor at a time."""
    overlap_grad_reduce: bool = False
    """Gradients are reduced once an update, after its last pass."""
    overlap_param_gather: bool = False
    """Weights are gathered once an update."""
    use_flash_attn: bool = False
    """See --attention-backend."""
    no_gradient_accumulation_fusion: bool = False
    """That fusion is never used."""
    no_masked_softmax_fusion: bool = False
    """That fusion is never used."""
    no_persist_layer_norm: bool = False
    """That kernel is never used."""
    make_vocab_size_divisible_by: PositiveInt | None = None
    """The vocabulary is padded as the layout needs, and the padding takes no probability."""
    seq_length: PositiveInt | None = None
    """Sequences are packed, at their own lengths."""

    @field_validator(*_WHY_ONLY_ZERO)
    @classmethod
    def _is_zero(cls, value: float, info: ValidationInfo) -> float:
        name = str(info.field_name)
        if value:
            raise ValueError(f"{flag(name)} {value:g} is not supported: {_WHY_ONLY_ZERO[name]}. Set it to 0.")
        return value

    @field_validator("moe_router_load_balancing_type", mode="before")
    @classmethod
    def _leaves_routing_alone(cls, value: Any) -> Any:
        if value not in (None, "none", "aux_loss", "seq_aux_loss", "global_aux_loss"):
            raise ValueError(
                f"--moe-router-load-balancing-type {value} is not supported: the trainer must route tokens as the "
                "engine does. Set it to none."
            )
        return value or "none"
