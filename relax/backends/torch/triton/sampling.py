"""Draws tokens on the device. Top-k and top-p find their cut-off by bisection, so nothing is sorted."""

import torch
import triton
import triton.language as tl

from relax.backends.torch.triton.head import log_probs_of, summarize, vocabulary_tile

# The cut-off is sought among tokens at most e^40 times less likely than the best, to within a factor of 1 + 3e-6.
LOWEST_SCALED = tl.constexpr(-40.0)
BISECTIONS = tl.constexpr(24)


@triton.jit
def _scaled(row: tl.tensor, column: tl.tensor, peak: tl.tensor, sharpness: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return (tl.load(row + column, column < SIZE, other=-float("inf")).to(tl.float32) - peak) * sharpness


@triton.jit
def _amount_above(
    row: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    cutoff: tl.tensor,
    COUNT: tl.constexpr,
    VOCABULARY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The number of the tokens at or above the cut-off, or their weight."""
    amounts = tl.zeros([COLUMNS], tl.float32)
    for start in range(0, VOCABULARY, COLUMNS):
        scaled = _scaled(row, start + tl.arange(0, COLUMNS), peak, sharpness, VOCABULARY)
        amounts += tl.where(scaled >= cutoff, 1.0 if COUNT else tl.exp(scaled), 0.0)
    return tl.sum(amounts)


@triton.jit
def _highest_cutoff(
    row: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    low: tl.tensor,
    needed: tl.tensor,
    COUNT: tl.constexpr,
    VOCABULARY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    high = tl.zeros([], tl.float32)
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        enough = _amount_above(row, peak, sharpness, middle, COUNT, VOCABULARY, COLUMNS) >= needed
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
    return low


@triton.jit
def _draw(
    logits: tl.tensor,
    row_options: tl.tensor,
    summaries: tl.tensor,
    draws: tl.tensor,
    tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, peak, mine = logits + index * VOCABULARY, tl.load(summaries + 3 * index), row_options + 3 * index
    temperature, top_p, top_k = tl.load(mine), tl.load(mine + 1), tl.load(mine + 2)
    sharpness, cutoff = 1 / tl.where(temperature > 0, temperature, 1.0), tl.full([], LOWEST_SCALED, tl.float32)
    total = tl.exp(tl.load(summaries + 3 * index + 1))
    if temperature == 0:  # A draw of 0 then takes the first of the likeliest tokens.
        cutoff, total = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    else:
        if top_k > 0:
            cutoff = _highest_cutoff(row, peak, sharpness, cutoff, top_k, True, VOCABULARY, COLUMNS)
            total = _amount_above(row, peak, sharpness, cutoff, False, VOCABULARY, COLUMNS)
        if top_p < 1:
            cutoff = _highest_cutoff(row, peak, sharpness, cutoff, top_p * total, False, VOCABULARY, COLUMNS)
            total = _amount_above(row, peak, sharpness, cutoff, False, VOCABULARY, COLUMNS)

    # Finds the tile in which the draw falls, and then the token. A draw that rounding carries past the end gets a
    # likely token, and not the last one.
    left = tl.load(draws + index) * total
    chosen, within, heaviest = tl.zeros([], tl.int32), left, tl.zeros([], tl.float32)
    for start in range(0, VOCABULARY, COLUMNS):
        scaled = _scaled(row, start + tl.arange(0, COLUMNS), peak, sharpness, VOCABULARY)
        weight = tl.sum(tl.where(scaled >= cutoff, tl.exp(scaled), 0.0))
        take = (left >= 0) & ((left < weight) | (weight > heaviest))
        chosen, within = tl.where(take, start, chosen), tl.where(take, left, within)
        left, heaviest = left - weight, tl.maximum(heaviest, weight)
    column = chosen + tl.arange(0, COLUMNS)
    scaled = _scaled(row, column, peak, sharpness, VOCABULARY)
    kept = scaled >= cutoff
    past = kept & (tl.cumsum(tl.where(kept, tl.exp(scaled), 0.0), 0) > within)
    token = tl.min(tl.where(past, column, VOCABULARY))
    likeliest = tl.min(tl.where(scaled == tl.max(scaled), column, VOCABULARY))
    tl.store(tokens + index, tl.minimum(tl.where(token < VOCABULARY, token, likeliest), VOCABULARY - 1))


def sample(logits: torch.Tensor, options: torch.Tensor, draws: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A token and its log-prob for each row. Tokens that tie at the cut-off of top-k or top-p all stay in."""
    temperatures = options[:, 0].masked_fill(options[:, 0] == 0, 1)
    summaries, tokens = summarize(logits, temperatures), draws.new_empty(len(logits), dtype=torch.int64)
    _draw[(len(logits),)](logits, options, summaries, draws, tokens, **vocabulary_tile(logits.shape[1]))
    return tokens, log_probs_of(tokens, logits, temperatures, summaries)
