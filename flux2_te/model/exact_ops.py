"""The torch ops in fp32, whatever type the weights have. They serve a few rows at load time."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from flux2_te.model import cpu_matmul
from flux2_te.model.anchors import PAD_POSITIONS
from flux2_te.model.int8 import rotated
from flux2_te.model.rows import Rows
from flux2_te.model.torch_ops import VALUES_AT_ONCE, TorchOps
from flux2_te.model.weights import Layer, Matrix


def _widened_product(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_cpu:
        return cpu_matmul.linear(x, weight)
    step = max(VALUES_AT_ONCE // x.shape[1], 1)
    return torch.cat([F.linear(x, chunk.float()) for chunk in weight.split(step)], 1)


@dataclass(frozen=True)
class ExactOps(TorchOps):
    """Where a matrix has an anchor, they fill it from the last rows, which must be pad rows."""

    cuda_attention: ClassVar = [SDPBackend.MATH]  # a fused kernel takes longer to load than to run

    def project_qkv(self, h: Tensor, layer: Layer, rows: Rows) -> Tensor:
        return self.project(h, layer.qkv, torch.float32)

    def products(self, x: Tensor, matrix: Matrix, dtype: torch.dtype) -> list[Tensor]:
        anchor = matrix.anchor
        if anchor:
            usual_input = F.normalize(x[-len(PAD_POSITIONS) :]).sum(0)
            anchor.row.copy_(F.normalize(usual_input, dim=0))
            x = torch.cat([x, anchor.row[None].float()])
        if matrix.is_int8:
            x = rotated(x)
        product = torch.cat([_widened_product(x, piece) for piece in matrix.pieces()], 1)
        if matrix.scales is not None:
            product *= matrix.scales
        if anchor:
            anchor.product.copy_(product[-1])
            product = product[:-1]
        if matrix.bias is not None:
            product = product + matrix.bias
        return [product]
