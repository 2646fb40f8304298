"""The trunk's one forward. It knows nothing of backends, precision, placement or graphs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from flux2_te.model.rotary import Rotary
from flux2_te.model.row_inputs import DeepStack
from flux2_te.model.rows import Rows
from flux2_te.model.weights import Layer, Matrix


class Quantized(NamedTuple):
    """Rows that are ready for an FP8 or INT8 matmul."""

    codes: Tensor
    scales: Tensor
    shares: Tensor | None = None  # how much of the matrix's anchor was taken from each row


class Unscaled(NamedTuple):
    """An FP8 product that still lacks its row scales, and its matrix's scales, anchor and bias."""

    product: Tensor
    row_scales: Tensor
    matrix: Matrix
    shares: Tensor | None = None


@dataclass
class Residual:
    """The residual stream. Ops may leave an addition pending, to fuse it with the next norm."""

    total: Tensor  # [rows, hidden], updated in place
    pending: Unscaled | Tensor | None = None  # a tensor is [parts, rows, hidden], to be summed
    copy: Tensor | None = None  # a tap that the next norm is to write


# What one op of a backend hands to its next.
Projected = TypeVar("Projected")
Operand = TypeVar("Operand")


class Ops(Protocol[Projected, Operand]):
    def for_rows(self, count: int) -> "Ops":
        """These ops, or others that are faster for that many rows."""

    def qkv(self, x: Residual, layer: Layer, rotary: Rotary, rows: Rows) -> Projected:
        """Norm, then Q, K and V side by side. Only keys need K and V; K has its norm and rotary."""

    def attend(self, qkv: Projected, layer: Layer, rotary: Rotary, rows: Rows) -> Operand:
        """Q's norm and rotary, if `qkv` left them, then attention."""

    def gate(self, x: Residual, layer: Layer) -> Operand:
        """Norm, then act(gate) * up."""

    def add_product(self, x: Residual, h: Operand, matrix: Matrix) -> None:
        """x += h @ weight.T + bias."""

    def settled(self, x: Residual) -> Tensor:
        """Returns the stream itself, with no addition pending, so that it may be changed."""

    def tap(self, x: Residual, norm_weight: Tensor | None, out: Tensor, last: bool = True) -> None:
        """Writes the stream's value, under RMSNorm if there is a norm weight.

        Only the last has a norm weight, and the others may wait for the next layer.
        """


def attention_block(ops: Ops, x: Residual, layer: Layer, rotary: Rotary, rows: Rows) -> None:
    h = ops.qkv(x, layer, rotary, rows)  # q, k, v = norm(x) W_qkv
    h = ops.attend(h, layer, rotary, rows)  # h = softmax(rope(q) rope(k)' / sqrt(d)) v
    ops.add_product(x, h, layer.attention_out)  # x += h W_out


def mlp_block(ops: Ops, x: Residual, layer: Layer) -> None:
    h = ops.gate(x, layer)  # h = act(norm(x) W_gate) * (norm(x) W_up)
    ops.add_product(x, h, layer.down)  # x += h W_down


def run_layer(ops: Ops, x: Residual, layer: Layer, rotary: Rotary, rows: Rows) -> None:
    attention_block(ops, x, layer, rotary, rows)
    mlp_block(ops, x, layer)


def forward(
    ops: Ops,
    embedded: Tensor,
    layers: Iterable[Layer],
    rotaries: Sequence[Rotary],
    final_norm: Tensor | None,
    rows: Rows,
    taps: Sequence[int],
    out: Tensor,
    deepstack: DeepStack = DeepStack(),
) -> None:
    """Run `layers`, which end at the last tap, and fill `out` [rows, taps, hidden].

    `final_norm` is given only where the last tap is the model's depth. `embedded` is overwritten.
    """
    x = Residual(embedded)
    ops = ops.for_rows(len(embedded))

    def tap(depth: int, may_wait: bool = True) -> None:
        is_last = depth == max(taps)
        norm_weight = final_norm if is_last else None
        for slot, wanted in enumerate(taps):
            if wanted == depth:
                ops.tap(x, norm_weight, out[:, slot], is_last or not may_wait)

    def add(addition: Tensor) -> None:
        ops.settled(x)[: len(addition)].add_(addition)

    tap(0)
    for index, layer in enumerate(layers):
        run_layer(ops, x, layer, rotaries[index], rows)
        if index >= len(deepstack.additions):
            tap(index + 1)
        elif deepstack.follows_taps:
            tap(index + 1, may_wait=False)
            add(deepstack.additions[index])
        else:
            add(deepstack.additions[index])
            tap(index + 1)
