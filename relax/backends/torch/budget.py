"""Sizes the torch trainer's passes by the GPU's free memory."""

from typing import Any, NamedTuple

import torch

from relax.backends import sizes

# A larger pass is no faster.
MOST_TOKENS = 32_768
FEWEST_TOKENS = 256
# The rest is left for fragmentation, and for what the estimate misses.
USABLE_SHARE = 0.8
# A chunk of logits, and the libraries' workspaces.
FIXED_BYTES = 2e9
# The head's gradient in fp32, a chunk's share of it, and the embedding's.
HEAD_BYTES_A_WEIGHT = 10


class Budget(NamedTuple):
    tokens: int
    recompute: bool


def free_bytes(device: torch.device) -> int | None:
    """None on a CPU."""
    if device.type != "cuda":
        return None
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def plan_budget(config: Any, free: float, value_bytes: int, longest: int, recompute: bool | None) -> Budget:
    """`free` is what the gradients leave. If `recompute` is None, it is on when the longest sequence needs it."""
    room = USABLE_SHARE * (free - FIXED_BYTES - HEAD_BYTES_A_WEIGHT * sizes.head_size(config))
    fit = {each: room / (value_bytes * sizes.activation_values(config, recompute=each)) for each in (False, True)}
    recompute = fit[False] < longest if recompute is None else recompute
    tokens = int(min(max(fit[recompute], FEWEST_TOKENS), MOST_TOKENS))
    # Rounding to two binary digits keeps the budget, and so the rounding of the gradient, the same after a resume.
    coarseness = tokens.bit_length() - 2
    return Budget(tokens >> coarseness << coarseness, recompute)
