"""The torch ops for bf16 on a CPU with AMX, where the MLP's rows lie in columns.

oneDNN rearranges a matmul's second operand in every call. This way round that is the rows, which
are far smaller than the weights. Many cores share that work well, and then lose by this layout.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from flux2_te.model.forward import Residual
from flux2_te.model.torch_ops import TorchOps, gated, rms_norm
from flux2_te.model.weights import Layer, Matrix


def _products(matrix: Matrix, columns: Tensor) -> list[Tensor]:
    products = [piece @ columns for piece in matrix.pieces()]
    return products if matrix.bias is None else [products[0].add_(matrix.bias[:, None])]


@dataclass(frozen=True)
class AmxOps(TorchOps):
    def for_rows(self, count: int) -> TorchOps:
        pays = count <= 128 or torch.get_num_threads() <= 2
        return self if pays else TorchOps(self.config, self.wide_stream)

    def gate(self, x: Residual, layer: Layer) -> Tensor:
        h = rms_norm(x.total, layer.mlp_gain, self.config.eps).bfloat16()
        products = _products(layer.gate_up, h.T.contiguous())
        gates, ups = products if products[1:] else products[0].chunk(2)
        return gated(gates, ups, self.config.activation).T

    def add_product(self, x: Residual, h: Tensor, matrix: Matrix) -> None:
        if h.is_contiguous():  # attention's
            super().add_product(x, h, matrix)
        else:
            x.total += _products(matrix, h.T)[0].T
