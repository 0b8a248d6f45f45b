"""Matrix products in which a row's result does not depend on the other rows.

cuBLAS picks its kernel by the number of rows. With split-K turned off, its tensor-core kernels have been seen to add
in one order, but NVIDIA does not promise it. So each shape of weight is tried, and one that fails gets a Triton kernel.
"""

import functools
import itertools
import logging
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from relax.backends.torch.triton.tiles import dot

logger = logging.getLogger(__name__)

# With fewer rows, a library may switch to a matrix-vector kernel.
FEWEST_ROWS = 16
TRIED_ROWS = (16, 17, 32, 48, 64, 96, 128, 192, 256, 333, 1000, 2049, 4096)
MOST_TRIED_ROWS = 16_500
# The largest result that is computed at once for the vocabulary: 1 GB in bf16.
MOST_LOGITS = 1 << 29
TILE = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 64, "BAND": 8, "num_warps": 8, "num_stages": 3}


@triton.jit(do_not_specialize=["count"])
def _product(
    inputs: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    OUTPUTS: tl.constexpr,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    # Neighbouring programs go down a band of row tiles, and so find their tile of the weight in the L2 cache.
    in_band = BAND * tl.cdiv(OUTPUTS, COLUMNS)
    top, index = tl.program_id(0) // in_band * BAND, tl.program_id(0) % in_band
    height = tl.minimum(tl.cdiv(count, ROWS) - top, BAND)
    row = (top + index % height).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (index // height).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, FEATURES, DEPTH):
        across, down = start + tl.arange(0, DEPTH)[None, :], start + tl.arange(0, DEPTH)[:, None]
        left = tl.load(inputs + row * FEATURES + across, (row < count) & (across < FEATURES), other=0.0)
        right = tl.load(weight + column * FEATURES + down, (column < OUTPUTS) & (down < FEATURES), other=0.0)
        sums = dot(left, right, sums)
    tl.store(out + row * OUTPUTS + column, sums, (row < count) & (column < OUTPUTS))


def triton_product(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    out = inputs.new_empty(len(inputs), len(weight))
    grid = (triton.cdiv(len(inputs), TILE["ROWS"]) * triton.cdiv(len(weight), TILE["COLUMNS"]),)
    _product[grid](inputs.contiguous(), weight, out, len(inputs), *weight.shape, **TILE)
    return out


def _library_product(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if len(inputs) >= FEWEST_ROWS:
        return inputs.contiguous() @ weight.T
    return (F.pad(inputs, (0, 0, 0, FEWEST_ROWS - len(inputs))) @ weight.T)[: len(inputs)]


def turn_off_split_k() -> None:
    """It holds for the whole process."""
    torch.backends.cuda.preferred_blas_library("cublaslt")
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)


@functools.cache
def library_is_invariant(outputs: int, features: int, dtype: torch.dtype, device: str = "cuda") -> bool:
    """The values are seeded, so that an engine and a trainer on equal cards decide alike."""
    generator, most = torch.Generator(device).manual_seed(0), min(MOST_TRIED_ROWS, MOST_LOGITS // outputs)
    inputs, weight = (
        torch.randn(n, features, generator=generator, dtype=dtype, device=device) for n in (most, outputs)
    )
    # The halves of each sum cancel. What is left is its rounding error, which shows any change of order.
    half = features // 2
    inputs[:, -half:], weight[:, -half:] = inputs[:, :half], -weight[:, :half]
    whole = _library_product(inputs, weight)
    if all(torch.equal(_library_product(inputs[-count:], weight), whole[-count:]) for count in TRIED_ROWS):
        return True
    logger.info("The library's products with a %d x %d weight depend on the batch, so Triton's run.", outputs, features)
    return False


def product(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`inputs @ weight.T`, outside autograd. In fp32 the order of a sum hardly matters, so the library chooses it."""
    exact = inputs.dtype != torch.float32
    if exact and not (inputs.is_cuda and library_is_invariant(*weight.shape, weight.dtype)):
        return triton_product(inputs, weight)
    return _library_product(inputs, weight)


def stacked(weights: Sequence[torch.Tensor]) -> torch.Tensor:
    """The weights as one matrix. It is a view if they lie end to end in one storage, and otherwise a copy."""
    first = weights[0]
    for before, weight in itertools.pairwise(weights):
        same_storage = weight.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        if not same_storage or weight.data_ptr() != before.data_ptr() + before.nbytes:
            return torch.cat(list(weights))
    return first.as_strided((sum(map(len, weights)), first.shape[1]), first.stride())


class Linear(torch.autograd.Function):
    """The products of the inputs with several weights, side by side."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(inputs, *weights)
        return product(inputs, stacked(weights))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (inputs, *weights), (upstream,) = ctx.saved_tensors, gradients
        grad_inputs = upstream @ stacked(weights) if ctx.needs_input_grad[0] else None
        if not any(ctx.needs_input_grad[1:]):
            return grad_inputs, *[None] * len(weights)
        return grad_inputs, *(upstream.T @ inputs).split([len(weight) for weight in weights])
