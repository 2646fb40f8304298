"""FP8 rows from a matmul whose programs each see only a piece of a row.

Each piece gets a power of 32 as its scale. Most pieces of a row then agree, and a second kernel
shifts the others to the row's largest. That is exact but for values under 2^-9 of the row's peak.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flux2_te.kernels.activation import fp8_scale

PIECE = 64  # columns
_PIECE = tl.constexpr(PIECE)


@triton.jit
def scale_piece(values, scales, rows, column, M, N: tl.constexpr):
    """Stores the scales of a tile [rows, columns] that begins at `column`, and divides by them."""
    least, _ = fp8_scale(tl.max(tl.abs(values), 1)[:, None])
    exponent = ((least.to(tl.int32, bitcast=True) >> 23) + 5) // 5 * 5
    pieces = column // _PIECE + tl.arange(0, values.shape[1] // _PIECE)[None, :]
    count = tl.cdiv(N, _PIECE)
    scale = (exponent << 23).to(tl.float32, bitcast=True)
    tl.store(scales + rows * count + pieces, scale, (rows < M) & (pieces < count))
    return values * (254 - exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def align_kernel(codes, scales, row_scales, WIDTH: tl.constexpr, PIECES: tl.constexpr):
    row, count = tl.program_id(0).to(tl.int64), tl.cdiv(WIDTH, _PIECE)
    pieces = tl.arange(0, PIECES)
    own = tl.load(scales + row * count + pieces, pieces < count, 0.0)
    largest = tl.max(own)
    tl.store(row_scales + row, largest)
    columns = pieces[:, None] * _PIECE + tl.arange(0, _PIECE)[None, :]
    behind = (own < largest)[:, None] & (columns < WIDTH)
    if tl.min(tl.where(pieces < count, own, largest)) < largest:
        values = tl.load(codes + row * WIDTH + columns, behind).to(tl.float32)
        shifted = values * (own / largest)[:, None]
        tl.store(codes + row * WIDTH + columns, shifted.to(codes.dtype.element_ty), behind)


def piece_scales(codes: Tensor) -> Tensor:
    return codes.new_empty(len(codes), triton.cdiv(codes.shape[1], PIECE), dtype=torch.float32)


def align(codes: Tensor, scales: Tensor) -> Tensor:
    """Brings `codes` to one scale a row, in place, and gives those scales."""
    row_scales, pieces = scales.new_empty(len(codes)), triton.next_power_of_2(scales.shape[1])
    warps = 8 if pieces > 256 else 4
    align_kernel[(len(codes),)](codes, scales, row_scales, codes.shape[1], pieces, num_warps=warps)
    return row_scales
