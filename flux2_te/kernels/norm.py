"""One pass over each row: a pending addition, a tap, RMSNorm and quantisation, or any of them.

    x += product * scales + bias            (rounded, and stored in place; it may come in parts)
    copy = x
    y = x / sqrt(mean(x^2) + eps) * weight
    y -= (y . anchor) anchor,  scale = max|y| / 448,  codes = y / scale      (FP8)
    y = rotated(y),  scale = max|y| / 127,  codes = y / scale                (INT8)

Arithmetic is fp32, and y is rounded once, except within INT8's rotation.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from flux2_te.config.shapes import rotation_group
from flux2_te.kernels import activation
from flux2_te.kernels.activation import row_factors, scale_and_shift, to_fp8_range
from flux2_te.kernels.hopper.overlap import admit_next, launch_options, prefetch, wait
from flux2_te.kernels.int8_rows import to_int8
from flux2_te.kernels.launch import launch
from flux2_te.model.forward import Quantized, Residual
from flux2_te.model.weights import Anchor

_WARP_VALUES = 3072  # the most that its registers hold; fewer warps wait less for each other


@triton.jit(do_not_specialize=["out_step", "copy_step"])
def norm_kernel(
    x,
    product,
    row_scales,
    shares,
    weight_scales,
    anchor_product,
    bias,
    norm_weight,
    out,
    out_scales,
    out_shares,
    anchor_row,
    copy,
    eps,
    out_step,
    copy_step,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    ROTATION: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    # Backwards, since L2 still holds the last rows of the matmul before, and then the first.
    row = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    # Eight to a thread in every type, or FP8's would go through shared memory.
    columns = tl.max_contiguous(tl.arange(0, BLOCK), 8)
    inside = columns < WIDTH
    if norm_weight is not None:
        lines = tl.arange(0, 128)
        prefetch(norm_weight, lines, (lines * 64 < WIDTH) & (tl.program_id(0) == 0), OVERLAP)
    wait(OVERLAP)
    admit_next(OVERLAP)
    y = tl.load(x + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    if norm_weight is not None:
        norm_weights = tl.load(norm_weight + columns, inside, 0.0).to(tl.float32)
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
    if copy_step > 0:
        tl.store(copy + row * copy_step * WIDTH + columns, y.to(x.dtype.element_ty), inside)
    if ROTATION > 0:  # the norm's factor goes into the scale, so nothing waits for its sum
        factor = 1.0 if norm_weight is None else tl.rsqrt(tl.sum(y * y) / WIDTH + eps)
        y = y if norm_weight is None else y * norm_weights
        ARITHMETIC: tl.constexpr = (x if norm_weight is None else norm_weight).dtype.element_ty
        y = to_int8(y, factor, out_scales + row, ROTATION, ARITHMETIC)
    elif norm_weight is not None:
        y = y * tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * norm_weights
    if out_scales is not None and ROTATION == 0:
        y = to_fp8_range(y, row, columns, inside, anchor_row, out_scales, out_shares)
    if out is not None:
        tl.store(out + row * out_step * WIDTH + columns, y.to(out.dtype.element_ty), inside)


def run(
    x: Residual,
    norm_weight: Tensor | None,
    eps: float,
    out: Tensor | Quantized | None,
    anchor: Anchor | None = None,
    overlaps: bool = False,
    warps: int = 4,
) -> None:
    """Launches the kernel. Rows of `out` and of the copy may lie any whole count of rows apart."""
    rows, width = x.total.shape
    is_int8 = isinstance(out, Quantized) and out.codes.dtype == torch.int8
    launch(
        norm_kernel,
        (rows,),
        x.total,
        *activation.product_arguments(x.pending),
        norm_weight,
        *activation.out_arguments(out, anchor),
        x.total if x.copy is None else x.copy,
        eps,
        out.stride(0) // width if isinstance(out, Tensor) else 1,
        0 if x.copy is None else x.copy.stride(0) // width,
        width,
        triton.next_power_of_2(max(width, 256) if is_int8 else width),
        len(x.pending) if isinstance(x.pending, Tensor) else 1,
        rotation_group(width) if is_int8 else 0,
        num_warps=max(warps, triton.next_power_of_2(triton.cdiv(width, _WARP_VALUES))),
        **launch_options(overlaps),
    )
    x.pending = x.copy = None


def settle(x: Residual) -> Tensor:
    if x.pending is not None:
        run(x, None, 0.0, None)
    return x.total


def tap(x: Residual, out: Tensor, last: bool, write: Callable[[Tensor], None]) -> None:
    """Writes a tap now, or leaves it to the next norm. `write` launches the kernel."""
    if out.dtype != x.total.dtype:
        narrow = torch.empty_like(x.total)
        write(narrow)
        out.copy_(narrow)
    elif last or x.copy is not None:
        write(out)
    else:
        x.copy = out


def rms_norm(x: Residual, norm_weight: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x.total)
    run(x, norm_weight, eps, out)
    return out


def quantize(
    x: Residual, norm_weight: Tensor | None, eps: float, anchor: Anchor | None = None
) -> Quantized:
    """Quantises `x` to FP8, or its RMSNorm if there is a norm weight."""
    out = activation.blank_codes(x.total, x.total.shape[1], anchor)
    run(x, norm_weight, eps, out, anchor)
    return out


def quantize_int8(
    x: Tensor, norm_weight: Tensor | None, eps: float, overlaps: bool = False
) -> Quantized:
    """Rotates `x` and quantises it to INT8, or its RMSNorm if there is a norm weight."""
    codes = x.new_empty(x.shape, dtype=torch.int8)
    out = Quantized(codes, x.new_empty(len(x), dtype=torch.float32))
    run(Residual(x), norm_weight, eps, out, overlaps=overlaps)
    return out
