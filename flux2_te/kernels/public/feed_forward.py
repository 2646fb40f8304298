"""A plain feed-forward block: act(x @ w1.T + b1) @ w2.T + b2.

Where it pays, the first matmul is the kernel here, which adds the bias and activates its fp32
accumulator. Otherwise one kernel does both to cuBLAS's product. The second matmul is cuBLAS's.

The trunk's matmul does not serve here: outside a CUDA graph, its TMA descriptors take the host
longer than the whole block takes the card.
"""

from functools import lru_cache

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from flux2_te.kernels.activation import activate, activate_in_place, scale_and_shift
from flux2_te.kernels.card import Card
from flux2_te.kernels.launch import Launch

# Two such tiles share an SM, and one multiplies while the other activates.
_SIDE = 128
_DEPTH = 64
_MOST_INPUTS = 1024  # past this, cuBLAS's faster matmul is worth the extra pass


@triton.jit(do_not_specialize=["M"])
def activated_matmul_kernel(
    x,
    weight,
    bias,
    out,
    M,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
):
    rows = (tl.program_id(0) // (N // SIDE)).to(tl.int64) * SIDE + tl.arange(0, SIDE)[:, None]
    outputs = tl.program_id(0) % (N // SIDE) * SIDE + tl.arange(0, SIDE)[None, :]
    x += tl.minimum(rows, M - 1) * K + tl.arange(0, DEPTH)[None, :]
    weight += outputs * K + tl.arange(0, DEPTH)[:, None]
    product = tl.zeros([SIDE, SIDE], tl.float32)
    for k in range(0, K, DEPTH):
        product = tl.dot(tl.load(x + k), tl.load(weight + k), product)
    product = scale_and_shift(product, outputs, True, None, None, None, None, bias)
    result = activate(product, ACTIVATION, False)
    tl.store(out + rows * N + outputs, result.to(out.dtype.element_ty), rows < M)


@lru_cache(256)
def _fused(rows: int, hidden: int, inputs: int, activation: str) -> Launch | None:
    if inputs % _DEPTH or hidden % _SIDE or inputs > _MOST_INPUTS or hidden * inputs >= 2**31:
        return None
    grid = (triton.cdiv(rows, _SIDE) * (hidden // _SIDE), 1)
    sizes = (rows, hidden, inputs)
    return Launch(
        activated_matmul_kernel, grid, *sizes, activation, _SIDE, _DEPTH, num_warps=8, num_stages=3
    )


def mlp(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    activation: str,
    card: Card,
) -> Tensor:
    hidden, inputs = w1.shape
    b1 = b1 if b1 is None else b1.contiguous()
    suits = card.hopper and x.element_size() == 2 and x.is_contiguous() and w1.is_contiguous()
    if suits and (fused := _fused(x.numel() // inputs, hidden, inputs, activation)):
        h = x.new_empty((*x.shape[:-1], hidden))
        fused(x, w1, b1, h)
    else:
        h = F.linear(x, w1).contiguous()
        activate_in_place(h.view(-1, hidden), b1, activation)
    return F.linear(h, w2, b2)
