"""Decodes a quantised matrix from its file's own bytes, to the host's decoders' very values.

Each format is read as groups of 16 columns that share a scale. Arithmetic is fp32, in the host's
order, with one rounding to the target's type. FP8 is widened by its bits, so any card can.
"""

from collections.abc import Sequence
from functools import lru_cache

import triton
import triton.language as tl
from torch import Tensor

from flux2_te.kernels.launch import Launch


@triton.jit
def _bytes(places, inside):
    return tl.load(places, inside, 0).to(tl.int32)


@triton.jit
def _signed_bytes(places, inside):
    return ((_bytes(places, inside) ^ 128) - 128).to(tl.float32)


@triton.jit
def _fp16(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _fp16_at(places, inside):
    return _fp16(_bytes(places, inside) | _bytes(places + 1, inside) << 8)


@triton.jit
def from_e4m3(code):
    bits = (code & 127) << 7 | (code & 128) << 8
    return _fp16(tl.where((code & 127) == 127, 0x7E00, bits)) * 256.0


@triton.jit
def _tiled_byte(tiles, row, block, blocks, inside):
    """A block's scale, from cuBLAS's tiles of 128 rows by 4 blocks."""
    tiles += row // 128 * tl.cdiv(blocks, 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4
    return _bytes(tiles + (block // 4 * 512 + block % 4), inside)


@triton.jit
def _nvfp4(codes, tiles, scale, row, width, group, j, inside):
    pair = _bytes(codes + row * tl.cdiv(width, 16) * 8 + (group * 8 + j // 2), inside)
    code = pair >> 4 - j % 2 * 4
    value = _fp16((code & 7) << 9 | (code & 8) << 12) * 16384.0
    block_scale = from_e4m3(_tiled_byte(tiles, row, group, tl.cdiv(width, 16), inside))
    return value * (block_scale * tl.load(scale).to(tl.float32))


@triton.jit
def _q4_or_q5_k(block, group, j, inside, FIFTH_BIT: tl.constexpr):
    """Eight runs of 32, each with a scale and a minimum of six bits."""
    run, column = group // 2, group % 2 * 16 + j
    low = _bytes(block + 4 + run % 4, inside)
    middle = _bytes(block + 8 + run % 4, inside)
    high = _bytes(block + 12 + run % 4, inside)
    scale = tl.where(run < 4, low & 63, high & 15 | low >> 6 << 4).to(tl.float32)
    least = tl.where(run < 4, middle & 63, high >> 4 | middle >> 6 << 4).to(tl.float32)
    code = _bytes(block + (16 + 32 * FIFTH_BIT) + run // 2 * 32 + column, inside) >> run % 2 * 4
    code &= 15
    if FIFTH_BIT:
        code |= (_bytes(block + 16 + column, inside) >> run & 1) << 4
    step, floor = _fp16_at(block, inside) * scale, _fp16_at(block + 2, inside) * least
    return step * code.to(tl.float32) - floor


@triton.jit
def _q6_k(block, group, j, inside):
    half, quarter, column = group // 8, group % 8 // 2, group % 2 * 16 + j
    low = _bytes(block + half * 64 + quarter % 2 * 32 + column, inside) >> quarter // 2 * 4
    high = _bytes(block + 128 + half * 32 + column, inside) >> quarter * 2
    step = _fp16_at(block + 208, inside) * _signed_bytes(block + 192 + group, inside)
    return step * ((low & 15 | (high & 3) << 4) - 32).to(tl.float32)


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
    target, groups = tl.program_id(0), tl.cdiv(width, 16)
    group, j = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None], tl.arange(0, 16)[None, :]
    inside, column = group < groups, group * 16 + j
    # Rows that are stored for interleaved rotary go back to halves. A head of 2 moves nothing.
    place = target % HEAD
    row = (target - place + place % (HEAD // 2) * 2 + place // (HEAD // 2)).to(tl.int64)
    if KIND == "float8_e4m3fn":
        code = _bytes(codes + row * width + column, inside & (column < width))
        values = from_e4m3(code) * tl.load(scales).to(tl.float32)
    elif KIND == "float8_e5m2":
        code = _bytes(codes + row * width + column, inside & (column < width))
        values = _fp16(code << 8) * tl.load(scales).to(tl.float32)
    elif KIND == "block fp8":
        code = _bytes(codes + row * width + column, inside & (column < width))
        tile = row // 128 * tl.cdiv(width, 128) + group // 8
        values = from_e4m3(code) * tl.load(scales + tile, inside, 0.0).to(tl.float32)
    elif KIND == "nvfp4":
        values = _nvfp4(codes, scales, scale, row, width, group, j, inside)
    elif KIND == "nvfp4 smoothed":
        values = _nvfp4(codes, scales, scale, row, width, group, j, inside)
        values *= tl.load(factors + column, column < width, 0.0).to(tl.float32)
    elif KIND == "mxfp8":
        blocks = tl.cdiv(width, 32)
        code = _bytes(codes + row * blocks * 32 + column, inside)
        exponent = _tiled_byte(scales, row, group // 2, blocks, inside)
        values = from_e4m3(code) * (exponent << 23).to(tl.float32, bitcast=True)
    elif KIND == "gguf Q8_0":
        block = codes + row * (groups // 2 * 34) + group // 2 * 34
        values = _signed_bytes(block + 2 + group % 2 * 16 + j, inside) * _fp16_at(block, inside)
    elif KIND == "gguf Q4_0":
        block = codes + row * (groups // 2 * 18) + group // 2 * 18
        code = _bytes(block + 2 + j, inside) >> group % 2 * 4 & 15
        values = _fp16_at(block, inside) * (code - 8).to(tl.float32)
    elif KIND == "gguf Q4_K":
        block = codes + row * (groups // 16 * 144) + group // 16 * 144
        values = _q4_or_q5_k(block, group % 16, j, inside, 0)
    elif KIND == "gguf Q5_K":
        block = codes + row * (groups // 16 * 176) + group // 16 * 176
        values = _q4_or_q5_k(block, group % 16, j, inside, 1)
    else:
        tl.static_assert(KIND == "gguf Q6_K")
        block = codes + row * (groups // 16 * 210) + group // 16 * 210
        values = _q6_k(block, group % 16, j, inside)
    places = out + target.to(tl.int64) * width + column
    tl.store(places, values.to(out.dtype.element_ty), inside & (column < width))


@lru_cache(64)
def _launch(kind: str, rows: int, width: int, head: int) -> Launch:
    grid = rows, triton.cdiv(width, 512)
    return Launch(unpack_kernel, grid, width, head, kind, 32, num_warps=1, enable_fp_fusion=False)


def unpack(kind: str, parts: Sequence[Tensor], out: Tensor, interleaved_head: int = 0) -> None:
    """Fill the contiguous matrix `out`. Codes and FP8 scales are given as bytes."""
    _launch(kind, *out.shape, interleaved_head or 2)(*(*parts, None, None, None)[:4], out)
