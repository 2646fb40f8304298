"""What follows a cuBLAS product: FP8's scales and the bias, and the gated activation.

    out = silu(gate) * up

Arithmetic is fp32, with one rounding. The Triton matmul ends in the same two functions.
"""

import triton
import triton.language as tl
from torch import Tensor

from flux2_te.kernels.launch import Card, follow_previous_kernel
from flux2_te.model.forward import Unscaled


@triton.jit
def scale_and_shift(product, columns, inside, row_scales, weight_scales, bias):
    if weight_scales is not None:
        product = product * row_scales * tl.load(weight_scales + columns, inside, 0.0)
    if bias is not None:
        product += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    return product


@triton.jit
def gate(gates, ups):
    return gates * tl.sigmoid(gates) * ups


@triton.jit
def activation_kernel(
    product,
    row_scales,
    weight_scales,
    bias,
    out,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    follow_previous_kernel(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    product += row * (2 * WIDTH if GATED else WIDTH)
    scale = 1.0 if row_scales is None else tl.load(row_scales + row)
    y = tl.load(product + columns, inside, 0.0).to(tl.float32)
    y = scale_and_shift(y, columns, inside, scale, weight_scales, bias)
    if GATED:
        ups = tl.load(product + WIDTH + columns, inside, 0.0).to(tl.float32)
        y = gate(y, scale_and_shift(ups, WIDTH + columns, inside, scale, weight_scales, bias))
    tl.store(out + row * WIDTH + columns, y.to(out.dtype.element_ty), inside)


def product_arguments(product: Tensor | Unscaled | None) -> tuple[Tensor | None, ...]:
    """The product, its row scales, its weight scales and its bias, as kernels take them."""
    if isinstance(product, Unscaled):
        return product.product, product.row_scales, product.matrix.scales, product.matrix.bias
    return product, None, None, None


def finish(product: Tensor | Unscaled, gated: bool, card: Card) -> Tensor:
    """A contiguous product with its scales applied; if `gated`, its gates come before its ups."""
    if not (gated or isinstance(product, Unscaled)):
        return product
    values = product.product if isinstance(product, Unscaled) else product
    rows, width, block = len(values), values.shape[1] // (1 + gated), 1024
    out = values.new_empty(rows, width)
    activation_kernel[(rows, triton.cdiv(width, block))](
        *product_arguments(product), out, width, gated, block, **card.launch_options
    )
    return out
