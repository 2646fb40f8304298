"""The trunk's ops on every card's own matmul: for INT8, and for writing text."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from flux2_te.config.shapes import Config
from flux2_te.kernels import gather, norm
from flux2_te.kernels.activation import gated_activation
from flux2_te.kernels.attention import ONE_ROW, AttentionTile, attention
from flux2_te.kernels.card import Card
from flux2_te.kernels.matmul import ADDING_TILES, TILES, Tile, Tiles, matmul
from flux2_te.kernels.rotary import rotate_keys
from flux2_te.model.forward import Quantized, Residual
from flux2_te.model.rotary import Rotary
from flux2_te.model.rows import Rows
from flux2_te.model.weights import Layer, Matrix, PackedMatrix


def _stream(x: Residual) -> Tensor:
    """Returns the stream in fp32. Rounding it to bf16 would double INT8's error in pad rows."""
    if x.total.dtype != torch.float32:
        x.total = x.total.new_empty(x.total.shape, dtype=torch.float32).copy_(x.total)
    return x.total


@dataclass(frozen=True)
class FusedOps:
    config: Config
    card: Card
    attention_tile: AttentionTile
    size: int | None = None  # which of `Tiles` every matmul takes, whatever its rows

    def for_rows(self, count: int) -> "FusedOps":
        return self

    def _normed(self, x: Residual, norm_weight: Tensor, matrix: Matrix) -> Tensor | Quantized:
        if matrix.is_int8:
            return norm.quantize_int8(_stream(x), norm_weight, self.config.eps)
        return self.read(x, norm_weight)

    def _tile(self, tiles: Tiles, out: Tensor, matrix: Matrix) -> Tile:
        return tiles.choose(len(out), matrix, self.card) if self.size is None else tiles[self.size]

    def qkv(self, x: Residual, layer: Layer, rotary: Rotary, rows: Rows) -> Tensor:
        matrix = layer.qkv
        h = self._normed(x, layer.attention_norm, matrix)
        qkv = layer.attention_norm.new_empty(len(x.total), len(matrix.weight))
        if isinstance(matrix, PackedMatrix) and isinstance(h, Tensor):
            matrix.multiply(h, qkv, False)
        else:
            matmul(h, matrix, qkv, self._tile(TILES, qkv, matrix), keys=(rows, self.config.q_width))
        rotate_keys(qkv, layer.k_norm, rotary, rows, self.config, cache=layer.kv_cache)
        return qkv

    def attend(self, qkv: Tensor, layer: Layer, rotary: Rotary, rows: Rows) -> Tensor:
        tile = self.attention_tile
        head_bytes = self.config.head_size * qkv.element_size()
        if rows.longest == 1 and head_bytes <= 256:
            tile = ONE_ROW
        mixed = attention(qkv, layer.q_norm, rotary, rows, self.config, tile, layer.past)
        assert isinstance(mixed, Tensor)
        return mixed

    def gate(self, x: Residual, layer: Layer) -> Tensor:
        matrix = layer.gate_up
        h = self._normed(x, layer.mlp_norm, matrix)
        if isinstance(matrix, PackedMatrix) and isinstance(h, Tensor):
            gate_up = h.new_empty(len(h), len(matrix.weight))
            matrix.multiply(h, gate_up, False)
            return cast(Tensor, gated_activation(gate_up, self.config.activation))
        out = layer.mlp_norm.new_empty(len(x.total), self.config.mlp_width)
        matmul(h, matrix, out, self._tile(TILES, out, matrix), self.config.activation)
        return out

    def add_product(self, x: Residual, h: Tensor, matrix: Matrix) -> None:
        if isinstance(matrix, PackedMatrix):
            matrix.multiply(h, _stream(x), True)
            return
        operand = norm.quantize_int8(h, None, self.config.eps) if matrix.is_int8 else h
        matmul(operand, matrix, _stream(x), self._tile(ADDING_TILES, h, matrix), add=True)

    def settled(self, x: Residual) -> Tensor:
        return _stream(x)

    def read(self, x: Residual, norm_weight: Tensor | None) -> Tensor:
        if norm_weight is None:
            return x.total
        out = norm_weight.new_empty(x.total.shape)
        self.tap(x, norm_weight, out)
        return out

    def tap(self, x: Residual, norm_weight: Tensor | None, out: Tensor, last: bool = True) -> None:
        norm.run(Residual(_stream(x)), norm_weight, self.config.eps, out)

    gather_rows = staticmethod(gather.gather_rows)
