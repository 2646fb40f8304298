"""Decodes rotated INT8 codes, or shorter ones that stand for those, to the host's very values.

A run of 256 codes is a square of 16 x 16, and its rotation is one product from each side. The
codes are whole numbers and the factors powers of two, so fp16 holds every step exactly.
"""

from collections.abc import Sequence
from functools import lru_cache

import triton
import triton.language as tl
from torch import Tensor

from flux2_te.kernels.launch import Launch
from flux2_te.kernels.unpack import from_e4m3

_RUNS = 8  # for each program


@triton.jit
def _digit_factor(digit, IS_ROTATED: tl.constexpr):
    """An entry of the 4 x 4 rotation or identity, by the XOR of its row and its column."""
    return tl.where(digit == 3, -0.5, 0.5) if IS_ROTATED else tl.where(digit == 0, 1.0, 0.0)


@triton.jit
def _rotation(SIZE: tl.constexpr):
    """The 16 x 16 matrix that rotates groups of SIZE."""
    digits = tl.arange(0, 16)[:, None] ^ tl.arange(0, 16)[None, :]
    low, high = _digit_factor(digits % 4, SIZE >= 4), _digit_factor(digits // 4, SIZE >= 16)
    return (low * high).to(tl.float16)


@triton.jit
def _bit_field(plane, column, inside, BITS: tl.constexpr):
    """A column's bits, in a plane that fills each byte from its lowest bit."""
    byte = tl.load(plane + column // (8 // BITS), inside, 0).to(tl.int32)
    return (byte >> (column % (8 // BITS) * BITS)) & ((1 << BITS) - 1)


@triton.jit
def _levels(planes, codebook, width, column, inside, BITS: tl.constexpr):
    """The levels that a row's short codes stand for."""
    LOW: tl.constexpr = 2 if BITS == 3 else 4
    code = _bit_field(planes, column, inside, LOW)
    if BITS > LOW:
        code |= _bit_field(planes + width * LOW // 8, column, inside, BITS - LOW) << LOW
    if codebook is None:
        levels = (code - (1 << (BITS - 1))).to(tl.float32)
    else:
        levels = tl.load(codebook + code).to(tl.float32)
    return levels


@triton.jit
def _to_int8(values):
    """Rounds to even and clamps, as fp32. From 1.5 * 2^23 on, fp32 has only whole numbers."""
    values = tl.where(values > 127, 127.0, tl.where(values < -127, -127.0, values))
    return (values + 12582912.0) - 12582912.0


@triton.jit
def unrotate_kernel(
    codes,
    scales,
    group_scales,
    codebook,
    out,
    width,
    SCALE_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    SCALED_TOGETHER: tl.constexpr,
    RUNS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * (RUNS * 256)
    # The squares stand side by side for the first product, and above each other for the second.
    across = tl.arange(0, RUNS * 16)[None, :]
    column = first + across // 16 * 256 + tl.arange(0, 16)[:, None] * 16 + across % 16
    inside = column < width
    if BITS == 8:
        whole = tl.load(codes + row * width + column, inside, 0).to(tl.int8, bitcast=True)
    else:
        levels = _levels(codes + row * (width * BITS // 8), codebook, width, column, inside, BITS)
        row_of_scales = group_scales + row * (width // SCALED_TOGETHER)
        factors = tl.load(row_of_scales + column // SCALED_TOGETHER, inside, 0)
        if group_scales.dtype.element_ty == tl.uint8:
            factors = from_e4m3(factors.to(tl.int32))
        whole = _to_int8(levels * factors)
    values = whole.to(tl.float16)
    values = tl.dot(_rotation(GROUP // 16), values).to(tl.float16)
    values = tl.dot(tl.reshape(values, (16 * RUNS, 16)), _rotation(GROUP))
    values *= tl.load(scales + row * SCALE_STRIDE).to(tl.float32)
    down = tl.arange(0, 16 * RUNS)[:, None]
    column = first + down % RUNS * 256 + down // RUNS * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + row * width + column, values.to(out.dtype.element_ty), column < width)


@lru_cache(64)
def _launch(rows: int, width: int, *constants: int) -> Launch:
    grid = rows, triton.cdiv(width, _RUNS * 256)
    options = {"num_warps": 2, "enable_fp_fusion": False}
    return Launch(unrotate_kernel, grid, width, *constants, _RUNS, **options)


def unrotate(
    parts: Sequence[Tensor], out: Tensor, group: int, bits: int = 8, scaled_together: int = 1
) -> None:
    """Fills the contiguous matrix `out`. Codes and FP8 scales are given as bytes.

    The parts are the codes, and their scale for the matrix or for each row. Codes of fewer bits
    have a scale for each `scaled_together` columns between those, and may have a codebook last.
    """
    if bits == 8:
        (codes, scales), group_scales, codebook = parts, None, None
    else:
        codes, group_scales, scales = parts[:3]
        codebook = parts[3] if len(parts) == 4 else None
    scale_stride = int(scales.numel() > 1)
    kernel = _launch(*out.shape, scale_stride, group, bits, scaled_together)
    kernel(codes, scales, group_scales, codebook, out)
