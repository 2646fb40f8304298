"""Rotary alone, for tensors of any layout, with tables that broadcast. The pairs are `rotary.py`'s.

A slot is one head. Slots are numbered so that those which share a table row are neighbours, and
that row then comes from L1: fp32 tables are as large as a bf16 head's input and output together.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import triton
import triton.language as tl
from torch import Tensor

from flux2_te.kernels.launch import Launch
from flux2_te.kernels.rotary import load_pairs, store_pairs, turn

_PAIRS = 1024  # in one program


@triton.jit(do_not_specialize=["slot_count"])
def strided_rotary_kernel(
    x,
    cos,
    sin,
    out,
    slot_count,
    sizes,
    x_strides,
    cos_strides,
    sin_strides,
    out_strides,
    x_step,
    cos_step,
    sin_step,
    AXES: tl.constexpr,
    X_UNIT: tl.constexpr,
    TABLE_UNIT: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Rotates SLOTS heads. Strides count in units, which tells the compiler their alignment."""
    PARTS: tl.constexpr = (HALF + BLOCK - 1) // BLOCK
    program = tl.program_id(0).to(INDEX)
    slots = program // PARTS * SLOTS + tl.arange(0, SLOTS)[:, None]
    first = program % PARTS * BLOCK
    valid = slots < slot_count
    for axis in tl.static_range(AXES):  # the innermost first
        index = slots if axis == AXES - 1 else slots % sizes[axis]
        slots //= sizes[axis]
        x += index * x_strides[axis] * X_UNIT
        cos += index * cos_strides[axis] * TABLE_UNIT
        sin += index * sin_strides[axis] * TABLE_UNIT
        out += index * out_strides[axis] * (2 * HALF)
    columns = first + tl.arange(0, BLOCK)[None, :]
    inside = valid & (columns < HALF)
    a, b = load_pairs(x, x_step, first, valid, HALF, BLOCK, INTERLEAVED)
    c = tl.load(cos + columns * cos_step, inside)
    s = tl.load(sin + columns * sin_step, inside)
    a, b = turn(a, b, c, s)
    store_pairs(out, a, b, first, valid, HALF, INTERLEAVED)


def _axes(sizes: Sequence[int], *strides: Sequence[int]) -> list[tuple[int, ...]]:
    """(size, and the strides of x, cos, sin and out), innermost first, merged where they can be."""
    heads = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    axes = [axis for axis in zip(sizes, *strides, heads, strict=False) if axis[0] > 1]
    merged: list[tuple[int, ...]] = []
    for axis in sorted(reversed(axes), key=lambda axis: any(axis[2:4])):
        if merged and axis[1:] == tuple(merged[-1][0] * stride for stride in merged[-1][1:]):
            merged[-1] = (merged[-1][0] * axis[0], *merged[-1][1:])
        else:
            merged.append(axis)
    return merged or [(1, 0, 0, 0, 0)]


@lru_cache(256)
def _launch(interleaved: bool, shape: tuple[int, ...], *strides: tuple[int, ...]) -> Launch:
    *lead, half = shape
    sizes, xs, coses, sins, outs = zip(*_axes(lead, *strides), strict=True)
    x_unit = math.gcd(8, *xs)
    table_unit = math.gcd(8, *coses, *sins)
    count = math.prod(lead)
    block = min(triton.next_power_of_2(half), _PAIRS)
    slots = _PAIRS // block
    whole = (*lead, 2 * half)
    reach = max(2 * count * half, *(sum(map(int.__mul__, whole, each)) for each in strides))
    return Launch(
        strided_rotary_kernel,
        (triton.cdiv(count, slots) * triton.cdiv(half, block), 1),
        count,
        sizes,
        tuple(stride // x_unit for stride in xs),
        tuple(stride // table_unit for stride in coses),
        tuple(stride // table_unit for stride in sins),
        outs,
        *(each[-1] for each in strides),
        *(len(sizes), x_unit, table_unit, half, block, slots),
        interleaved,
        tl.int32 if reach < 2**30 else tl.int64,
    )


def strided_rotary(x: Tensor, cos: Tensor, sin: Tensor, step: int, interleaved: bool) -> Tensor:
    """Rotates `x`, which is given as its first half [..., head / 2], with elements `step` apart."""
    out = x.new_empty(*x.shape[:-1], 2 * x.shape[-1])
    strides = (*x.stride()[:-1], step), cos.stride(), sin.stride()
    _launch(interleaved, x.shape, *strides)(x, cos, sin, out)
    return out
