"""The built-in losses. Each one's parameters name the batch keys that it reads, and it returns one loss per token.

In the formulas, A is the advantage, and ratio = exp(log_probs - old_log_probs).

A sequence-level loss is repeated on each of the sequence's tokens. The losses use only tensor methods, so that the
controller can look them up without importing torch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from relax.config.settings import Settings

# Log-ratios are clamped to this, since a larger one adds no information and its exponential could overflow.
MAX_LOG_RATIO = 20.0


def sequence_sums(values: Tensor, sequence: Tensor) -> Tensor:
    """One sum for each sequence. Indexing it with `sequence` puts each back on its tokens."""
    return values.new_zeros(int(sequence[-1]) + 1).index_add(0, sequence, values)


def ratio_of(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _surrogate(log_ratio: Tensor, advantages: Tensor, settings: Settings) -> Tensor:
    ratio = ratio_of(log_ratio)
    gain = (ratio * advantages).minimum(ratio.clamp(*settings.clip_range) * advantages)
    if settings.eps_clip_c:
        gain = gain.where(advantages >= 0, gain.maximum(settings.eps_clip_c * advantages))
    return -gain


def clipped(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, settings: Settings) -> Tensor:
    """PPO and GRPO: -min(ratio * A, clip(ratio, 1 - eps_low, 1 + eps_high) * A)."""
    return _surrogate(log_probs - old_log_probs, advantages, settings)


def sequence_clipped(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, sequence: Tensor, settings: Settings
) -> Tensor:
    """The clipped loss with the whole response as one action: its ratio is exp(sum of the tokens' log-ratios)."""
    return _surrogate(sequence_sums(log_probs - old_log_probs, sequence)[sequence], advantages, settings)


def gspo(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, sequence: Tensor, settings: Settings) -> Tensor:
    """The clipped loss with one ratio per sequence: exp(mean of the tokens' log-ratios)."""
    means = sequence_sums(log_probs - old_log_probs, sequence) / sequence.bincount()
    return _surrogate(means[sequence], advantages, settings)


def cispo(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, settings: Settings) -> Tensor:
    """-stop_gradient(clip(ratio)) * A * log_probs. Only the weight is clipped, so every token keeps a gradient."""
    return -ratio_of(log_probs - old_log_probs).clamp(*settings.clip_range).detach() * advantages * log_probs


def sapo(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, settings: Settings) -> Tensor:
    """-4 / tau * sigmoid(tau * (ratio - 1)) * A, where tau depends on the sign of A."""
    tau = advantages.new_tensor(settings.sapo_tau_pos).where(advantages > 0, settings.sapo_tau_neg)
    return -(tau * (ratio_of(log_probs - old_log_probs) - 1)).sigmoid() * 4 / tau * advantages


def opmd(log_probs: Tensor, advantages: Tensor, settings: Settings) -> Tensor:
    """-A * log_probs / (1 + tau)."""
    return -advantages * log_probs / (1 + settings.opmd_tau)


def sft(log_probs: Tensor) -> Tensor:
    """The negative log-likelihood: -log_probs."""
    return -log_probs


def pair_margins(values: Tensor, sequence: Tensor) -> Tensor:
    """The sum over a pair's chosen sequence, which comes first, minus the sum over its rejected one."""
    sums = sequence_sums(values, sequence)
    return sums[::2] - sums[1::2]


def _bradley_terry(margins: Tensor, smoothing: float) -> Tensor:
    """-(1 - smoothing) * log sigmoid(margin) - smoothing * log sigmoid(-margin)."""
    return margins.new_zeros(()).logaddexp(-margins) + smoothing * margins


def dpo(log_probs: Tensor, ref_log_probs: Tensor, sequence: Tensor, settings: Settings) -> Tensor:
    """-log sigmoid(beta * margin), where margin is the chosen minus the rejected sum of log_probs - ref_log_probs."""
    margins = settings.dpo_beta * pair_margins(log_probs - ref_log_probs, sequence)
    return _bradley_terry(margins, settings.label_smoothing)[sequence // 2]


def rso(log_probs: Tensor, ref_log_probs: Tensor, sequence: Tensor, settings: Settings) -> Tensor:
    """The hinge loss max(0, 1 - beta * margin), with DPO's margin."""
    return (1 - settings.dpo_beta * pair_margins(log_probs - ref_log_probs, sequence)).relu()[sequence // 2]


def pairwise(outputs: Tensor, sequence: Tensor, settings: Settings) -> Tensor:
    """A reward model's loss on pairs: -log sigmoid(chosen score - rejected score)."""
    return _bradley_terry(pair_margins(outputs, sequence), settings.label_smoothing)[sequence // 2]


def scored(outputs: Tensor, scores: Tensor) -> Tensor:
    """A reward model's regression loss: (outputs - scores)^2."""
    return (outputs - scores).square()


def value(outputs: Tensor, values: Tensor, returns: Tensor, settings: Settings) -> Tensor:
    """The critic's loss: max((outputs - returns)^2, (clipped - returns)^2) / 2.

    `values` are its outputs at the start of the step, and `clipped` is `outputs` kept within --value-clip of them.
    """
    clipped_values = values + (outputs - values).clamp(-settings.value_clip, settings.value_clip)
    return (outputs - returns).square().maximum((clipped_values - returns).square()) / 2


def bonus(entropy: Tensor) -> Tensor:
    """The entropy bonus: -entropy."""
    return -entropy


PROPORTIONAL_TO_ADVANTAGE = (clipped, sequence_clipped, gspo, cispo, sapo, opmd)
OF_PAIRS = (dpo, rso, pairwise)
POLICY_LOSSES: dict[str, Callable[..., Tensor]] = {
    function.__name__: function for function in (*PROPORTIONAL_TO_ADVANTAGE, *OF_PAIRS, sft, scored, value)
}
ENTROPY_LOSSES: dict[str, Callable[..., Tensor]] = {"bonus": bonus}
