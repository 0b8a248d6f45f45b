"""What the kernels have in common."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# A program of a row-wise kernel takes as many rows as make up this many values.
TILE_VALUES = 2048
# The most programs of a backward kernel that each add up a part of a weight's gradient.
PARTIAL_SUMS = 1024
# Otherwise the compiler may fuse a product and a sum in one row of a tile and not in another.
AS_WRITTEN = {"enable_fp_fusion": False}


def row_tile(width: int) -> dict[str, int]:
    columns = triton.next_power_of_2(width)
    warps = 8 if columns > TILE_VALUES else 4
    return {"ROWS": max(1, TILE_VALUES // columns), "COLUMNS": columns, "num_warps": warps} | AS_WRITTEN


@triton.jit
def load_float(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    # The interpreter would multiply the bits of bf16 values, and NumPy's fp32 product depends on a row's place.
    if INTERPRETED:
        wide = left.to(tl.float32).to(tl.float64), right.to(tl.float32).to(tl.float64)
        total += tl.dot(wide[0], wide[1], out_dtype=tl.float64).to(tl.float32)
    else:
        total = tl.dot(left, right, total, input_precision="ieee")
    return total
