"""Experiments on how the engine turned logits into log-probs."""

from collections.abc import Iterator

import numpy as np
import torch

from relax.explain.gap.case import Case, Cause
from relax.explain.gap.reference import chosen
from relax.sample import Floats


@torch.no_grad()
def examine_sampling(case: Case) -> Cause | None:
    logits = torch.cat([case.reference.logits(t, t.targets) for t in case.probe])
    tokens = np.concatenate([t.tokens[t.targets] for t in case.probe])
    recorded = torch.tensor(np.concatenate([t.fields["rollout_log_probs"] for t in case.probe]), device=logits.device)
    ours = case.settings.rollout_temperature

    def by_sequence(values: torch.Tensor) -> list[Floats]:
        return np.split(values.cpu().numpy(), np.cumsum([len(t.targets) for t in case.probe[:-1]], dtype=int))

    fitted = _fit_temperature(logits, tokens, recorded, ours)
    for temperature in dict.fromkeys([1.0, float(f"{fitted:.2g}"), fitted]):
        log_probs = chosen((logits / temperature).log_softmax(-1), tokens)
        if temperature != ours and case.accounts_for_gap("Temperature", f"{temperature:.4g}", by_sequence(log_probs)):
            return _temperature(temperature, ours)

    log_probs = (logits / ours).log_softmax(-1)
    own, probs = chosen(log_probs, tokens), log_probs.exp().sort(descending=True).values
    for top_p, top_k in _truncations(case, probs, (own - recorded).exp()):
        cut = " and ".join([f"top-k {top_k}"] * (top_k > 0) + [f"top-p {top_p:g}"] * (top_p < 1))
        if cut and case.accounts_for_gap("Truncation", cut, by_sequence(own - _kept(probs, top_p, top_k).log())):
            return Cause(
                "truncated_sampling",
                f"The engine's log-probs are renormalised after {cut}. The trainer's are over the whole vocabulary.",
                "Have the engine report log-probs from before the truncation, or sample without it: "
                "--rollout-top-p 1 --rollout-top-k -1.",
                {"top_p": top_p, "top_k": top_k},
            )
    return None


def _temperature(engine: float, trainer: float) -> Cause:
    advice = "Look for what sets or scales the temperature on the engine's side, such as a logit processor."
    if engine == 1:
        advice = (
            "The engine reports log-probs from before the temperature. SGLang does under "
            "SGLANG_RETURN_ORIGINAL_LOGPROB: start the server without it, or train with --rollout-temperature 1."
        )
    summary = f"The engine's log-probs are those of temperature {engine:.4g}, and the trainer scores at {trainer:g}."
    return Cause("temperature", summary, advice, {"engine_temperature": engine, "trainer_temperature": trainer})


def _fit_temperature(logits: torch.Tensor, tokens: np.ndarray, recorded: torch.Tensor, start: float) -> float:
    """Least squares, by Gauss-Newton steps on its inverse."""
    inverse = 1 / start
    for _ in range(12):
        log_probs = (logits * inverse).log_softmax(-1)
        slope = chosen(logits, tokens) - (log_probs.exp() * logits).sum(-1)
        step = (slope @ (recorded - chosen(log_probs, tokens)) / (slope @ slope)).nan_to_num(0.0)
        inverse += float(step.clamp(-inverse / 2, inverse))
    return 1 / inverse


def _truncations(case: Case, probs: torch.Tensor, mass: torch.Tensor) -> Iterator[tuple[float, int]]:
    """The run's own, and those that the record suggests. `mass` is what each token's log-prob was divided by."""
    yield case.settings.rollout_top_p, case.settings.rollout_top_k
    if len(cut := (mass < 0.999).nonzero()[:, 0]):
        counts = (probs[cut].cumsum(-1) - mass[cut, None]).abs().argmin(-1) + 1
        yield 1.0, int(counts.median())
        least = int(100 * float(mass.min()) + 0.01)
        yield from ((percent / 100, -1) for percent in dict.fromkeys([least, least - least % 5]) if percent)


def _kept(probs: torch.Tensor, top_p: float, top_k: int) -> torch.Tensor:
    """The mass that top-k and then top-p leave of probabilities in descending order."""
    probs = probs[:, :top_k] if top_k > 0 else probs
    shares = probs / probs.sum(-1, keepdim=True)
    return (probs * (shares.cumsum(-1) - shares < top_p)).sum(-1) if top_p < 1 else probs.sum(-1)
