"""The trunk's ops on a GPU: Triton kernels, with cuBLAS for the matmuls where it is faster."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flux2_te.config.shapes import Config
from flux2_te.kernels import matmul, norm
from flux2_te.kernels.activation import gated_activation, scaled
from flux2_te.kernels.attention import attention
from flux2_te.kernels.card import Card
from flux2_te.kernels.rotary import rotate_keys
from flux2_te.kernels.thin_matmul import SIDE
from flux2_te.kernels.thin_ops import ThinOps
from flux2_te.model.forward import Quantized, Residual, Unscaled
from flux2_te.model.rotary import Rotary
from flux2_te.model.rows import Rows
from flux2_te.model.weights import Layer, Matrix


class Bounded(NamedTuple):
    """Q, K and V, with what attention needs to write FP8."""

    qkv: Tensor
    peaks: Tensor


class TritonOps:
    def __init__(self, config: Config, example: Layer, card: Card) -> None:
        self.config, self.card, self.thin = config, card, ThinOps.of(config, example, card)
        self._one = example.mlp_gain.new_ones((), dtype=torch.float32)

    def for_rows(self, count: int) -> "TritonOps | ThinOps":
        return self.thin if self.thin and count <= SIDE else self

    def operand(
        self, x: Residual, gain: Tensor | None, matrix: Matrix
    ) -> tuple[Tensor, Tensor | None]:
        """`x`, normed if there is a gain, in the type that `matrix` takes, and its FP8 scales."""
        if matrix.scales is not None:
            return norm.quantize(x, gain, self.config.eps)
        return self.read(x, gain), None

    def cublas(self, h: Tensor, scales: Tensor | None, matrix: Matrix) -> Tensor | Unscaled:
        if scales is None:
            return F.linear(h, matrix.weight, matrix.bias)
        # With no scales cuBLAS is faster than with row scales, and it is built for every card.
        product = torch._scaled_mm(
            h, matrix.weight.T, self._one, self._one, out_dtype=torch.bfloat16, use_fast_accum=True
        )
        return Unscaled(product, scales, matrix)

    def qkv(self, x: Residual, layer: Layer, rotary: Rotary, rows: Rows) -> Tensor | Bounded:
        matrix, card = layer.qkv, self.card
        h, scales = self.operand(x, layer.attention_gain, matrix)
        if matmul.suits(matrix, card) and (
            scales is not None or matmul.fills_card(len(h), matrix, card)
        ):
            qkv = x.total.new_empty(len(h), len(matrix.weight))
            matmul.qkv_matmul(h, scales, matrix, qkv, self.config.q_width, rows, card)
        else:
            qkv = scaled(self.cublas(h, scales, matrix))
        peaks = rotate_keys(qkv, layer.k_gain, rotary, rows, self.config, scales is not None)
        return qkv if peaks is None else Bounded(qkv, peaks)

    def attend(
        self, qkv: Tensor | Bounded, layer: Layer, rotary: Rotary, rows: Rows
    ) -> Tensor | Quantized:
        qkv, peaks = qkv if isinstance(qkv, Bounded) else (qkv, None)
        return attention(qkv, layer.q_gain, rotary, rows, self.config, None, layer.prefix, peaks)

    def gate(self, x: Residual, layer: Layer) -> Tensor | Quantized:
        h, scales = self.operand(x, layer.mlp_gain, layer.gate_up)
        if not matmul.suits(layer.gate_up, self.card):
            return gated_activation(self.cublas(h, scales, layer.gate_up), self.config.activation)
        out = h.new_empty(len(h), self.config.mlp_width)
        return matmul.gated_matmul(h, scales, layer.gate_up, out, self.config.activation, self.card)

    def add_product(self, x: Residual, h: Tensor | Quantized, matrix: Matrix) -> None:
        total, card = norm.settle(x), self.card
        h, scales = h if isinstance(h, Quantized) else self.operand(Residual(h), None, matrix)
        if scales is None and matrix.bias is None:
            total.addmm_(h, matrix.weight.T)
        elif matmul.suits(matrix, card) and matmul.fills_card(len(h), matrix, card):
            matmul.add_matmul(h, scales, matrix, total, card)
        elif isinstance(product := self.cublas(h, scales, matrix), Unscaled):
            x.pending = product
        else:
            total += product

    def read(self, x: Residual, gain: Tensor | None) -> Tensor:
        if gain is None:
            return norm.settle(x)
        return norm.rms_norm(x, gain, self.config.eps)

    def tap(self, x: Residual, gain: Tensor | None, out: Tensor) -> None:
        out.copy_(self.read(x, gain))
