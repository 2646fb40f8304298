"""The trunk's ops on our own matmuls: for INT8, and for writing text."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import cast

import torch
from torch import Tensor

from flux2_te.config.shapes import Config
from flux2_te.kernels import gather, norm
from flux2_te.kernels.activation import gated_activation
from flux2_te.kernels.attention import attention, tile_for
from flux2_te.kernels.card import Card
from flux2_te.kernels.hopper import matmul as hopper
from flux2_te.kernels.matmul import ADDING_TILES, FEW_ROWS, TILES, Tile, Tiles, fills_card, matmul
from flux2_te.kernels.matvec import matvec
from flux2_te.kernels.rotary import rotate_keys
from flux2_te.kernels.token_attention import parts_for, token_attention
from flux2_te.model.forward import Quantized, Residual
from flux2_te.model.rotary import Rotary
from flux2_te.model.rows import Rows
from flux2_te.model.weights import Layer, Matrix, PackedMatrix


class Kernel(Enum):
    """The ways to multiply, from the fewest rows to the most."""

    PACKED = auto()
    MATVEC = auto()
    FEW = auto()
    SMALL = auto()
    LARGE = auto()
    HOPPER = auto()


def _stream(x: Residual) -> Tensor:
    """Returns the stream in fp32. Rounding it to bf16 would double INT8's error in pad rows."""
    if x.total.dtype != torch.float32:
        x.total = x.total.new_empty(x.total.shape, dtype=torch.float32).copy_(x.total)
    return x.total


def _tile(tiles: Tiles, kernel: Kernel) -> Tile:
    return {Kernel.FEW: tiles.few, Kernel.SMALL: tiles.small, Kernel.LARGE: tiles.large}[kernel]


@dataclass(frozen=True)
class FusedOps:
    config: Config
    card: Card
    overlaps: bool = False  # each kernel begins while the one before ends. None writes weights.
    forced: Kernel | None = None  # which every matrix takes, whatever the rows

    def for_rows(self, count: int) -> "FusedOps":
        return self

    def _kernel(self, rows: int, matrix: Matrix) -> Kernel:
        if isinstance(matrix, PackedMatrix):
            return Kernel.PACKED
        if self.forced:
            return self.forced
        if rows == 1:
            return Kernel.MATVEC
        if rows <= FEW_ROWS:
            return Kernel.FEW
        if self.may_use_hopper(matrix) and hopper.fills_card(rows, matrix, self.card, waves=4):
            return Kernel.HOPPER
        return Kernel.LARGE if fills_card(rows, matrix, self.card) else Kernel.SMALL

    def may_use_hopper(self, matrix: Matrix) -> bool:
        return matrix.is_int8 and hopper.suits(matrix, self.card)

    def _operand(self, x: Tensor, norm_weight: Tensor | None, matrix: Matrix) -> Tensor | Quantized:
        if matrix.is_int8:
            return norm.quantize_int8(x, norm_weight, self.config.eps, self.overlaps)
        return self.read(Residual(x), norm_weight)

    def _multiply_packed(
        self, x: Tensor, norm_weight: Tensor | None, matrix: Matrix, out: Tensor, add: bool = False
    ) -> None:
        cast(PackedMatrix, matrix).multiply(self.read(Residual(x), norm_weight), out, add)

    def qkv(self, x: Residual, layer: Layer, rotary: Rotary, rows: Rows) -> Tensor:
        """Leaves a new token's key as it is, since its attention rotates that."""
        config = self.config
        matrix = layer.qkv
        norm_weight = layer.attention_norm
        total = _stream(x)
        qkv = norm_weight.new_empty(len(total), len(matrix.weight))
        kernel = self._kernel(len(total), matrix)
        if kernel is Kernel.PACKED:
            self._multiply_packed(total, norm_weight, matrix, qkv)
        elif kernel is Kernel.MATVEC:
            matvec(total, norm_weight, config.eps, matrix, qkv, overlaps=self.overlaps)
        elif kernel is Kernel.HOPPER:
            h = self._operand(total, norm_weight, matrix)
            hopper.qkv_matmul(h, matrix, qkv, config.q_width, rows, self.card)
        else:
            h = self._operand(total, norm_weight, matrix)
            keys = rows, config.q_width
            matmul(h, matrix, qkv, _tile(TILES, kernel), keys=keys, overlaps=self.overlaps)
        if not _are_new_tokens(layer, rows):
            cache = layer.kv_cache
            rotate_keys(qkv, layer.k_norm, rotary, rows, config, False, cache, self.overlaps)
        return qkv

    def attend(self, qkv: Tensor, layer: Layer, rotary: Rotary, rows: Rows) -> Tensor:
        config = self.config
        if _are_new_tokens(layer, rows):
            parts = parts_for(len(qkv), config, self.card)
            return token_attention(qkv, layer, rotary, rows, config, parts, self.overlaps)
        tile = tile_for(config.head_size * qkv.element_size(), self.card.hopper, rows.longest)
        mixed = attention(
            qkv, layer.q_norm, rotary, rows, config, tile, layer.past, None, self.overlaps
        )
        return cast(Tensor, mixed)

    def gate(self, x: Residual, layer: Layer) -> Tensor:
        config = self.config
        matrix = layer.gate_up
        norm_weight = layer.mlp_norm
        total = _stream(x)
        kernel = self._kernel(len(total), matrix)
        if kernel is Kernel.PACKED:
            gate_up = norm_weight.new_empty(len(total), len(matrix.weight))
            self._multiply_packed(total, norm_weight, matrix, gate_up)
            return cast(Tensor, gated_activation(gate_up, config.activation))
        out = norm_weight.new_empty(len(total), config.mlp_width)
        if kernel is Kernel.MATVEC:
            matvec(
                total,
                norm_weight,
                config.eps,
                matrix,
                out,
                config.activation,
                overlaps=self.overlaps,
            )
            return out
        h = self._operand(total, norm_weight, matrix)
        if kernel is Kernel.HOPPER:
            hopper.gated_matmul(h, matrix, out, config.activation, self.card, hopper.all_wide(out))
        else:
            matmul(h, matrix, out, _tile(TILES, kernel), config.activation, overlaps=self.overlaps)
        return out

    def add_product(self, x: Residual, h: Tensor, matrix: Matrix) -> None:
        total = _stream(x)
        kernel = self._kernel(len(total), matrix)
        if kernel is Kernel.PACKED:
            self._multiply_packed(h, None, matrix, total, add=True)
        elif kernel is Kernel.MATVEC:
            matvec(h, None, self.config.eps, matrix, total, add=True, overlaps=self.overlaps)
        elif kernel is Kernel.HOPPER:
            hopper.add_matmul(self._operand(h, None, matrix), matrix, total, self.card)
        else:
            operand = self._operand(h, None, matrix)
            tile = _tile(ADDING_TILES, kernel)
            matmul(operand, matrix, total, tile, add=True, overlaps=self.overlaps)

    def settled(self, x: Residual) -> Tensor:
        return _stream(x)

    def read(self, x: Residual, norm_weight: Tensor | None) -> Tensor:
        if norm_weight is None:
            return x.total
        out = norm_weight.new_empty(x.total.shape)
        self.tap(x, norm_weight, out)
        return out

    def tap(self, x: Residual, norm_weight: Tensor | None, out: Tensor, last: bool = True) -> None:
        norm.run(Residual(_stream(x)), norm_weight, self.config.eps, out, overlaps=self.overlaps)

    gather_rows = staticmethod(gather.gather_rows)


def _are_new_tokens(layer: Layer, rows: Rows) -> bool:
    return rows.longest == 1 and layer.kv_cache is not None
