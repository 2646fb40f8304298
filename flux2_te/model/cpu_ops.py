"""The torch ops for a CPU with quick matmuls: a leaner attention, and for few rows another layout.

oneDNN rearranges a matmul's second operand in every call. With the MLP's rows in columns, that is
the rows, which are far smaller than the weights. For many rows, turning them costs more.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from flux2_te.model.cpu_attention import Geometry, Raw, attention
from flux2_te.model.forward import Residual
from flux2_te.model.rotary import Rotary
from flux2_te.model.rows import Rows
from flux2_te.model.torch_ops import MOST_SCORES, TorchOps, gated, gates_and_ups, rms_norm
from flux2_te.model.weights import Layer, Matrix


def _product_in_columns(matrix: Matrix, columns: Tensor) -> Tensor:
    product = matrix.weight @ columns
    return product if matrix.bias is None else product.add_(matrix.bias[:, None])


@dataclass(frozen=True)
class CpuOps(TorchOps):
    in_columns: bool = False
    _geometries: dict[int, Geometry] = field(default_factory=dict)  # by the rotary table

    def for_rows(self, count: int) -> "CpuOps":
        """Returns ops for one batch of `count` rows."""
        return CpuOps(self.config, self.wide_stream, in_columns=count <= 128)

    def qkv(self, x: Residual, layer: Layer, rotary: Rotary, rows: Rows) -> Any:
        config = self.config
        dtype = layer.attention_norm.dtype
        if rows.longest**2 > MOST_SCORES:
            return super().qkv(x, layer, rotary, rows)
        if id(rotary) not in self._geometries:
            self._geometries[id(rotary)] = Geometry.of(rows, len(x.total), rotary, dtype)
        geometry = self._geometries[id(rotary)]
        h = rms_norm(x.total, layer.attention_norm, config.eps).to(dtype)
        k_start = config.q_width
        v_start = k_start + config.kv_width
        q_matrix = layer.qkv.part(0, k_start)
        k_matrix = layer.qkv.part(k_start, v_start)
        v_matrix = layer.qkv.part(v_start, v_start + config.kv_width)
        keys_and_values = [
            [self.project(h[span.key_rows], matrix, dtype) for matrix in (k_matrix, v_matrix)]
            for span in geometry.span_keys
        ]
        return Raw(self.project(h, q_matrix, dtype), keys_and_values, geometry)

    def attend(self, qkv: Tensor | Raw, layer: Layer, rotary: Rotary, rows: Rows) -> Tensor:
        if isinstance(qkv, Raw):
            return attention(qkv, layer, self.config)
        return super().attend(qkv, layer, rotary, rows)

    def gate(self, x: Residual, layer: Layer) -> Tensor:
        if layer.gate_up.weight.dtype != torch.bfloat16 or not self.in_columns:
            return super().gate(x, layer)
        h = rms_norm(x.total, layer.mlp_norm, self.config.eps).bfloat16()
        columns = h.T.contiguous()
        products = [_product_in_columns(piece, columns) for piece in layer.gate_up.split()]
        gates, ups = gates_and_ups(products, axis=0)
        return gated(gates, ups, self.config.activation).T

    def add_product(self, x: Residual, h: Tensor, matrix: Matrix) -> None:
        if h.is_contiguous():
            super().add_product(x, h, matrix)
        else:
            x.total += _product_in_columns(matrix, h.T).T
