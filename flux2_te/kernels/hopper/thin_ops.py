"""The trunk's ops for at most 128 rows on Hopper: seven kernels a layer, which overlap."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from flux2_te.config.shapes import Config
from flux2_te.kernels import norm
from flux2_te.kernels.attention import AttentionTile, attention
from flux2_te.kernels.card import Card
from flux2_te.kernels.hopper import thin_matmul
from flux2_te.kernels.hopper.overlap import can_overlap
from flux2_te.kernels.hopper.thin_matmul import SIDE
from flux2_te.model.forward import Residual
from flux2_te.model.rotary import Rotary
from flux2_te.model.rows import Rows
from flux2_te.model.weights import Layer, Matrix

_TILE = AttentionTile(slots=64, keys=64, stages=2)


@dataclass(frozen=True)
class ThinOps:
    config: Config
    card: Card
    overlaps: bool  # Triton's interpreter cannot

    @classmethod
    def of(cls, config: Config, layer: Layer, card: Card) -> "ThinOps | None":
        """Returns these ops if they can serve: for 16-bit weights, no biases and heads of 128."""
        plain = not (config.qkv_bias or config.mlp_bias)
        whole = config.head_size == SIDE and not (config.hidden % SIDE or config.mlp_width % SIDE)
        if not (card.hopper and layer.qkv.weight.element_size() == 2 and plain and whole):
            return None
        return cls(config, card, can_overlap(card))

    def for_rows(self, count: int) -> "ThinOps":
        return self

    def _norm_into(self, x: Residual, norm_weight: Tensor | None, out: Tensor) -> None:
        norm.run(x, norm_weight, self.config.eps, out, overlaps=self.overlaps, warps=8)

    def _normed(self, x: Residual, norm_weight: Tensor) -> Tensor:
        out = x.total.new_empty(SIDE, self.config.hidden)
        self._norm_into(x, norm_weight, out)
        return out

    def qkv(self, x: Residual, layer: Layer, rotary: Rotary, rows: Rows) -> Tensor:
        h = self._normed(x, layer.attention_norm)
        return thin_matmul.qkv(h, len(x.total), layer, rotary, rows, self.config, self.overlaps)

    def attend(self, qkv: Tensor, layer: Layer, rotary: Rotary, rows: Rows) -> Tensor:
        mixed = attention(
            qkv, None, None, rows, self.config, _TILE, layer.past, None, self.overlaps
        )
        assert isinstance(mixed, Tensor)
        return mixed

    def gate(self, x: Residual, layer: Layer) -> Tensor:
        h = self._normed(x, layer.mlp_norm)
        weight = layer.gate_up.weight
        return thin_matmul.gated(
            h, len(x.total), weight, self.config.activation, self.card, self.overlaps
        )

    def add_product(self, x: Residual, h: Tensor, matrix: Matrix) -> None:
        norm.settle(x)
        after_gate = h.shape[1] == self.config.mlp_width
        x.pending = thin_matmul.partial_sums(
            h, len(x.total), matrix.weight, self.card, self.overlaps, after_gate
        )

    def settled(self, x: Residual) -> Tensor:
        return norm.settle(x)

    def tap(self, x: Residual, norm_weight: Tensor | None, out: Tensor, last: bool = True) -> None:
        norm.tap(x, out, last, partial(self._norm_into, x, norm_weight))
