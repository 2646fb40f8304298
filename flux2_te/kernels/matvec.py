"""One row times a matrix, which is all that a new token of one text needs. Memory is its limit.

Thousands of small programs each read a few of the matrix's rows, one step ahead of their sums. The
RMSNorm before the product and the activation or the addition after it are in the same kernel.

For INT8, a small kernel first norms, rotates and rounds the row. Each chunk of 256 values has its
own scale, so that no program waits for the whole row's peak.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flux2_te.config.shapes import rotation_group
from flux2_te.kernels.activation import activate
from flux2_te.kernels.hopper.overlap import admit_next, launch_options, wait
from flux2_te.kernels.int8_rows import to_int8
from flux2_te.kernels.launch import launch
from flux2_te.kernels.matmul import weight_rows
from flux2_te.model.weights import Matrix
from flux2_te.planning.machine import is_interpreted

CHUNK = 256
_CHUNK = tl.constexpr(CHUNK)


@triton.jit
def quantize_chunks_kernel(
    x,
    norm_weight,
    codes,
    scales,
    eps,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROTATION: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    chunk = tl.program_id(0)
    columns = chunk * _CHUNK + tl.arange(0, _CHUNK)
    inside = columns < WIDTH
    if norm_weight is not None:
        norm_weights = tl.load(norm_weight + columns, inside, 0.0).to(tl.float32)
    admit_next(OVERLAP)  # first, so that the product reads its weights during the kernel before
    wait(OVERLAP)
    y = tl.load(x + columns, inside, 0.0).to(tl.float32)
    factor = 1.0
    if norm_weight is not None:
        whole = tl.arange(0, BLOCK)
        row = tl.load(x + whole, whole < WIDTH, 0.0)
        factor = tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
        y *= norm_weights
    ARITHMETIC: tl.constexpr = (x if norm_weight is None else norm_weight).dtype.element_ty
    tl.store(codes + columns, to_int8(y, factor, scales + chunk, ROTATION, ARITHMETIC), inside)


@triton.jit
def _dot_of_bytes(a, b, HAS_DP4A: tl.constexpr):
    """Returns the sums of the products of the four signed bytes in each pair of words."""
    if HAS_DP4A:
        return tl.inline_asm_elementwise(
            "dp4a.s32.s32 $0, $1, $2, 0;", "=r,r,r", [a, b], tl.int32, True, 1
        )
    else:
        sums = tl.zeros_like(a)
        for shift in tl.static_range(0, 32, 8):
            sums += (a << shift >> 24) * (b << shift >> 24)
        return sums


@triton.jit
def matvec_kernel(
    x,
    x_scales,
    norm_weight,
    weight,
    weight_scales,
    bias,
    out,
    eps,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HAS_DP4A: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """INT8 comes as words of four codes, which K then counts."""
    GATED: tl.constexpr = ACTIVATION is not None
    BLOCK_N: tl.constexpr = WIDTH // 2 if GATED else WIDTH
    n = tl.program_id(0) * BLOCK_N
    lines = weight_rows(tl.arange(0, WIDTH), n, N, GATED)
    outputs = n + tl.arange(0, BLOCK_N)
    depths = tl.arange(0, BLOCK_K)[None, :]
    weights = weight + (lines[:, None] * K + depths)
    coming = tl.load(weights, depths < K, 0)
    if weight_scales is not None:
        scales = tl.load(weight_scales + lines)
    wait(OVERLAP)
    admit_next(OVERLAP)
    if ADD:
        before = tl.load(out + outputs, outputs < N, 0.0)
    # A thread loads four words of INT8, and adds them up before it scales them.
    SUMS: tl.constexpr = BLOCK_K if x_scales is None else BLOCK_K // 4
    sums = tl.zeros([WIDTH, SUMS], tl.float32)
    squares = tl.zeros([1, BLOCK_K], tl.float32)
    for k in range(0, K, BLOCK_K):
        current = coming
        coming = tl.load(weights + k + BLOCK_K, depths < K - BLOCK_K - k, 0)
        inside = depths < K - k
        values = tl.load(x + k + depths, inside, 0)
        if x_scales is not None:
            words = k + 4 * tl.arange(0, SUMS)[None, :]
            chunk_scales = tl.load(x_scales + words // (_CHUNK // 4), words < K, 0.0)
            dots = _dot_of_bytes(current, values, HAS_DP4A).reshape(WIDTH, SUMS, 4)
            sums += tl.sum(dots, 2).to(tl.float32) * chunk_scales
        else:
            values = values.to(tl.float32)
            if norm_weight is not None:
                squares += values * values
                values *= tl.load(norm_weight + k + depths, inside, 0.0).to(tl.float32)
            sums += current.to(tl.float32) * values

    result = tl.sum(sums, 1)
    if norm_weight is not None:
        result *= tl.rsqrt(tl.sum(squares) / K + eps)
    if weight_scales is not None:
        result *= scales
    if bias is not None:
        result += tl.load(bias + lines).to(tl.float32)
    if GATED:
        gates, ups = result.reshape(BLOCK_N, 2).split()
        result = activate(gates, ACTIVATION, False) * ups
    if ADD:
        result += before
    tl.store(out + outputs, result.to(out.dtype.element_ty), outputs < N)


class Strip(NamedTuple):
    """What a program reads of the matrix in each step."""

    rows: int
    depth_bytes: int
    warps: int


STRIP = Strip(rows=4, depth_bytes=1024, warps=1)
INT8_STRIP = Strip(rows=8, depth_bytes=512, warps=1)
ADDING_STRIP = Strip(rows=4, depth_bytes=2048, warps=4)  # those have few and long rows


def quantize_chunks(
    x: Tensor, norm_weight: Tensor | None, eps: float, overlaps: bool
) -> tuple[Tensor, Tensor]:
    """Returns the INT8 codes of one row, and each chunk's scale."""
    width = x.shape[1]
    codes = x.new_empty(x.shape, dtype=torch.int8)
    scales = x.new_empty(triton.cdiv(width, CHUNK), dtype=torch.float32)
    launch(
        quantize_chunks_kernel,
        (len(scales),),
        x,
        norm_weight,
        codes,
        scales,
        eps,
        WIDTH=width,
        BLOCK=triton.next_power_of_2(width),
        ROTATION=rotation_group(width),
        num_warps=4,
        **launch_options(overlaps),
    )
    return codes, scales


def matvec(
    x: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    matrix: Matrix,
    out: Tensor,
    activation: str | None = None,
    add: bool = False,
    overlaps: bool = False,
) -> None:
    """Writes or adds to `out` the product of `x`, or of its RMSNorm if there is a norm weight.

    With an activation the matrix is gate and up. If it `overlaps`, it reads the matrix before the
    kernel before has ended, so that one must not write it.
    """
    weight = matrix.weight
    scales = None
    strip = STRIP
    if matrix.is_int8:
        strip = INT8_STRIP
        x, scales = quantize_chunks(x, norm_weight, eps, overlaps)
        norm_weight = None
        x = x.view(torch.int32)
        weight = weight.view(torch.int32)
    if add:
        strip = ADDING_STRIP
    launch(
        matvec_kernel,
        (triton.cdiv(len(weight), strip.rows),),
        x,
        scales,
        norm_weight,
        weight,
        matrix.scales,
        matrix.bias,
        out,
        eps,
        N=out.shape[1],
        K=x.shape[1],
        ACTIVATION=activation,
        ADD=add,
        WIDTH=strip.rows,
        BLOCK_K=strip.depth_bytes // weight.element_size(),
        HAS_DP4A=not (torch.version.hip or is_interpreted()),
        num_warps=strip.warps,
        num_stages=1,
        **launch_options(overlaps),
    )
