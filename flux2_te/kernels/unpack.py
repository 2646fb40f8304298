"""Decodes a quantised matrix from its file's own bytes, to the host's decoders' very values.

Each format is read as groups of 16 columns that share a scale. Arithmetic is fp32, in the host's
order, with one rounding to the target's type. FP8 is widened by its bits, so any card can.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from flux2_te.kernels.launch import Launch


class Coded(NamedTuple):
    """A matrix as its file has it. Codes and FP8 scales are given as bytes."""

    kind: str  # a branch of `decoded`, or "int8" for what `unrotate.py` decodes
    shape: tuple[int, ...]
    parts: Sequence[Tensor | None]  # the four tensors that its decoder takes
    head: int = 2  # the head size, where rows are stored for interleaved rotary. 2 moves nothing.
    rotation: int = 1  # of int8: how many columns are rotated together
    bits: int = 8
    scaled_together: int = 1  # the columns that share a scale, where codes have fewer bits


@triton.jit
def element(run, j, inside, WORD: tl.constexpr):
    """Returns `run[j]`. The run must be aligned to WORD bytes, which is 1, 2 or 8.

    Where `j` is a constant, the elements of one word share a load. Where it differs by thread,
    words keep Triton from giving neighbouring elements to one thread, and exchanging them later.
    """
    # Before Triton 3.6, a type cannot be a constant or come from a conditional expression.
    BITS: tl.constexpr = run.dtype.element_ty.primitive_bitwidth
    if WORD * 8 <= BITS:
        value = tl.load(run + j, inside, 0)
    else:
        IN_A_WORD: tl.constexpr = WORD * 8 // BITS
        if WORD == 8:
            words = run.to(tl.pointer_type(tl.uint64))
        else:
            words = run.to(tl.pointer_type(tl.uint16))
        bits = tl.load(words + j // IN_A_WORD, inside, 0) >> (j % IN_A_WORD * BITS)
        if BITS == 8:
            bits = bits.to(tl.uint8)
        elif BITS == 16:
            bits = bits.to(tl.uint16)
        else:
            bits = bits.to(tl.uint32)
        value = bits.to(run.dtype.element_ty, bitcast=True)
    return value


@triton.jit
def byte_at(run, j, inside, WORD: tl.constexpr = 1):
    return element(run, j, inside, WORD).to(tl.int32)


@triton.jit
def signed_byte_at(run, j, inside, WORD: tl.constexpr = 1):
    return element(run, j, inside, WORD).to(tl.int8, bitcast=True).to(tl.float32)


@triton.jit
def _fp16(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _fp16_at(place, inside):
    return tl.load(place.to(tl.pointer_type(tl.float16)), inside, 0.0).to(tl.float32)


@triton.jit
def from_e4m3(code):
    bits = (code & 127) << 7 | (code & 128) << 8
    return _fp16(tl.where((code & 127) == 127, 0x7E00, bits)) * 256.0


@triton.jit
def _tiled_byte(tiles, row, block, blocks, inside, WORD: tl.constexpr):
    """A block's scale, from cuBLAS's tiles of 128 rows by 4 blocks."""
    tiles += row // 128 * tl.cdiv(blocks, 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4
    return byte_at(tiles + block // 4 * 512, block % 4, inside, 2 if WORD > 1 else 1)


@triton.jit
def _nvfp4(codes, tiles, scale, row, width, group, j, inside, WORD: tl.constexpr):
    pair = byte_at(codes + row * tl.cdiv(width, 16) * 8 + group * 8, j // 2, inside, WORD)
    code = pair >> 4 - j % 2 * 4
    value = _fp16((code & 7) << 9 | (code & 8) << 12) * 16384.0
    block_scale = from_e4m3(_tiled_byte(tiles, row, group, tl.cdiv(width, 16), inside, WORD))
    return value * (block_scale * tl.load(scale).to(tl.float32))


@triton.jit
def _q4_or_q5_k(block, group, j, inside, FIFTH_BIT: tl.constexpr, WORD: tl.constexpr):
    """Eight runs of 32, each with a scale and a minimum of six bits."""
    run = group // 2
    low = byte_at(block + 4, run % 4, inside)
    middle = byte_at(block + 8, run % 4, inside)
    high = byte_at(block + 12, run % 4, inside)
    scale = tl.where(run < 4, low & 63, high & 15 | low >> 6 << 4).to(tl.float32)
    least = tl.where(run < 4, middle & 63, high >> 4 | middle >> 6 << 4).to(tl.float32)
    own = block + 16 + group % 2 * 16
    code = byte_at(own + 32 * FIFTH_BIT + run // 2 * 32, j, inside, WORD) >> run % 2 * 4 & 15
    if FIFTH_BIT:
        code |= (byte_at(own, j, inside, WORD) >> run & 1) << 4
    step = _fp16_at(block, inside) * scale
    floor = _fp16_at(block + 2, inside) * least
    return step * code.to(tl.float32) - floor


@triton.jit
def _q6_k(block, group, j, inside, WORD: tl.constexpr):
    half = group // 8
    quarter = group % 8 // 2
    own = block + group % 2 * 16
    low = byte_at(own + half * 64 + quarter % 2 * 32, j, inside, WORD) >> quarter // 2 * 4
    high = byte_at(own + 128 + half * 32, j, inside, WORD) >> quarter * 2
    step = _fp16_at(block + 208, inside) * signed_byte_at(block + 192, group, inside, WORD)
    return step * ((low & 15 | (high & 3) << 4) - 32).to(tl.float32)


@triton.jit
def decoded(
    codes,
    scales,
    scale,
    factors,
    row,
    width,
    group,
    j,
    has_group,
    inside,
    KIND: tl.constexpr,
    WORD: tl.constexpr,
):
    """Returns the stored row's values in the columns `group * 16 + j`, as fp32.

    `has_group` and `inside` say whether the matrix has that group, and that column.
    """
    groups = tl.cdiv(width, 16)
    EVEN: tl.constexpr = 2 if WORD > 1 else 1  # for blocks whose size 8 does not divide
    if KIND == "plain":
        values = element(codes + row * width + group * 16, j, inside, WORD).to(tl.float32)
    elif KIND == "float8_e4m3fn":
        code = byte_at(codes + row * width + group * 16, j, inside, WORD)
        values = from_e4m3(code) * tl.load(scales).to(tl.float32)
    elif KIND == "float8_e5m2":
        code = byte_at(codes + row * width + group * 16, j, inside, WORD)
        values = _fp16(code << 8) * tl.load(scales).to(tl.float32)
    elif KIND == "block fp8":
        code = byte_at(codes + row * width + group * 16, j, inside, WORD)
        tile = row // 128 * tl.cdiv(width, 128) + group // 8
        values = from_e4m3(code) * tl.load(scales + tile, has_group, 0.0).to(tl.float32)
    elif KIND == "nvfp4":
        values = _nvfp4(codes, scales, scale, row, width, group, j, has_group, WORD)
    elif KIND == "nvfp4 smoothed":
        values = _nvfp4(codes, scales, scale, row, width, group, j, has_group, WORD)
        values *= element(factors + group * 16, j, inside, WORD).to(tl.float32)
    elif KIND == "mxfp8":
        blocks = tl.cdiv(width, 32)
        code = byte_at(codes + row * blocks * 32 + group * 16, j, has_group, WORD)
        exponent = _tiled_byte(scales, row, group // 2, blocks, has_group, WORD)
        values = from_e4m3(code) * (exponent << 23).to(tl.float32, bitcast=True)
    elif KIND == "gguf Q8_0":
        block = codes + row * (groups // 2 * 34) + group // 2 * 34
        code = signed_byte_at(block + 2 + group % 2 * 16, j, has_group, EVEN)
        values = code * _fp16_at(block, has_group)
    elif KIND == "gguf Q4_0":
        block = codes + row * (groups // 2 * 18) + group // 2 * 18
        code = byte_at(block + 2, j, has_group, EVEN) >> group % 2 * 4 & 15
        values = _fp16_at(block, has_group) * (code - 8).to(tl.float32)
    elif KIND == "gguf Q4_K":
        block = codes + row * (groups // 16 * 144) + group // 16 * 144
        values = _q4_or_q5_k(block, group % 16, j, has_group, 0, WORD)
    elif KIND == "gguf Q5_K":
        block = codes + row * (groups // 16 * 176) + group // 16 * 176
        values = _q4_or_q5_k(block, group % 16, j, has_group, 1, WORD)
    else:
        tl.static_assert(KIND == "gguf Q6_K")
        block = codes + row * (groups // 16 * 210) + group // 16 * 210
        values = _q6_k(block, group % 16, j, has_group, EVEN)
    return values


@triton.jit
def stored_row(row, HEAD: tl.constexpr):
    """Returns where a row is stored. For interleaved rotary, the halves of a head alternate."""
    place = row % HEAD
    return (row - place + place % (HEAD // 2) * 2 + place // (HEAD // 2)).to(tl.int64)


@triton.jit
def unpack_kernel(
    codes,
    scales,
    scale,
    factors,
    out,
    width,
    HEAD: tl.constexpr,
    KIND: tl.constexpr,
    GROUPS: tl.constexpr,
):
    target = tl.program_id(0)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]
    j = tl.arange(0, 16)[None, :]
    column = group * 16 + j
    has_group = group < tl.cdiv(width, 16)
    inside = column < width
    row = stored_row(target, HEAD)
    values = decoded(
        codes, scales, scale, factors, row, width, group, j, has_group, inside, KIND, 1
    )
    tl.store(out + target.to(tl.int64) * width + column, values.to(out.dtype.element_ty), inside)


@lru_cache(64)
def _launch(kind: str, rows: int, width: int, head: int) -> Launch:
    grid = rows, triton.cdiv(width, 512)
    return Launch(unpack_kernel, grid, width, head, kind, 32, num_warps=1, enable_fp_fusion=False)


def unpack(coded: Coded, out: Tensor) -> None:
    """Fills the contiguous `out` with the matrix's first rows."""
    _launch(coded.kind, *out.shape, coded.head)(*coded.parts, out)
