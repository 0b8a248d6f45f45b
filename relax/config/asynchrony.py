"""Overlap of rollout and training, and what happens when a part fails."""

from typing import Any, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from relax.config.section import Location, Section


class AsyncSettings(Section):
    """Asynchrony and the long tail"""

    fully_async: bool = False
    """Engines keep generating while the trainer works. Sets --max-staleness to 1 unless it is given."""
    hybrid: bool = False
    """The same as --fully-async: the reference always shares the trainer's devices."""
    max_staleness: NonNegativeInt = 0
    """No trained token is more than this many weight versions old. Above 0, --use-tis is on unless turned off."""
    partial_rollout: bool = False
    """A weight update interrupts unfinished responses, which go on under the new weights. Sets --max-staleness to
    1 unless it is given."""
    mask_offpolicy_in_partial_rollout: bool = False
    """With --partial-rollout, train only on the tokens of the current weights. --max-staleness then stays 0."""
    over_sampling_batch_size: PositiveInt | None = None
    """Prompts to roll out for each --rollout-batch-size that are trained. Those left over wait for a later step."""
    dynamic_sampling_filter_path: Location | None = None
    """Keeps or drops each scored group: `nonzero_std`, or your function(args, samples) by module or file path."""
    max_filtered_groups: PositiveInt | None = None
    """Stop when this many groups in a row are dropped. Default: 20 steps' worth."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_that_follow(cls, values: dict[str, Any]) -> dict[str, Any]:
        trains_old_tokens = values.get("partial_rollout") and not values.get("mask_offpolicy_in_partial_rollout")
        if values.get("fully_async") or values.get("hybrid") or trains_old_tokens:
            values = {"max_staleness": 1} | values
        if str(values.get("max_staleness", 0)) == "0":
            if trains_old_tokens:
                raise ValueError(
                    "--partial-rollout trains on tokens of older weights, so --max-staleness cannot be 0. Raise it, or "
                    "add --mask-offpolicy-in-partial-rollout."
                )
            return values
        return {"use_tis": True, "tis_mode": "taper"} | values if "use_tis" in cls.model_fields else values

    @model_validator(mode="after")
    def _something_is_left_unmasked(self) -> Self:
        if self.mask_offpolicy_in_partial_rollout and not self.partial_rollout:
            raise ValueError("--mask-offpolicy-in-partial-rollout needs --partial-rollout.")
        if self.mask_offpolicy_in_partial_rollout and self.max_staleness:
            raise ValueError(
                "--mask-offpolicy-in-partial-rollout would mask whole steps of an asynchronous run, whose engines "
                "work ahead. Leave it out, or pass --max-staleness 0."
            )
        return self


class FaultSettings(Section):
    """Faults"""

    startup_timeout: PositiveFloat = 1800
    """Seconds to wait for resources to come free, and for a trainer or an engine to load."""
    engine_timeout: PositiveFloat = 120
    """An engine that fails to answer its health check for this many seconds is replaced."""
    stall_timeout: PositiveFloat = 3600
    """Seconds that training on a batch, a save, a weight sync or the wait for a finished group may take."""
    max_restarts: NonNegativeInt = 3
    """How often the run may go back to its last checkpoint after losing a trainer."""
    max_engine_replacements: NonNegativeInt = 3
    """How often each engine may be replaced within one step."""
