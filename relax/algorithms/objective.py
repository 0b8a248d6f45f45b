"""The loss that both trainers minimise, put together from an algorithm's parts."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from relax.algorithms import parts
from relax.algorithms.interface import LossInputs
from relax.algorithms.losses import ratio_of
from relax.config.settings import Settings
from relax.errors import RelaxError

Keys = dict[str, torch.Tensor]


def importance_weights(keys: Keys, settings: Settings) -> torch.Tensor:
    """Truncated importance sampling: clip(exp(old_log_probs - rollout_log_probs)), or under `mask`, 0 out of bounds.

    It corrects for the gap between the engine's probabilities and the trainer's. `taper` has separate bounds for the
    two signs of the advantage, as in Le Roux et al., "Tapered Off-Policy REINFORCE": the weight is at least 1 for a
    positive advantage, and at most 1 otherwise.
    """
    ratio = ratio_of(keys["old_log_probs"] - keys["rollout_log_probs"])
    bounded = ratio.clamp(settings.tis_clip_low, settings.tis_clip)
    if settings.tis_mode == "taper" and "advantages" in keys:
        return torch.where(keys["advantages"] > 0, bounded.clamp(min=1), bounded.clamp(max=1))
    return ratio * (bounded == ratio) if settings.tis_mode == "mask" else bounded


class _Config(dict[str, Any]):
    """verl's losses read their `config` both by attribute and with `get`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"config has no {name!r}. Give it in --algorithm-args")
        return self[name]


@dataclass(frozen=True)
class Objective:
    """sum(weights * (importance weight * policy loss + kl_coef * KL + entropy_coef * entropy loss)).

    All terms but the policy loss are optional, and an expert's row gets the SFT loss instead. `weights` is each token's
    share of the update. `old_log_probs` may be left out if the model has not changed since the step began.
    """

    settings: Settings
    kl_scale: float = 1.0

    @property
    def differentiates_entropy(self) -> bool:
        read = parts.keys_read(parts.part(self.settings, "policy_loss"), self.settings)
        return self.settings.entropy_coef != 0 or "entropy" in read.values()

    def __call__(self, inputs: LossInputs) -> torch.Tensor:
        return (functools.reduce(torch.add, self.terms(inputs).values()) * inputs.fields["weights"]).sum()

    def terms(self, inputs: LossInputs) -> Keys:
        """Each term's value for each token, before `weights`."""
        settings, outputs = self.settings, inputs.log_probs
        sequence = torch.repeat_interleave(torch.tensor(inputs.lengths)).to(outputs.device)
        keys = {"log_probs": outputs, "outputs": outputs, "old_log_probs": outputs.detach()}
        keys |= {"entropy": inputs.entropy, "sequence": sequence} | inputs.fields
        if settings.use_rollout_logprobs:
            keys["old_log_probs"] = keys["rollout_log_probs"]
        terms = {"policy_loss": self._term("policy_loss", keys, inputs)}
        if settings.use_tis:
            terms["policy_loss"] = terms["policy_loss"] * importance_weights(keys, settings)
        if settings.use_kl_loss:
            kl = parts.part(settings, "kl_loss_type")(outputs - keys["ref_log_probs"])
            terms["kl_loss"] = self.kl_scale * settings.kl_loss_coef * kl
        if settings.entropy_coef:
            terms["entropy_loss"] = settings.entropy_coef * self._term("entropy_loss", keys, inputs)
        if "expert" in keys:
            terms = {name: torch.where(keys["expert"] > 0, 0, term) for name, term in terms.items()}
            terms["expert_loss"] = torch.where(keys["expert"] > 0, -outputs, 0)
        return terms

    def _term(self, kind: str, keys: Keys, inputs: LossInputs) -> torch.Tensor:
        function = parts.part(self.settings, kind)
        if "mask" in parts.keys_read(function, self.settings).values():
            return self._padded(function, keys, inputs)
        loss = parts.call(function, self.settings, keys)
        if not torch.is_tensor(loss) or loss.shape != inputs.log_probs.shape:
            found = f"shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise RelaxError(
                f"the loss {function.__name__} must return one value for each of the {len(inputs.log_probs)} tokens, "
                f"but gave {found}. Relax does the averaging, so that it does not depend on how a batch is split."
            )
        return loss

    def _padded(self, function: Callable[..., Any], keys: Keys, inputs: LossInputs) -> torch.Tensor:
        """Calls a loss that is written for padded batches. It gets one sample, or one bound group, at a time, so that
        its averages do not depend on how the batch is split."""
        settings, lengths = self.settings, inputs.lengths
        rows = {
            key: values.split(lengths) for key, values in (keys | {"mask": torch.ones_like(keys["weights"])}).items()
        }
        low, high = settings.eps_clip, settings.eps_clip_high or settings.eps_clip
        config = _Config(clip_ratio=low, clip_ratio_low=low, clip_ratio_high=high, global_batch_info={})
        config.update(settings.algorithm_args)
        starts = [place for place in range(len(lengths)) if not (inputs.bound and inputs.bound[place])]
        losses = []
        for start, stop in zip(starts, [*starts[1:], len(lengths)], strict=True):
            padded = {key: pad_sequence(list(values[start:stop]), batch_first=True) for key, values in rows.items()}
            result = parts.call(function, settings, padded | {"config": config})
            loss = result[0] if isinstance(result, tuple) else result
            losses.append(loss.broadcast_to(padded["mask"].shape)[padded["mask"] > 0])
        return torch.cat(losses)
