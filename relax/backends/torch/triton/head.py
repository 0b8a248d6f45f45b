"""Log-probs and entropy from the last hidden states. The logits of a pass are never held whole."""

from typing import Any

import torch
import triton
import triton.language as tl

from relax.backends.torch.triton import products
from relax.backends.torch.triton.tiles import load_float

MOST_COLUMNS = 4096


def vocabulary_tile(size: int) -> dict[str, int]:
    columns = min(triton.next_power_of_2(size), MOST_COLUMNS)
    return {"VOCABULARY": size, "COLUMNS": columns, "num_warps": 8}


@triton.jit
def _summarize(
    logits: tl.tensor, temperatures: tl.tensor, summaries: tl.tensor, VOCABULARY: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    sharpness, peak = 1 / tl.load(temperatures + row), tl.full([], -1e20, tl.float32)
    totals, moments = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32)
    for start in range(0, VOCABULARY, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        x = tl.load(logits + row * VOCABULARY + column, column < VOCABULARY, other=-float("inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(x))
        shift, scaled = (peak - new_peak) * sharpness, (x - new_peak) * sharpness
        fade, weights = tl.exp(shift), tl.exp(scaled)
        moments = (moments + shift * totals) * fade + weights * tl.where(weights > 0, scaled, 0)
        peak, totals = new_peak, totals * fade + weights
    total = tl.sum(totals)
    tl.store(summaries + 3 * row, peak)
    tl.store(summaries + 3 * row + 1, tl.log(total))
    tl.store(summaries + 3 * row + 2, tl.log(total) - tl.sum(moments) / total)


def summarize(logits: torch.Tensor, temperatures: torch.Tensor) -> torch.Tensor:
    """For each row: its largest logit, the logarithm of its softmax's total relative to that, and its entropy."""
    summaries = logits.new_empty(len(logits), 3, dtype=torch.float32)
    _summarize[(len(logits),)](logits, temperatures, summaries, **vocabulary_tile(logits.shape[1]))
    return summaries


def log_probs_of(
    tokens: torch.Tensor, logits: torch.Tensor, temperatures: torch.Tensor, summaries: torch.Tensor
) -> torch.Tensor:
    return (logits.gather(1, tokens[:, None])[:, 0].float() - summaries[:, 0]) / temperatures - summaries[:, 1]


@triton.jit
def _logit_gradients(
    logits: tl.tensor,
    tokens: tl.tensor,
    summaries: tl.tensor,
    grad_log_probs: tl.tensor,
    grad_entropy: tl.tensor,
    sharpness: tl.tensor,
    VOCABULARY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Overwrites the logits."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    at, summary = logits + row * VOCABULARY + column, summaries + 3 * row
    log_probs = (load_float(at, column < VOCABULARY) - tl.load(summary)) * sharpness - tl.load(summary + 1)
    probs = tl.exp(tl.minimum(log_probs, 0))
    gradient = tl.load(grad_log_probs + row) * ((column == tl.load(tokens + row)).to(tl.float32) - probs)
    gradient -= tl.load(grad_entropy + row) * probs * (log_probs + tl.load(summary + 2))
    tl.store(at, gradient * sharpness, column < VOCABULARY)


def _chunks(count: int, vocabulary: int) -> list[slice]:
    # A multiple of 16 keeps every slice aligned, so Triton compiles each kernel once.
    size = max(16, products.MOST_LOGITS // vocabulary // 16 * 16)
    return [slice(start, start + size) for start in range(0, count, size)]


class Head(torch.autograd.Function):
    """The log-prob of `tokens[i]` after `states[i]`, and the entropy there. The backward pass projects again."""

    @staticmethod
    def forward(
        ctx: Any, states: torch.Tensor, weight: torch.Tensor, tokens: torch.Tensor, temperature: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        temperatures = torch.full(tokens.shape, temperature, dtype=torch.float32, device=tokens.device)
        log_probs, summaries = torch.empty_like(temperatures), temperatures.new_empty(len(tokens), 3)
        for rows in _chunks(len(tokens), len(weight)):
            logits = products.product(states[rows], weight)
            summaries[rows] = summarize(logits, temperatures[rows])
            log_probs[rows] = log_probs_of(tokens[rows], logits, temperatures[rows], summaries[rows])
            del logits
        ctx.save_for_backward(states, weight, tokens, summaries)
        ctx.temperature = temperature
        return log_probs, summaries[:, 2].clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        states, weight, tokens, summaries = ctx.saved_tensors
        per_row, tile = (tokens, summaries, *(each.contiguous() for each in gradients)), vocabulary_tile(len(weight))
        grad_states, grad_weight = torch.empty_like(states), None
        for rows in _chunks(len(tokens), len(weight)):
            logits = products.product(states[rows], weight)
            grid = len(logits), triton.cdiv(len(weight), tile["COLUMNS"])
            _logit_gradients[grid](logits, *(each[rows] for each in per_row), 1 / ctx.temperature, **tile)
            grad_states[rows] = logits @ weight
            if ctx.needs_input_grad[1]:
                share = logits.T @ states[rows]
                grad_weight = share if grad_weight is None else grad_weight.float().add_(share)
            del logits
        return grad_states, grad_weight, None, None
