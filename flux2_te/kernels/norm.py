"""One pass over each row: a pending addition, RMSNorm and FP8 quantisation, or any of them.

    x += product * scales + bias            (rounded, and stored in place; it may come in parts)
    y = x / sqrt(mean(x^2) + eps) * gain
    y -= (y . anchor) anchor,  scale = max|y| / 448,  codes = y / scale

Arithmetic is fp32, and y is rounded once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flux2_te.kernels.activation import (
    blank_codes,
    out_arguments,
    product_arguments,
    row_factors,
    scale_and_shift,
    to_fp8_range,
)
from flux2_te.kernels.overlap import admit_next, launch_options, prefetch, wait
from flux2_te.model.forward import Quantized, Residual
from flux2_te.model.weights import Anchor

WIDE = 1024


@triton.jit(do_not_specialize=["out_step"])
def norm_kernel(
    x,
    product,
    row_scales,
    shares,
    weight_scales,
    anchor_product,
    bias,
    gain,
    out,
    out_scales,
    out_shares,
    anchor_row,
    eps,
    out_step,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    if gain is not None:
        lines = tl.arange(0, 128)
        prefetch(gain, lines, (lines * 64 < WIDTH) & (row == 0), OVERLAP)
    wait(OVERLAP)
    admit_next(OVERLAP)
    y = tl.load(x + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    if gain is not None:
        gains = tl.load(gain + columns, inside, 0.0).to(tl.float32)
    if product is not None:
        more = tl.load(product + row * WIDTH + columns, inside, 0.0).to(tl.float32)
        for part in tl.static_range(1, PARTS):
            place = (part * tl.num_programs(0) + row) * WIDTH + columns
            more += tl.load(product + place, inside, 0.0).to(tl.float32)
        scale, share = row_factors(row, True, row_scales, shares)
        y += scale_and_shift(
            more, columns, inside, scale, share, weight_scales, anchor_product, bias
        )
        total = y.to(x.dtype.element_ty)
        tl.store(x + row * WIDTH + columns, total, inside)
        y = total.to(tl.float32)  # so that the choice of taps cannot change a bit
    if gain is not None:
        y = y * tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * gains
    if out_scales is not None:
        y = to_fp8_range(y, row, columns, inside, anchor_row, out_scales, out_shares)
    if out is not None:
        tl.store(out + row * out_step * WIDTH + columns, y.to(out.dtype.element_ty), inside)


def launch(
    x: Residual,
    gain: Tensor | None,
    eps: float,
    out: Tensor | Quantized | None,
    anchor: Anchor | None = None,
    overlaps: bool = False,
    warps: int = 4,
) -> None:
    """`out`'s rows may lie any whole number of rows apart."""
    rows, width = x.total.shape
    block = triton.next_power_of_2(width)
    norm_kernel[(rows,)](
        x.total,
        *product_arguments(x.pending),
        gain,
        *out_arguments(out, anchor),
        eps,
        out.stride(0) // width if isinstance(out, Tensor) else 1,
        width,
        block,
        len(x.pending) if isinstance(x.pending, Tensor) else 1,
        num_warps=max(warps, block // WIDE),
        **launch_options(overlaps),
    )
    x.pending = None


def settle(x: Residual) -> Tensor:
    if x.pending is not None:
        launch(x, None, 0.0, None)
    return x.total


def rms_norm(x: Residual, gain: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x.total)
    launch(x, gain, eps, out)
    return out


def quantize(
    x: Residual, gain: Tensor | None, eps: float, anchor: Anchor | None = None
) -> Quantized:
    """Of `x` itself or, given a gain, of its RMSNorm."""
    launch(x, gain, eps, out := blank_codes(x.total, x.total.shape[1], anchor), anchor)
    return out
