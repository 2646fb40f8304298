"""The ops for tensor cores without bf16: the matmuls are in fp16, and all else is in fp32.

A few of Qwen3's activations lie near or beyond fp16's largest value. So each row is scaled to one
length for its matmul, and the product is scaled back in fp32.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from flux2_te.model.torch_ops import TorchOps
from flux2_te.model.weights import Matrix

# No product exceeds this times the length of a weight's row. And fp16 keeps every bit of a value
# that is a millionth of its row's length.
_ROW_LENGTH = 64


@dataclass(frozen=True)
class Fp16Ops(TorchOps):
    def products(self, x: Tensor, matrix: Matrix, dtype: torch.dtype) -> list[Tensor]:
        lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scales = lengths.div_(_ROW_LENGTH).clamp_min_(torch.finfo(x.dtype).tiny)
        rows = torch.div(x, scales, out=torch.empty_like(x, dtype=torch.float16))
        return [self._scaled_product(rows, scales, piece) for piece in matrix.split()]

    def _scaled_product(self, rows: Tensor, scales: Tensor, matrix: Matrix) -> Tensor:
        if rows.is_cpu:  # few have fp16 units, so the sums are made in fp32, as a card's are
            product = self.linear(rows.float(), matrix.weight).half()
        else:
            product = F.linear(rows, matrix.weight)
        if matrix.bias is None:
            return product * scales
        return torch.addcmul(matrix.bias, product, scales)
