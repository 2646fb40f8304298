"""Rotates a row and rounds it to INT8, as `model/int8.py` does, inside the kernel that made it.

A group of 256 values is a 16 x 16 block X, and its rotation is H X H. The tensor cores do that,
since butterflies across a warp would cost more than reading the row.
"""

import triton
import triton.language as tl

from flux2_te.model.int8 import INT8_MAX, SMALLEST_PEAK

_INT8_MAX = tl.constexpr(float(INT8_MAX))
_SMALLEST_PEAK = tl.constexpr(SMALLEST_PEAK)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest whole number in the low bits


@triton.jit
def hadamard(SIZE: tl.constexpr):
    """Returns [16, 16], which rotates groups of SIZE: 1, 4 or 16."""
    apart = tl.arange(0, 16)[:, None] ^ tl.arange(0, 16)[None, :]
    entries = tl.where(apart < SIZE, 1.0, 0.0)
    if SIZE > 1:
        entries *= tl.where(apart % 4 == 3, -0.5, 0.5)
    if SIZE > 4:
        entries *= tl.where(apart // 4 == 3, -0.5, 0.5)
    return entries


@triton.jit
def _turn_and_transpose(blocks, SIZE: tl.constexpr, TYPE: tl.constexpr):
    COUNT: tl.constexpr = blocks.shape[0]
    lines = blocks.to(TYPE).reshape(COUNT * 16, 16)
    turned = tl.dot(lines, hadamard(SIZE).to(TYPE), input_precision="ieee")
    return turned.reshape(COUNT, 16, 16).permute(0, 2, 1)


@triton.jit
def rotated(y, GROUP: tl.constexpr, TYPE: tl.constexpr):
    """Returns `y`, whose length 256 divides, rotated in groups. The dots take TYPE."""
    BLOCK: tl.constexpr = y.shape[0]
    blocks = _turn_and_transpose(y.reshape(BLOCK // 256, 16, 16), min(GROUP, 16), TYPE)
    return _turn_and_transpose(blocks, max(GROUP // 16, 1), TYPE).reshape(BLOCK)


@triton.jit
def to_int8(y, factor, scale, GROUP: tl.constexpr, TYPE: tl.constexpr):
    """Returns the codes of `y` times `factor`, and stores their scale. The dots take TYPE."""
    y = rotated(y, GROUP, TYPE)
    peak = tl.maximum(tl.max(tl.where(y == y, tl.abs(y), float("inf"))), _SMALLEST_PEAK)
    tl.store(scale, peak * factor / _INT8_MAX)
    return (y * (_INT8_MAX / peak) + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
