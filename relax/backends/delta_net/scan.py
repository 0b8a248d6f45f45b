"""The gated delta rule over runs of tokens that lie end to end, each from a state of its own.

For each token and head, the state S decays by exp(g), and then S += k (beta (v - k S)). The output is q S.
"""

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

logger = logging.getLogger(__name__)

CHUNK = 64


class Tokens(NamedTuple):
    """Each is [tokens, heads, ...]. The queries and keys are not yet normalised."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    log_decay: torch.Tensor
    beta: torch.Tensor


class Scan:
    """Built once for the runs' lengths, and called by every layer. States are [runs, heads, key size, value size]."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._lengths, self._device = np.array(lengths), device

    def __call__(self, tokens: Tokens, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each token's output, and each run's last state."""
        sizes = tokens.key.shape[2], tokens.value.shape[2]
        if (
            self._lengths.max() > 1
            and self._device.type == "cuda"
            and _fla_works(self._device, tokens.key.dtype, sizes)
        ):
            return self.with_fla(tokens, state)
        return self.with_torch(tokens, state)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

    @functools.cached_property
    def _edges(self) -> torch.Tensor:
        return self._tensor(np.cumsum([0, *self._lengths]))

    def with_fla(self, tokens: Tokens, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True, "cu_seqlens": self._edges}
        output, state = chunk_gated_delta_rule(*(each[None] for each in tokens), initial_state=state, **options)
        return output[0], state

    @functools.cached_property
    def _chunks(self) -> tuple[torch.Tensor, list[int], torch.Tensor, torch.Tensor]:
        """The tokens of each chunk, how many chunks each round has, each token's place among them, and the runs' order.

        A round takes the next chunk of every run that has one. The longest runs come first, so those that are left are
        always the first few. Padding points past the last token.
        """
        lengths, total = self._lengths, int(self._lengths.sum())
        size, order, starts = min(CHUNK, lengths.max()), np.argsort(-lengths, kind="stable"), lengths.cumsum() - lengths
        rounds = []
        for first in range(0, lengths.max(), size):
            runs, offsets = order[lengths[order] > first, None], first + np.arange(size)
            rounds.append(np.where(offsets < lengths[runs], starts[runs] + offsets, total))
        chunks = np.concatenate(rounds)
        places = np.argsort(chunks.flatten(), kind="stable")[:total]
        return self._tensor(chunks), list(map(len, rounds)), self._tensor(places), self._tensor(order)

    def with_torch(self, tokens: Tokens, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        query, key, value, log_decay, beta = (each.float() for each in tokens)
        query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
        inputs = query * key.shape[2] ** -0.5, key, value, log_decay[..., None], beta[..., None]
        if self._lengths.max() == 1:
            output, state = _one_token(state, *(each[:, :, None] for each in inputs))
            return output[:, :, 0].to(tokens.value.dtype), state

        chunks, counts, places, order = self._chunks
        # A padding token has a log-decay and a beta of 0, and so leaves the state alone.
        padded = (F.pad(each, (0, 0, 0, 0, 0, 1)).index_select(0, chunks.flatten()) for each in inputs)
        by_round = zip(*(each.unflatten(0, chunks.shape).transpose(1, 2).split(counts) for each in padded), strict=True)
        state, outputs, ended = state.index_select(0, order), [], []
        for count, chunk in zip(counts, by_round, strict=True):
            if count < len(state):
                state, last = state.split([count, len(state) - count])
                ended.append(last)
            output, state = _one_chunk(state, *chunk)
            outputs.append(output.transpose(1, 2))
        output = torch.cat(outputs).flatten(0, 1).index_select(0, places).to(tokens.value.dtype)
        return output, torch.cat([state, *reversed(ended)]).index_select(0, order.argsort())


def _one_token(state: torch.Tensor, *token: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    query, key, value, log_decay, beta = token
    state = state * log_decay.exp()
    state = torch.addcmul(state, key.mT, beta * (value - key @ state))
    return query @ state, state


def _one_chunk(state: torch.Tensor, *chunk: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """What each token writes depends on what those before it wrote, which makes one triangular system."""
    query, key, value, log_decay, beta = chunk
    total = log_decay.cumsum(2)
    later = torch.ones(total.shape[2], total.shape[2], dtype=torch.bool, device=total.device).triu(1)
    between, since_start = (total - total.mT).masked_fill(later, -torch.inf).exp(), total.exp()
    system, errors = beta * (key @ key.mT) * between, beta * (value - since_start * (key @ state))
    written = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
    output = since_start * (query @ state) + ((query @ key.mT) * between) @ written
    return output, since_start[:, :, -1:] * state + (key * (total[:, :, -1:] - total).exp()).mT @ written


@functools.cache
def _fla_works(device: torch.device, dtype: torch.dtype, sizes: tuple[int, int]) -> bool:
    """Tries the kernel once, forward and backward, since on some GPUs only its backward pass fails."""
    if dtype == torch.float32:
        return False
    scan, generator = Scan([CHUNK + 6, 3], device), torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, generator=generator).to(device)

    query, key, value = (random(CHUNK + 9, 2, size).to(dtype).requires_grad_() for size in (sizes[0], *sizes))
    tokens = Tokens(query, key, value, -0.05 * random(CHUNK + 9, 2).abs(), random(CHUNK + 9, 2).sigmoid().to(dtype))
    state, results = random(2, 2, *sizes).requires_grad_(), []
    try:
        for compute in (scan.with_fla, scan.with_torch):
            with torch.enable_grad():
                outputs = compute(tokens, state)
                total = outputs[0].float().square().sum() + outputs[1].square().sum()
                results.append([*outputs, *torch.autograd.grad(total, [query, key, value, state])])
    except Exception as error:  # It may be missing, or fail to compile for this GPU.
        fault = f"{type(error).__name__}: {error}"
    else:
        if all((found - right).norm() <= 0.05 * right.norm() for found, right in zip(*results, strict=True)):
            return True
        fault = "its results differed from torch's"
    logger.warning("The delta net runs in torch, which is slow. Its kernel is in the package fla-core (%s).", fault)
    return False
