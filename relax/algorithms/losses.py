"""The loss that both trainers minimise."""

from dataclasses import dataclass

import torch

from relax.algorithms.interface import LossInputs
from relax.algorithms.kl import ESTIMATORS
from relax.config.core import AlgorithmSettings

# Beyond this a log-ratio means nothing more, and its exponential would overflow.
MAX_LOG_RATIO = 20.0


def importance_weights(old: torch.Tensor, rollout: torch.Tensor, settings: AlgorithmSettings) -> torch.Tensor:
    """Corrects for tokens that were sampled from other probabilities than the trainer's."""
    ratio = (old - rollout).clamp(max=MAX_LOG_RATIO).exp()
    bounded = ratio.clamp(settings.tis_clip_low, settings.tis_clip)
    return bounded if settings.tis_mode == "truncate" else ratio * (bounded == ratio)


@dataclass(frozen=True)
class PolicyLoss:
    """The clipped policy gradient, with optional importance weights, KL and entropy terms.

    It reads the fields `weights` (each token's share of the update) and `advantages`; `old_log_probs`, unless the
    weights have not changed since the step began; and `rollout_log_probs` and `ref_log_probs` where a term needs them.
    """

    settings: AlgorithmSettings
    kl_scale: float = 1.0

    @property
    def differentiates_entropy(self) -> bool:
        return self.settings.entropy_coef != 0

    def __call__(self, inputs: LossInputs) -> torch.Tensor:
        settings, fields = self.settings, inputs.fields
        old = fields.get("old_log_probs", inputs.log_probs.detach())
        ratio = (inputs.log_probs - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
        advantages = fields["advantages"]
        loss = -torch.minimum(ratio * advantages, ratio.clamp(*settings.clip_range) * advantages)
        if settings.use_tis:
            loss = loss * importance_weights(old, fields["rollout_log_probs"], settings)
        if settings.use_kl_loss:
            kl = ESTIMATORS[settings.kl_loss_type](inputs.log_probs - fields["ref_log_probs"])
            loss = loss + self.kl_scale * settings.kl_loss_coef * kl
        if settings.entropy_coef:
            loss = loss - settings.entropy_coef * inputs.entropy
        return (loss * fields["weights"]).sum()
