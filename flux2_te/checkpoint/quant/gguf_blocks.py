"""GGUF's types of block, decoded in torch to the bits that llama.cpp's `gguf` package gives.

Each function takes uint8 [blocks, bytes]. A block's values are its codes, times a scale for each
run of them, plus an offset for each run. Where there is an offset the product is exact in fp32.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from flux2_te.checkpoint.quant.base import constant, looked_up, scale_into
from flux2_te.checkpoint.quant.bits import bit_fields
from flux2_te.checkpoint.quant.nvfp4 import E2M1

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_IQ1_SHIFT = 0.125
_DOUBLED_E2M1 = tuple(int(2 * value) for value in E2M1)
_HALVED_E8M0 = tuple(2.0 ** (n - 128) for n in range(256))
_WITH_PARITY = tuple(n | n.bit_count() % 2 << 7 for n in range(128))


class Block(NamedTuple):
    codes: Tensor  # [blocks, values]
    scales: Tensor  # fp32 [blocks, runs]
    offsets: Tensor | None = None


def _half(pair: Tensor) -> Tensor:
    return pair.contiguous().view(torch.float16).float()


def _words(data: Tensor, size: int) -> Tensor:
    """Returns numbers of `size` bytes as int32. Their high bits may repeat a sign."""
    own = data.flatten().clone()  # aligned, whatever the block's size
    return own.view(torch.int16 if size == 2 else torch.int32).view(len(data), -1).int()


def _centred(codes: Tensor, bits: int) -> Tensor:
    return codes.view(torch.int8).sub_(2 ** (bits - 1))


def _q4_0(blocks: Tensor) -> Block:
    scale, codes = blocks.split([2, 16], 1)
    return Block(_centred(bit_fields(codes, 4, 16), 4), _half(scale))


def _q4_1(blocks: Tensor) -> Block:
    scale, offset, codes = blocks.split([2, 2, 16], 1)
    return Block(bit_fields(codes, 4, 16), _half(scale), _half(offset))


def _q5_0(blocks: Tensor) -> Block:
    scale, high, low = blocks.split([2, 4, 16], 1)
    codes = bit_fields(low, 4, 16).add_(bit_fields(high, 1), alpha=16)
    return Block(_centred(codes, 5), _half(scale))


def _q5_1(blocks: Tensor) -> Block:
    scale, offset, high, low = blocks.split([2, 2, 4, 16], 1)
    codes = bit_fields(low, 4, 16).add_(bit_fields(high, 1), alpha=16)
    return Block(codes, _half(scale), _half(offset))


def _q8_0(blocks: Tensor) -> Block:
    scale, codes = blocks.split([2, 32], 1)
    return Block(codes.view(torch.int8), _half(scale))


def _q2_k(blocks: Tensor) -> Block:
    steps, codes, scale, least = blocks.split([16, 64, 2, 2], 1)
    return Block(
        bit_fields(codes, 2, 32), _half(scale) * (steps & 15), -_half(least) * (steps >> 4)
    )


def _q3_k(blocks: Tensor) -> Block:
    high, low, low_steps, high_steps, scale = blocks.split([32, 64, 8, 4, 2], 1)
    codes = bit_fields(low, 2, 32).add_(bit_fields(high, 1, 32), alpha=4)
    steps = bit_fields(low_steps, 4, 8).add_(bit_fields(high_steps, 2, 4), alpha=16)
    return Block(_centred(codes, 3), _half(scale) * _centred(steps, 6))


def _q4_or_q5_k(blocks: Tensor) -> Block:
    """The first four runs have their steps in six low bits. The others' are in what is left."""
    scale, least, early, late, high, low = blocks.tensor_split([2, 4, 12, 16, -128], 1)
    codes = bit_fields(low, 4, 32)
    if high.numel():
        codes.add_(bit_fields(high, 1, 32), alpha=16)
    late = bit_fields(late, 4, 4).add_(early >> 6, alpha=16)
    steps = torch.cat([(early & 63).unflatten(1, (2, 4)), late.unflatten(1, (2, 4))], 2)
    return Block(codes, _half(scale) * steps[:, 0], -_half(least) * steps[:, 1])


def _q6_k(blocks: Tensor) -> Block:
    low, high, steps, scale = blocks.split([128, 64, 16, 2], 1)
    codes = bit_fields(low, 4, 64).add_(bit_fields(high, 2, 32), alpha=16)
    return Block(_centred(codes, 6), _half(scale) * steps.view(torch.int8))


def _trits(data: Tensor, count: int) -> Tensor:
    """Each byte is a fraction of 256, whose first `count` digits in base 3 are codes."""
    powers = constant(tuple(3**n for n in range(count)), torch.uint8, data.device)
    fractions = (data[:, None] * powers[:, None]).flatten(1)
    return (fractions.short() * 3 >> 8) - 1


def _tq1_0(blocks: Tensor) -> Block:
    first, second, last, scale = blocks.split([32, 16, 4, 2], 1)
    return Block(torch.cat([_trits(first, 5), _trits(second, 5), _trits(last, 4)], 1), _half(scale))


def _tq2_0(blocks: Tensor) -> Block:
    codes, scale = blocks.split([64, 2], 1)
    return Block(_centred(bit_fields(codes, 2, 32), 1), _half(scale))


def _levels(table: tuple[float, ...], codes: Tensor) -> Tensor:
    return looked_up(constant(table, torch.int8, codes.device), codes)


def _doubled_e2m1(codes: Tensor) -> Tensor:
    return _levels(_DOUBLED_E2M1, codes)


def _mxfp4(blocks: Tensor) -> Block:
    exponent, codes = blocks.split([1, 16], 1)
    halves = constant(_HALVED_E8M0, torch.float32, blocks.device)
    return Block(_doubled_e2m1(bit_fields(codes, 4, 16)), looked_up(halves, exponent))


def _nvfp4(blocks: Tensor) -> Block:
    """Its scales are FP8 with no sign, and the code that would be NaN is zero."""
    scale_bytes, codes = blocks.split([4, 32], 1)
    scales = (scale_bytes & 127).view(torch.float8_e4m3fn).float()
    scales = scales.nan_to_num(480.0).masked_fill(scale_bytes == 127, 0)
    return Block(_doubled_e2m1(bit_fields(codes, 4, 8)), scales / 2)


def _iq4_levels(codes: Tensor) -> Tensor:
    return _levels(gguf.quants.IQ4_NL.kvalues, bit_fields(codes, 4, 16))


def _iq4_nl(blocks: Tensor) -> Block:
    scale, codes = blocks.split([2, 16], 1)
    return Block(_iq4_levels(codes), _half(scale))


def _iq4_xs(blocks: Tensor) -> Block:
    scale, high_steps, low_steps, codes = blocks.split([2, 2, 4, 128], 1)
    steps = bit_fields(low_steps, 4).add_(bit_fields(high_steps, 2), alpha=16)
    return Block(_iq4_levels(codes), _half(scale) * _centred(steps, 6))


@cache
def _grid(kind: str, device: torch.device) -> Tensor:
    """Returns the points, of 4 or 8 whole numbers each, that the codes of an IQ type name."""
    described = getattr(gguf.quants, kind)
    described.init_grid()
    with torch.inference_mode(False):
        return torch.tensor(described.grid[0, 0], device="cpu").to(torch.int8).to(device)


def _points(kind: str, numbers: Tensor) -> Tensor:
    return looked_up(_grid(kind, numbers.device), numbers).flatten(1)


def _signed(points: Tensor, sign_bytes: Tensor) -> Tensor:
    return torch.where(bit_fields(sign_bytes, 1).bool(), -points, points)


def _with_parity(seven_signs: Tensor) -> Tensor:
    """Adds the eighth sign, which makes the count of minus signs even."""
    return looked_up(constant(_WITH_PARITY, torch.uint8, seven_signs.device), seven_signs)


def _xxs(kind: str, scale: Tensor, numbers: Tensor, words: Tensor, unit: float) -> Block:
    """Each word has the signs of 32 values, and their step in its four high bits."""
    points = _signed(_points(kind, numbers), _with_parity(bit_fields(words, 7, count=4)))
    return Block(points, _half(scale) * ((words >> 28 & 15).float() + 0.5) * unit)


def _iq2_xxs(blocks: Tensor) -> Block:
    scale, rest = blocks.split([2, 64], 1)
    numbers, words = (half.flatten(1) for half in rest.unflatten(1, (8, 2, 4)).unbind(2))
    return _xxs("IQ2_XXS", scale, numbers, _words(words, 4), 0.25)


def _iq3_xxs(blocks: Tensor) -> Block:
    scale, numbers, words = blocks.split([2, 64, 32], 1)
    return _xxs("IQ3_XXS", scale, numbers, _words(words, 4), 0.5)


def _iq2_scales(scale: Tensor, steps: Tensor) -> Tensor:
    return _half(scale) * (bit_fields(steps, 4).float() + 0.5) * 0.25


def _iq2_xs(blocks: Tensor) -> Block:
    scale, pairs, steps = blocks.split([2, 64, 8], 1)
    words = _words(pairs, 2)
    points = _signed(_points("IQ2_XS", words & 511), _with_parity(words >> 9 & 127))
    return Block(points, _iq2_scales(scale, steps))


def _iq2_s(blocks: Tensor) -> Block:
    scale, low, signs, high, steps = blocks.split([2, 32, 32, 8, 8], 1)
    points = _points("IQ2_S", bit_fields(high, 2).int() << 8 | low)
    return Block(_signed(points, signs), _iq2_scales(scale, steps))


def _iq3_s(blocks: Tensor) -> Block:
    scale, low, high, signs, steps = blocks.split([2, 64, 8, 32, 4], 1)
    points = _points("IQ3_S", bit_fields(high, 1).int() << 8 | low)
    return Block(_signed(points, signs), _half(scale) * (2 * bit_fields(steps, 4) + 1))


def _iq1_codes(numbers: Tensor, is_down: Tensor) -> Tensor:
    """Returns the points, with each run of them moved a little up or down."""
    runs = _points("IQ1_S", numbers).unflatten(1, (is_down.shape[1], -1))
    shifts = (1 - 2 * is_down.float()) * _IQ1_SHIFT
    return (runs + shifts[..., None]).flatten(1)


def _iq1_s(blocks: Tensor) -> Block:
    scale, low, pairs = blocks.split([2, 32, 16], 1)
    words = _words(pairs, 2)
    codes = _iq1_codes(bit_fields(words, 3, count=4) << 8 | low, words < 0)
    return Block(codes, _half(scale) * (2 * (words >> 12 & 7) + 1))


def _iq1_m(blocks: Tensor) -> Block:
    """The scale's 16 bits are the four high bits of four words, which also hold the steps."""
    low, high, pairs = blocks.split([32, 16, 8], 1)
    nibbles = bit_fields(high, 4).int()
    codes = _iq1_codes((nibbles & 7) << 8 | low, nibbles > 7)
    scale = _half(pairs[:, 1::4] >> 4 | pairs[:, 3::4] & 240)
    return Block(codes, scale * (2 * bit_fields(_words(pairs, 2), 3, count=4) + 1))


_BLOCKS: dict[str, Callable[[Tensor], Block]] = {
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_or_q5_k,
    "Q5_K": _q4_or_q5_k,
    "Q6_K": _q6_k,
    "TQ1_0": _tq1_0,
    "TQ2_0": _tq2_0,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "IQ3_S": _iq3_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ2_S": _iq2_s,
    "IQ2_XS": _iq2_xs,
    "IQ2_XXS": _iq2_xxs,
    "IQ1_M": _iq1_m,
    "IQ1_S": _iq1_s,
}


def decode_blocks(kind: str, rows: Tensor, out: Tensor) -> None:
    """Writes the values of the uint8 [rows, bytes] to `out`, which is on the same device."""
    if kind in _FLOATS:
        out.copy_(rows.view(_FLOATS[kind]))
        return
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    block = _BLOCKS[kind](rows.reshape(-1, block_bytes))
    runs = block.codes.unflatten(1, (block.scales.shape[1], -1))
    scales = block.scales[..., None]
    if block.offsets is None:
        scale_into(out, runs, scales)
    else:
        torch.addcmul(block.offsets[..., None], runs, scales, out=out.view(runs.shape))
