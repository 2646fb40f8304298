"""The trunk's ops on a GPU: Triton kernels, with cuBLAS for the matmuls where it is faster."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flux2_te.config.shapes import Config
from flux2_te.kernels import gather, norm
from flux2_te.kernels.activation import gated_activation, scaled
from flux2_te.kernels.attention import attention, tile_for
from flux2_te.kernels.card import Card
from flux2_te.kernels.hopper import matmul
from flux2_te.kernels.hopper.thin_matmul import SIDE
from flux2_te.kernels.hopper.thin_ops import ThinOps
from flux2_te.kernels.rotary import rotate_keys
from flux2_te.model.forward import Quantized, Residual, Unscaled
from flux2_te.model.rotary import Rotary
from flux2_te.model.rows import Rows
from flux2_te.model.weights import Layer, Matrix
from flux2_te.torch_private import scaled_mm


class Bounded(NamedTuple):
    """Q, K and V, with what attention needs to write FP8."""

    qkv: Tensor
    peaks: Tensor


class TritonOps:
    def __init__(self, config: Config, example: Layer, card: Card) -> None:
        self.config = config
        self.card = card
        self.thin = ThinOps.of(config, example, card)
        self._one = example.mlp_norm.new_ones((), dtype=torch.float32)

    def for_rows(self, count: int) -> "TritonOps | ThinOps":
        return self.thin if self.thin and count <= SIDE else self

    def operand(
        self, x: Residual, norm_weight: Tensor | None, matrix: Matrix
    ) -> Tensor | Quantized:
        """`x`, normed if there is a norm weight, as `matrix` takes it."""
        if matrix.scales is not None:
            return norm.quantize(x, norm_weight, self.config.eps, matrix.anchor)
        return self.read(x, norm_weight)

    def cublas(self, h: Tensor | Quantized, matrix: Matrix) -> Tensor | Unscaled:
        if not isinstance(h, Quantized):
            return F.linear(h, matrix.weight, matrix.bias)
        # With no scales cuBLAS is faster than with row scales, and it is built for every card.
        operands = h.codes, matrix.weight.T, self._one, self._one
        product = scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=True)
        return Unscaled(product, h.scales, matrix, h.shares)

    def qkv(self, x: Residual, layer: Layer, rotary: Rotary, rows: Rows) -> Tensor | Bounded:
        matrix = layer.qkv
        card = self.card
        count = len(x.total)
        h = self.operand(x, layer.attention_norm, matrix)
        fp8 = matrix.scales is not None
        padded = count == rows.longest * len(rows.spans)  # with no rows to skip, cuBLAS is faster
        pays = fp8 or (padded and matmul.fills_card(count, matrix, card))
        if pays and matmul.suits(matrix, card):
            qkv = x.total.new_empty(count, len(matrix.weight))
            matmul.qkv_matmul(h, matrix, qkv, self.config.q_width, rows, card)
        else:
            qkv = scaled(self.cublas(h, matrix))
        peaks = rotate_keys(qkv, layer.k_norm, rotary, rows, self.config, fp8)
        return qkv if peaks is None else Bounded(qkv, peaks)

    def attend(
        self, qkv: Tensor | Bounded, layer: Layer, rotary: Rotary, rows: Rows
    ) -> Tensor | Quantized:
        qkv, peaks = qkv if isinstance(qkv, Bounded) else (qkv, None)
        head_bytes = self.config.head_size * qkv.element_size()
        tile = tile_for(head_bytes, self.card.hopper, rows.longest)
        return attention(qkv, layer.q_norm, rotary, rows, self.config, tile, layer.past, peaks)

    def gate(self, x: Residual, layer: Layer) -> Tensor | Quantized:
        matrix = layer.gate_up
        config = self.config
        h = self.operand(x, layer.mlp_norm, matrix)
        if not matmul.suits(matrix, self.card):
            return gated_activation(self.cublas(h, matrix), config.activation, layer.down.anchor)
        out = x.total.new_empty(len(x.total), config.mlp_width)
        matmul.gated_matmul(h, matrix, out, config.activation, self.card)
        return out

    def add_product(self, x: Residual, h: Tensor | Quantized, matrix: Matrix) -> None:
        total = norm.settle(x)
        card = self.card
        h = h if isinstance(h, Quantized) else self.operand(Residual(h), None, matrix)
        if not isinstance(h, Quantized) and matrix.bias is None:
            total.addmm_(h, matrix.weight.T)  # so few columns fill the card badly in Triton
        elif matmul.suits(matrix, card) and matmul.fills_card(len(total), matrix, card):
            matmul.add_matmul(h, matrix, total, card)
        elif isinstance(product := self.cublas(h, matrix), Unscaled):
            x.pending = product
        else:
            total += product

    def settled(self, x: Residual) -> Tensor:
        return norm.settle(x)

    def read(self, x: Residual, norm_weight: Tensor | None) -> Tensor:
        if norm_weight is None:
            return norm.settle(x)
        return norm.rms_norm(x, norm_weight, self.config.eps)

    def tap(self, x: Residual, norm_weight: Tensor | None, out: Tensor, last: bool = True) -> None:
        norm.tap(x, out, last, partial(norm.run, x, norm_weight, self.config.eps))

    gather_rows = staticmethod(gather.gather_rows)
