"""One pass over each row: a pending addition, RMSNorm and FP8 quantisation, or any of them.

    x += product * scales + bias            (rounded, and stored in place; it may come in parts)
    y = x / sqrt(mean(x^2) + eps) * gain
    scale = max|y| / 448,  codes = y / scale

Arithmetic is fp32, and y is rounded once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flux2_te.kernels.activation import product_arguments, scale_and_shift, to_fp8_range
from flux2_te.kernels.overlap import admit_next, launch_options, prefetch, wait
from flux2_te.model.forward import Residual
from flux2_te.model.fp8 import FP8


@triton.jit(do_not_specialize=["out_step"])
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
        scale = 1.0 if row_scales is None else tl.load(row_scales + row)
        y += scale_and_shift(more, columns, inside, scale, weight_scales, bias)
        total = y.to(x.dtype.element_ty)
        tl.store(x + row * WIDTH + columns, total, inside)
        y = total.to(tl.float32)  # so that the choice of taps cannot change a bit
    if gain is not None:
        y = y * tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * gains
    if out_scales is not None:
        y = to_fp8_range(y, out_scales + row)
    if out is not None:
        tl.store(out + row * out_step * WIDTH + columns, y.to(out.dtype.element_ty), inside)


def launch(
    x: Residual,
    gain: Tensor | None,
    eps: float,
    out: Tensor | None,
    scales: Tensor | None = None,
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
        out,
        scales,
        eps,
        1 if out is None else out.stride(0) // width,
        width,
        block,
        len(x.pending) if isinstance(x.pending, Tensor) else 1,
        num_warps=warps if block <= 4096 else 8,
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


def quantize(x: Residual, gain: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """FP8 codes and one scale a row, of `x` itself or, given a gain, of its RMSNorm."""
    codes = torch.empty_like(x.total, dtype=FP8)
    scales = x.total.new_empty(len(codes), dtype=torch.float32)
    launch(x, gain, eps, codes, scales)
    return codes, scales
