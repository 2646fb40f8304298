"""Decodes rotated INT8 codes, or shorter ones that stand for those, to the host's very values.

A run of 256 codes is a square of 16 x 16, and its rotation is one product from each side. The
codes are whole numbers and the factors powers of two, so fp16 holds every step exactly.
"""

from functools import lru_cache

import triton
import triton.language as tl
from torch import Tensor

from flux2_te.kernels.int8_rows import hadamard
from flux2_te.kernels.launch import Launch
from flux2_te.kernels.unpack import Coded, byte_at, from_e4m3, signed_byte_at

_RUNS = 8  # for each program


@triton.jit
def _bit_field(plane, group, j, inside, BITS: tl.constexpr, WORD: tl.constexpr):
    """A column's bits, in a plane that fills each byte from its lowest bit."""
    IN_A_BYTE: tl.constexpr = 8 // BITS
    byte = byte_at(plane + group * (2 * BITS), j // IN_A_BYTE, inside, 2 if WORD > 1 else 1)
    return (byte >> (j % IN_A_BYTE * BITS)) & ((1 << BITS) - 1)


@triton.jit
def _levels(planes, codebook, width, group, j, inside, BITS: tl.constexpr, WORD: tl.constexpr):
    """The levels that a row's short codes stand for."""
    LOW: tl.constexpr = 2 if BITS == 3 else 4
    code = _bit_field(planes, group, j, inside, LOW, WORD)
    if BITS > LOW:
        code |= _bit_field(planes + width * LOW // 8, group, j, inside, BITS - LOW, WORD) << LOW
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
def int8_codes(
    codes,
    group_scales,
    codebook,
    row,
    width,
    group,
    j,
    inside,
    BITS: tl.constexpr,
    SCALED_TOGETHER: tl.constexpr,
    WORD: tl.constexpr,
):
    """Returns a row's whole numbers in the columns `group * 16 + j`, as fp32 and still rotated."""
    if BITS == 8:
        whole = signed_byte_at(codes + row * width + group * 16, j, inside, WORD)
    else:
        planes = codes + row * (width * BITS // 8)
        levels = _levels(planes, codebook, width, group, j, inside, BITS, WORD)
        column = group * 16
        if SCALED_TOGETHER % 16 != 0:  # or else the group's columns share one load
            column += j
        row_of_scales = group_scales + row * (width // SCALED_TOGETHER)
        factors = tl.load(row_of_scales + column // SCALED_TOGETHER, inside, 0)
        if group_scales.dtype.element_ty == tl.uint8:
            factors = from_e4m3(factors.to(tl.int32))
        whole = _to_int8(levels * factors)
    return whole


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
    group = first // 16 + across // 16 * 16 + tl.arange(0, 16)[:, None]
    j = across % 16
    inside = group * 16 + j < width
    values = int8_codes(
        codes, group_scales, codebook, row, width, group, j, inside, BITS, SCALED_TOGETHER, 1
    )
    from_left = hadamard(max(GROUP // 16, 1)).to(tl.float16)
    from_right = hadamard(min(GROUP, 16)).to(tl.float16)
    values = tl.dot(from_left, values.to(tl.float16)).to(tl.float16)
    values = tl.dot(tl.reshape(values, (16 * RUNS, 16)), from_right)
    values *= tl.load(scales + row * SCALE_STRIDE).to(tl.float32)
    down = tl.arange(0, 16 * RUNS)[:, None]
    column = first + down % RUNS * 256 + down // RUNS * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + row * width + column, values.to(out.dtype.element_ty), column < width)


def scale_stride(coded: Coded) -> int:
    """Returns 1 where each row has a scale, and 0 where the matrix has one."""
    scales = coded.parts[1]
    return int(scales is not None and scales.numel() > 1)


@lru_cache(64)
def _launch(rows: int, width: int, *constants: int) -> Launch:
    grid = rows, triton.cdiv(width, _RUNS * 256)
    options = {"num_warps": 2, "enable_fp_fusion": False}
    return Launch(unrotate_kernel, grid, width, *constants, _RUNS, **options)


def unrotate(coded: Coded, out: Tensor) -> None:
    """Fills the contiguous `out` with the matrix's first rows.

    The parts are the codes, and their scale for the matrix or for each row. Codes of fewer bits
    also have their groups' scales, and may have a codebook.
    """
    constants = scale_stride(coded), coded.rotation, coded.bits, coded.scaled_together
    _launch(*out.shape, *constants)(*coded.parts, out)
