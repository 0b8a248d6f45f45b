"""Megatron flags that would change the result. Each is accepted only with the value that turns it off."""

from typing import Any

from pydantic import ValidationInfo, field_validator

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
    """Megatron flags that must be off"""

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
