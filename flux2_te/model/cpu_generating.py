"""The torch ops for new tokens on a CPU, whose matmuls wait only for memory."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from flux2_te.model import cpu_matmul, int8
from flux2_te.model.cpu_int8 import PackedWeight, most_rows_when_packed
from flux2_te.model.rows import Rows
from flux2_te.model.torch_ops import TorchOps
from flux2_te.model.weights import Layer, Matrix


@dataclass(frozen=True)
class CpuGeneratingOps(TorchOps):
    may_round_one_row: bool = False  # to bf16, in which it is multiplied sooner than in fp32
    packs_int8: bool = False  # for which the weights must stay where they are
    _packed: dict[int, PackedWeight] = field(default_factory=dict)  # by the weights' address

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return cpu_matmul.linear(x, weight, self.may_round_one_row)

    def project_qkv(self, h: Tensor, layer: Layer, rows: Rows) -> Tensor:
        """Every row is a key. Only whole matrices are multiplied, so each is packed once."""
        return self.project(h, layer.qkv, layer.mlp_norm.dtype)

    def products(self, x: Tensor, matrix: Matrix, dtype: torch.dtype) -> list[Tensor]:
        if not (self.packs_int8 and len(x) <= most_rows_when_packed()):
            return super().products(x, matrix, dtype)
        codes, scales = int8.quantize_rows(x)
        sums = [self._pack(weight).sums(codes) for weight in matrix.pieces()]
        return int8.scaled(sums, scales, matrix)

    def _pack(self, weight: Tensor) -> PackedWeight:
        address = weight.data_ptr()
        if address not in self._packed:
            self._packed[address] = PackedWeight(weight)
        return self._packed[address]
