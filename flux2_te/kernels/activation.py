"""What follows a cuBLAS product: FP8's scales and the bias, the activation, and
quantisation for the next FP8 matmul.

    out = act(gate) * up,  or  act(product)

Arithmetic is fp32, with one rounding. The norm and the Triton matmul share these functions.
"""

import math
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from flux2_te.kernels.launch import Launch
from flux2_te.model.forward import Quantized, Unscaled
from flux2_te.model.fp8 import FP8, FP8_MAX, SMALLEST_PEAK
from flux2_te.model.weights import Anchor, Matrix

_FP8_MAX = tl.constexpr(FP8_MAX)
_TWO_ROOT_2_OVER_PI = tl.constexpr(2 * math.sqrt(2 / math.pi))
_SMALLEST_PEAK = tl.constexpr(SMALLEST_PEAK)


@triton.jit
def fp8_scale(peak):
    """The scale for values up to `peak`, and its inverse."""
    peak = tl.maximum(peak, _SMALLEST_PEAK)
    return peak / _FP8_MAX, _FP8_MAX / peak


@triton.jit
def to_fp8_range(y, row, columns, inside, anchor_row, scales, shares):
    """Takes the anchor's share from a row, scales it into FP8's range, and stores both numbers."""
    if anchor_row is not None:
        anchor = tl.load(anchor_row + columns, inside, 0.0).to(tl.float32)
        share = tl.sum(y * anchor)
        tl.store(shares + row, share)
        y -= share * anchor
    scale, inverse = fp8_scale(tl.max(tl.abs(y)))
    tl.store(scales + row, scale)
    return y * inverse


@triton.jit
def row_factors(rows, valid, row_scales, shares):
    scale = 1.0 if row_scales is None else tl.load(row_scales + rows, valid, 0.0)
    return scale, 0.0 if shares is None else tl.load(shares + rows, valid, 0.0)


@triton.jit
def scale_and_shift(product, columns, inside, scale, share, weight_scales, anchor_product, bias):
    if weight_scales is not None:
        product = product * scale * tl.load(weight_scales + columns, inside, 0.0)
    if anchor_product is not None:
        product += share * tl.load(anchor_product + columns, inside, 0.0)
    if bias is not None:
        product += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    return product


@triton.jit
def _times_sigmoid(x, y, COARSE: tl.constexpr):
    """Returns x * sigmoid(y). COARSE saves an instruction, and on Hopper errs by 1e-5."""
    if COARSE:
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [0.5 * y], tl.float32, True, 1
        )
        return 0.5 * x * tanh + 0.5 * x
    else:
        return x * tl.sigmoid(y)


@triton.jit
def _gelu(x):
    """x Phi(x), as relu(x) - |x| Phi(-|x|), which is quicker than through tl.erf.

    log2 Phi(-t) is a polynomial, fitted on [0, 6.5] for the least worst error of the result. That
    error is fp32's own rounding: 2.5e-7, where torch's GELU has 3.8e-7.
    """
    t = tl.minimum(tl.abs(x), 16.0)
    high = ((t * -2.15602663e-6 + 3.14581674e-5) * t - 1.49778537e-4) * t - 2.2117393e-4
    low = (((high * t + 7.16727954e-3) * t - 5.25623454e-2) * t - 0.459189024) * t - 1.15110698
    return tl.where(x < 0.0, 0.0, x) - t * tl.exp2(low * t - 1.0)


@triton.jit
def activate(x, NAME: tl.constexpr, COARSE: tl.constexpr):
    if NAME == "silu":
        x = _times_sigmoid(x, x, COARSE)
    elif NAME == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        x = _times_sigmoid(x, x * _TWO_ROOT_2_OVER_PI * (1.0 + 0.044715 * x * x), COARSE)
    elif NAME == "gelu":
        x = _gelu(x)
    elif NAME == "relu":
        x = tl.where(x < 0.0, 0.0, x)  # tl.maximum would hide a NaN
    else:
        tl.static_assert(NAME is None)
    return x


@triton.jit
def activation_kernel(
    product,
    row_scales,
    shares,
    weight_scales,
    anchor_product,
    bias,
    out,
    out_scales,
    out_shares,
    anchor_row,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    product += row * (2 * WIDTH if GATED else WIDTH)
    scale, share = row_factors(row, True, row_scales, shares)
    y = tl.load(product + columns, inside, 0.0).to(tl.float32)
    y = scale_and_shift(y, columns, inside, scale, share, weight_scales, anchor_product, bias)
    y = activate(y, ACTIVATION, False)
    if GATED:
        ups = tl.load(product + WIDTH + columns, inside, 0.0).to(tl.float32)
        y *= scale_and_shift(
            ups, WIDTH + columns, inside, scale, share, weight_scales, anchor_product, bias
        )
    if out_scales is not None:  # the block is then the whole row
        y = to_fp8_range(y, row, columns, inside, anchor_row, out_scales, out_shares)
    tl.store(out + row * WIDTH + columns, y.to(out.dtype.element_ty), inside)


def column_arguments(matrix: Matrix) -> tuple[Tensor | None, ...]:
    return matrix.scales, matrix.anchor.product if matrix.anchor else None, matrix.bias


def product_arguments(product: Tensor | Unscaled | None) -> tuple[Tensor | None, ...]:
    """The product, and what its rows and its columns still lack, as kernels take them."""
    if isinstance(product, Unscaled):
        rows = product.row_scales, product.shares
        return product.product, *rows, *column_arguments(product.matrix)
    return product, *[None] * 5


def blank_codes(like: Tensor, width: int, anchor: Anchor | None) -> Quantized:
    scales = like.new_empty(len(like), dtype=torch.float32)
    shares = torch.empty_like(scales) if anchor else None
    return Quantized(like.new_empty(len(like), width, dtype=FP8), scales, shares)


def out_arguments(
    out: Tensor | Quantized | None, anchor: Anchor | None = None
) -> tuple[Tensor | None, ...]:
    if isinstance(out, Quantized):
        return *out, anchor.row if anchor else None
    return out, None, None, None


@lru_cache(256)
def _launch(rows: int, width: int, gated: bool, activation: str | None, whole_rows: bool) -> Launch:
    block = triton.next_power_of_2(width) if whole_rows else 1024
    grid = (rows, triton.cdiv(width, block))
    warps = 4 if block <= 2048 else 16
    return Launch(activation_kernel, grid, width, gated, activation, block, num_warps=warps)


def scaled(product: Tensor | Unscaled) -> Tensor:
    if not isinstance(product, Unscaled):
        return product
    out = torch.empty_like(product.product)
    _launch(*out.shape, False, None, False)(*product_arguments(product), *out_arguments(out))
    return out


def activate_in_place(product: Tensor, bias: Tensor | None, activation: str) -> None:
    """Overwrites a contiguous [rows, width] with act(product + bias)."""
    launch = _launch(*product.shape, False, activation, False)
    launch(*product_arguments(product)[:-1], bias, *out_arguments(product))


def gated_activation(
    product: Tensor | Unscaled, activation: str, anchor: Anchor | None = None
) -> Tensor | Quantized:
    """Returns act(gate) * up, from a contiguous [rows, 2 * width] that has the gates first.

    An FP8 product gives FP8 rows, for a matrix that has that anchor.
    """
    values = product.product if isinstance(product, Unscaled) else product
    rows = len(values)
    width = values.shape[1] // 2
    fp8 = values is not product
    out = blank_codes(values, width, anchor) if fp8 else values.new_empty(rows, width)
    launch = _launch(rows, width, True, activation, fp8)
    launch(*product_arguments(product), *out_arguments(out, anchor))
    return out
