"""A plain feed-forward block, from the trunk's kernels.

On Hopper the first matmul adds the bias and activates its fp32 accumulator. Elsewhere, and in fp32,
one kernel does both to cuBLAS's product. The second matmul is cuBLAS's, with its own fused bias.
"""

import torch.nn.functional as F
from torch import Tensor

from flux2_te.kernels import matmul
from flux2_te.kernels.activation import activate_in_place
from flux2_te.kernels.card import Card
from flux2_te.model.weights import Matrix


def _tma_reads(matrix: Tensor) -> bool:
    return matrix.stride() == (matrix.shape[1], 1) and matrix.data_ptr() % 16 == 0


def mlp(x: Tensor, first: Matrix, second: Matrix, activation: str, card: Card) -> Tensor:
    rows, weight = x.reshape(-1, x.shape[-1]), first.weight
    first = Matrix(weight, None if first.bias is None else first.bias.contiguous())
    if (
        matmul.suits(first, card)
        and matmul.fills_card(len(rows), first, matmul.WIDE, card)
        and _tma_reads(rows)
        and _tma_reads(weight)
    ):
        h = rows.new_empty(len(rows), len(weight))
        matmul.activated_matmul(rows, first, h, activation, card)
    else:
        h = F.linear(rows, weight)
        activate_in_place(h, first.bias, activation)
    return F.linear(h, second.weight, second.bias).view(*x.shape[:-1], len(second.weight))
