"""INT8 with one scale for each row, after a rotation that spreads a row's outliers.

The rotation is ComfyUI's: a Kronecker power of (J - 2R) / 2, where J is 4 x 4 ones and R reverses,
over groups of columns. It is orthogonal and its own inverse, so rotating both a matrix's input
and its weights leaves the product as it was.
"""

import torch
from torch import Tensor

INT8_MAX = 127
_SMALLEST_PEAK = 1e-20  # gives a row of zeros a scale


def group_for(width: int) -> int:
    """Returns how many columns are rotated together. 1 is no rotation."""
    return next(group for group in (256, 64, 16, 4, 1) if width % group == 0)


def rotated(rows: Tensor, group: int) -> Tensor:
    """Rotates [rows, width]. On whole numbers the sums are exact."""
    values, stride = rows, 1
    while stride < group:
        fours = values.reshape(len(rows), -1, 4, stride)
        values, stride = fours.sum(2, keepdim=True) / 2 - fours.flip(2), 4 * stride
    return values.flatten(1)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns codes [rows, width] and fp32 scales [rows], whose product is about `x` rotated."""
    x = rotated(x.float(), group_for(x.shape[1]))
    scales = x.abs().amax(-1).clamp_min(_SMALLEST_PEAK) / INT8_MAX
    return (x / scales[:, None]).round_().to(torch.int8), scales
