"""Experiments on the experts that tokens were sent to."""

from dataclasses import replace

import numpy as np

from relax.explain.gap.case import LEAST_GAIN, Case, Cause
from relax.explain.gap.rounding import Gap, Rounding


def examine_recorded_experts(case: Case) -> Cause | None:
    if all(t.routed_experts is None for t in case.probe):
        return None
    log_probs = case.reference.log_probs([replace(t, routed_experts=None) for t in case.probe])
    if not case.accounts_for_gap("Routing", "the model's own choice of experts", log_probs):
        return None
    return Cause(
        "expert_routing",
        "The trainer replays other experts than the engine used: the engine's log-probs are those of the model's own "
        "choice, and not of the recorded one.",
        "Check that row i of a sample's routed_experts belongs to token i, and that the engine's MoE kernel records "
        "its choice. Until then, turn --use-rollout-routing-replay off.",
        {"replayed": True},
    )


def examine_rerouting(case: Case, recorded: Gap) -> Cause | None:
    """For a gap of the size of rounding. It is routing if rounding with the same experts is far too small for it."""
    rounding = case.rounding
    if not rounding.rerouted:
        return None
    same, share = Rounding(case.dtype, rounding.with_same_experts), float(np.concatenate(rounding.rerouted).mean())
    case.notes.append(
        (
            "Experts",
            f"Rounding sends {share:.1%} of the tokens to other experts. With the same ones it is {same.expected}",
        )
    )
    if min(recorded.mean, rounding.expected.mean) <= LEAST_GAIN * same.expected.mean:
        return None
    return Cause(
        "expert_routing",
        f"The gap comes from expert routing: rounding to {case.dtype} sends {share:.1%} of the tokens to other "
        f"experts, which gives a gap of this size. With the same experts it is "
        f"{rounding.expected.mean / same.expected.mean:.0f} times smaller.",
        "--use-rollout-routing-replay makes the trainer use the experts that the engine chose.",
        {"replayed": False, "rerouted_share": share, "rounding_with_same_experts": same.expected._asdict()},
    )
