"""Unpacks codes that are narrower than a byte."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from flux2_te.checkpoint.quant.base import constant

if TYPE_CHECKING:
    from torch import Tensor

# Where each code of a run of bytes lies, from its low bits up, as (byte, first bit, bits).
Packing = Sequence[Sequence[tuple[int, int, int]]]


def low_bits_first(bits: int) -> Packing:
    """Returns the packing in which codes follow each other, from the first byte's lowest bit."""
    codes = []
    for start in range(0, math.lcm(bits, 8), bits):
        in_first = min(bits, 8 - start % 8)
        rest = [(start // 8 + 1, 0, bits - in_first)] if in_first < bits else []
        codes.append([(start // 8, start % 8, in_first), *rest])
    return codes


def bit_fields(data: Tensor, bits: int, run: int = 1, count: int = 0) -> Tensor:
    """Splits each number into `count` fields, or a byte into all that it has.

    The lowest fields of `run` neighbours come first, then their next ones, and so on.
    """
    shifts = constant(tuple(range(0, bits * count or 8, bits)), data.dtype, data.device)
    shifted = data.unflatten(1, (-1, 1, run)) >> shifts[:, None]
    return shifted.bitwise_and_(2**bits - 1).flatten(1)


def unpacked(rows: Tensor, packing: Packing) -> Tensor:
    """Returns the uint8 codes of uint8 [rows, bytes]."""
    import torch

    runs = rows.unflatten(1, (-1, 1 + max(byte for code in packing for byte, _, _ in code)))
    if runs.shape[2] == 1:  # no code spans two bytes, so one pass splits them all
        return bit_fields(rows, 8 // len(packing))
    codes = []
    for fields in packing:
        code = torch.zeros_like(runs[..., 0])
        filled = 0
        for byte, first, bits in fields:
            code |= ((runs[..., byte] >> first) & (2**bits - 1)) << filled
            filled += bits
        codes.append(code)
    return torch.stack(codes, -1).flatten(1)
