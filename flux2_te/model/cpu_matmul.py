"""Floating-point matmuls on a CPU, straight from weights in the type that their file has."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flux2_te.planning import cpu
from flux2_te.torch_private import onednn_linear

_CONVERTED_AT_ONCE = 2**21  # weights, which are still in the CPU's cache when they multiply
_FEW_ROWS = 64  # up to which it is quicker to have the rows rearranged than the weights
_HAS_BF16_GEMV = torch.__version__ >= "2.6"  # which sums in fp32, on any CPU


def _product(x: Tensor, weight: Tensor) -> Tensor:
    if x.dtype != torch.float32 or not cpu.has_onednn():
        return F.linear(x, weight)
    multiply = onednn_linear if cpu.onednn_is_quickest_in_fp32() else F.linear
    if len(x) <= _FEW_ROWS:
        return multiply(weight, x).T.contiguous()
    return multiply(x, weight)


def rows_in_a_chunk(weight: Tensor, values: int) -> int:
    """Returns how many of a weight's rows hold about this many values, in whole blocks of 64."""
    return max(values // weight.shape[1] // 64, 1) * 64


def _converted_product(x: Tensor, weight: Tensor) -> Tensor:
    step = rows_in_a_chunk(weight, _CONVERTED_AT_ONCE)
    buffer = x.new_empty(min(step, len(weight)), weight.shape[1])
    out = x.new_empty(len(x), len(weight))
    for chunk, columns in zip(weight.split(step), out.split(step, 1), strict=True):
        columns.copy_(_product(x, buffer[: len(chunk)].copy_(chunk)))
    return out


def _one_row_product(x: Tensor, weight: Tensor) -> Tensor:
    """Where a CPU has bf16, torch gives even one row to oneDNN, which takes twice as long for it.

    The switch is the whole process's, so it is off for this one product alone.
    """
    if not (cpu.has_bf16() and torch.backends.mkldnn.enabled):
        return F.linear(x, weight)
    onednn: Any = torch.backends.mkldnn
    onednn.enabled = False
    try:
        return F.linear(x, weight)
    finally:
        onednn.enabled = True


def linear(x: Tensor, weight: Tensor, may_round_one_row: bool = False) -> Tensor:
    """Returns x @ weight.T in the type of `x`, which is bf16 or fp32.

    One row waits only for memory, so it is quickest in bf16 if the weights are. An fp32 row is
    rounded to that only with `may_round_one_row`.
    """
    dtype = x.dtype
    may_be_bf16 = may_round_one_row or dtype == torch.bfloat16
    if len(x) == 1 and may_be_bf16 and weight.dtype == torch.bfloat16 and _HAS_BF16_GEMV:
        return _one_row_product(x.bfloat16(), weight).to(dtype)
    if dtype == torch.bfloat16 and not cpu.has_bf16():  # torch would take several times as long
        x = x.float()
    product = _product if weight.dtype == x.dtype else _converted_product
    return product(x.contiguous(), weight).to(dtype)
