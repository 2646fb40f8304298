"""One pass over each row: a pending addition, RMSNorm and FP8 quantisation, or any of them.

    x += product * scales + bias            (rounded, and stored in place)
    y = x / sqrt(mean(x^2) + eps) * gain
    scale = max|y| / 448,  codes = y / scale

Arithmetic is fp32, and y is rounded once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flux2_te.kernels.activation import product_arguments, scale_and_shift, to_fp8_range
from flux2_te.model.forward import Residual
from flux2_te.model.fp8 import FP8


@triton.jit
def norm_kernel(
    x,
    product,
    row_scales,
    weight_scales,
    bias,
    gain,
    out,
    out_scales,
    eps,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    y = tl.load(x + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    if gain is not None:
        gains = tl.load(gain + columns, inside, 0.0).to(tl.float32)
    if product is not None:
        more = tl.load(product + row * WIDTH + columns, inside, 0.0).to(tl.float32)
        y += scale_and_shift(more, columns, inside, tl.load(row_scales + row), weight_scales, bias)
        total = y.to(x.dtype.element_ty)
        tl.store(x + row * WIDTH + columns, total, inside)
        y = total.to(tl.float32)  # so that the choice of taps cannot change a bit
    if gain is not None:
        y = y * tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * gains
    if out_scales is not None:
        y = to_fp8_range(y, out_scales + row)
    if out is not None:
        tl.store(out + row * WIDTH + columns, y.to(out.dtype.element_ty), inside)


def _launch(
    x: Residual,
    gain: Tensor | None,
    eps: float,
    out: Tensor | None,
    scales: Tensor | None,
) -> None:
    rows, width = x.total.shape
    block = triton.next_power_of_2(width)
    norm_kernel[(rows,)](
        x.total,
        *product_arguments(x.pending),
        gain,
        out,
        scales,
        eps,
        width,
        block,
        num_warps=4 if block <= 4096 else 8,
    )
    x.pending = None


def settle(x: Residual) -> Tensor:
    if x.pending is not None:
        _launch(x, None, 0.0, None, None)
    return x.total


def rms_norm(x: Residual, gain: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x.total)
    _launch(x, gain, eps, out, None)
    return out


def quantize(x: Residual, gain: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """FP8 codes and one scale a row, of `x` itself or, given a gain, of its RMSNorm."""
    codes = torch.empty_like(x.total, dtype=FP8)
    scales = x.total.new_empty(len(codes), dtype=torch.float32)
    _launch(x, gain, eps, codes, scales)
    return codes, scales
