"""Multiplies a few rows by matrices that stay packed, so a new token reads only the files' bytes.

A thread decodes groups of 16 columns in its registers, and sums in fp32. Each row of the input
decodes the weights again, so for more rows it is quicker to decode them once and use `matmul.py`.
A rotation is its own transpose, so rotated weights stay as they are and the input is rotated.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from flux2_te.kernels.int8_rows import rotated
from flux2_te.kernels.launch import launch
from flux2_te.kernels.unpack import Coded, decoded, element, stored_row
from flux2_te.kernels.unrotate import int8_codes, scale_stride

OUTPUTS = 4  # for each program
GROUPS = 64  # in each of its steps, one for each thread


@triton.jit
def rotate_kernel(x, out, width, GROUP: tl.constexpr):
    columns = tl.program_id(1) * 256 + tl.arange(0, 256)
    places = tl.program_id(0) * width + columns
    values = tl.load(x + places, columns < width, 0.0)
    tl.store(out + places, rotated(values, GROUP, tl.float32), columns < width)


@triton.jit(do_not_specialize=["outputs", "out_stride"])
def packed_matmul_kernel(
    x,
    codes,
    scales,
    third_part,
    fourth_part,
    bias,
    out,
    outputs,
    out_stride,
    width,
    KIND: tl.constexpr,
    HEAD: tl.constexpr,
    BITS: tl.constexpr,
    SCALED_TOGETHER: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    WORD: tl.constexpr,
    ADD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
):
    # Loads are flat, so that a thread has one group of every output in any release of Triton.
    pairs = tl.arange(0, OUTPUTS * GROUPS)
    first_output = tl.program_id(0) * OUTPUTS
    row = stored_row(tl.minimum(first_output + pairs // GROUPS, outputs - 1), HEAD)
    inputs = x + tl.program_id(1) * width
    groups = tl.cdiv(width, 16)
    sums = tl.zeros([OUTPUTS, GROUPS], tl.float32)
    for first in range(0, groups, GROUPS):
        group = first + pairs % GROUPS
        has_group = group < groups
        start = (first + tl.arange(0, GROUPS)) * 16
        for j in tl.static_range(16):
            inside = has_group if WORD > 1 else group * 16 + j < width
            if KIND == "int8":
                weights = int8_codes(
                    codes,
                    third_part,
                    fourth_part,
                    row,
                    width,
                    group,
                    j,
                    inside,
                    BITS,
                    SCALED_TOGETHER,
                    WORD,
                )
            else:
                weights = decoded(
                    codes,
                    scales,
                    third_part,
                    fourth_part,
                    row,
                    width,
                    group,
                    j,
                    has_group,
                    inside,
                    KIND,
                    WORD,
                )
            if WORD == 1:  # a row's spare codes may be anything
                weights = tl.where(inside, weights, 0.0)
            has_input = start < width if WORD > 1 else start + j < width
            values = element(inputs + start, j, has_input, WORD).to(tl.float32)
            if KIND == "nvfp4" and fourth_part is not None:  # the columns' smoothing, only once
                values *= element(fourth_part + start, j, has_input, WORD).to(tl.float32)
            sums += weights.reshape(OUTPUTS, GROUPS) * values[None, :]
    result = tl.sum(sums, 1)
    target = first_output + tl.arange(0, OUTPUTS)
    is_output = target < outputs
    if KIND == "int8":
        result *= tl.load(scales + target * SCALE_STRIDE, is_output, 0.0).to(tl.float32)
    if bias is not None:
        result += tl.load(bias + target, is_output, 0.0).to(tl.float32)
    places = out + tl.program_id(1) * out_stride + target
    if ADD:
        result += tl.load(places, is_output, 0.0).to(tl.float32)
    tl.store(places, result.to(out.dtype.element_ty), is_output)


def _rotated(x: Tensor, group: int) -> Tensor:
    count, width = x.shape
    out = x.new_empty(count, width, dtype=torch.float32)
    launch(rotate_kernel, (count, triton.cdiv(width, 256)), x, out, width, group, num_warps=2)
    return out


def packed_matmul(
    pieces: Sequence[tuple[Coded, Tensor | None]], x: Tensor, out: Tensor, add: bool
) -> None:
    """Writes or adds `x @ weight.T + bias` to `out`. The pieces' outputs lie side by side."""
    inputs = {1: x}  # by their rotation
    start = 0
    for coded, bias in pieces:
        outputs, width = coded.shape
        if coded.rotation not in inputs:
            inputs[coded.rotation] = _rotated(x, coded.rotation)
        launch(
            packed_matmul_kernel,
            (triton.cdiv(outputs, OUTPUTS), len(x)),
            inputs[coded.rotation],
            *coded.parts,
            bias,
            out[:, start:],
            outputs,
            out.stride(0),
            width,
            KIND=coded.kind.removesuffix(" smoothed"),
            HEAD=coded.head,
            BITS=coded.bits,
            SCALED_TOGETHER=coded.scaled_together,
            SCALE_STRIDE=scale_stride(coded) if coded.kind == "int8" else 0,
            WORD=1 if width % 16 else 8,
            ADD=add,
            OUTPUTS=OUTPUTS,
            GROUPS=GROUPS,
            num_warps=GROUPS // 32,
        )
        start += outputs
