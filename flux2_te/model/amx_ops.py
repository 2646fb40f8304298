"""The torch ops for bf16 on a CPU with AMX, which leave out every pass over the rows that they can.

oneDNN rearranges a matmul's second operand in every call. With the MLP's rows in columns, that is
the rows, which are far smaller than the weights. Many cores share that work well, so for many rows
they keep the usual layout, and have oneDNN apply SwiGLU as it writes.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flux2_te.model.amx_attention import Geometry, Raw, attention
from flux2_te.model.forward import Residual
from flux2_te.model.rotary import Rotary
from flux2_te.model.rows import Rows
from flux2_te.model.torch_ops import MOST_SCORES, TorchOps, gated, rms_norm
from flux2_te.model.weights import Layer, Matrix


def _onednn_fuses(x: Tensor) -> bool:
    """torch can be built without it, and it can be told to leave a CPU's bf16 alone."""
    return torch.backends.mkldnn.is_available() and (
        x.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def _linear(x: Tensor, matrix: Matrix) -> Tensor:
    return F.linear(x, matrix.weight, matrix.bias)


def _products(matrix: Matrix, columns: Tensor) -> list[Tensor]:
    products = [piece @ columns for piece in matrix.pieces()]
    return products if matrix.bias is None else [products[0].add_(matrix.bias[:, None])]


@dataclass(frozen=True)
class AmxOps(TorchOps):
    in_columns: bool = False
    _geometries: dict[int, Geometry] = field(default_factory=dict)  # by the rotary table

    def for_rows(self, count: int) -> "AmxOps":
        """They then serve that one batch."""
        return AmxOps(self.config, self.wide_stream, count <= 128 or torch.get_num_threads() <= 2)

    def _normed(self, x: Residual, gain: Tensor) -> Tensor:
        return rms_norm(x.total, gain, self.config.eps).to(gain.dtype)

    def qkv(self, x: Residual, layer: Layer, rotary: Rotary, rows: Rows) -> Any:
        config = self.config
        if config.interleaved or rows.longest**2 > MOST_SCORES:
            return super().qkv(x, layer, rotary, rows)
        h, q, kv = self._normed(x, layer.attention_gain), config.q_width, config.kv_width
        if id(rotary) not in self._geometries:
            self._geometries[id(rotary)] = Geometry.of(rows, len(h), rotary, h.dtype)
        geometry = self._geometries[id(rotary)]
        parts = [layer.qkv.part(at, at + kv) for at in (q, q + kv)]
        kept = [[_linear(h[sight.key_rows], part) for part in parts] for sight in geometry.sights]
        return Raw(_linear(h, layer.qkv.part(0, q)), kept, geometry)

    def attend(self, qkv: Tensor | Raw, layer: Layer, rotary: Rotary, rows: Rows) -> Tensor:
        if isinstance(qkv, Raw):
            return attention(qkv, layer, self.config)
        return super().attend(qkv, layer, rotary, rows)

    def gate(self, x: Residual, layer: Layer) -> Tensor:
        h, config = self._normed(x, layer.mlp_gain), self.config
        if self.in_columns:
            products = _products(layer.gate_up, h.T.contiguous())
            gates, ups = products if products[1:] else products[0].chunk(2)
            return gated(gates, ups, config.activation).T
        gate, up = (layer.gate_up.part(at, at + config.mlp_width) for at in (0, config.mlp_width))
        if config.activation != "silu" or not _onednn_fuses(h):
            return gated(_linear(h, gate), _linear(h, up), config.activation)
        fused = torch.ops.mkldnn._linear_pointwise
        gates = fused(h, gate.weight, gate.bias, "swish", [], "")
        return fused.binary(h, gates, up.weight, up.bias, "mul")

    def add_product(self, x: Residual, h: Tensor, matrix: Matrix) -> None:
        if self.wide_stream:
            x.total = x.total.float()
        x.total += _linear(h, matrix) if h.is_contiguous() else _products(matrix, h.T)[0].T
