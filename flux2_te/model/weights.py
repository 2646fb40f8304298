"""The trunk's weights as the forward sees them: frozen records, with projections merged."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Anchor(NamedTuple):
    """A usual input of an FP8 matrix, and its exact product. See `anchors.py`."""

    row: Tensor  # bf16 [in], of length 1
    product: Tensor  # fp32 [out], without the bias


@dataclass(frozen=True)
class Matrix:
    weight: Tensor  # [out, in]
    bias: Tensor | None = None
    scales: Tensor | None = None  # fp32 [out], where the weight holds FP8 or INT8 codes
    anchor: Anchor | None = None

    @property
    def is_int8(self) -> bool:
        return self.weight.dtype == torch.int8

    def part(self, start: int, end: int) -> "Matrix":
        """A view of some of the outputs."""
        bias, scales = (None if t is None else t[start:end] for t in (self.bias, self.scales))
        anchor = self.anchor and self.anchor._replace(product=self.anchor.product[start:end])
        return Matrix(self.weight[start:end], bias, scales, anchor)

    def pieces(self) -> tuple[Tensor, ...]:
        """The weight's rows, in order."""
        return (self.weight,)


@dataclass(frozen=True)
class Stacked(Matrix):
    """Projections that are not merged, since they lie in a file. They have no bias."""

    others: tuple[Tensor, ...] = ()  # the rows after `weight`'s

    @classmethod
    def of(cls, pieces: list[Tensor], scales: Tensor | None = None) -> Matrix:
        first, *others = pieces
        return (
            cls(first, None, scales, None, tuple(others)) if others else Matrix(first, None, scales)
        )

    def part(self, start: int, end: int) -> Matrix:
        """A view of some of the outputs, which must be whole pieces."""
        starts = accumulate(map(len, self.pieces()), initial=0)
        placed = zip(self.pieces(), starts, strict=False)
        scales = None if self.scales is None else self.scales[start:end]
        return self.of([piece for piece, at in placed if start <= at < end], scales)

    def pieces(self) -> tuple[Tensor, ...]:
        return self.weight, *self.others


@dataclass(frozen=True, kw_only=True)
class PackedMatrix(Matrix):
    """Projections that stay as their file has them. Only the shape of `weight` means anything."""

    multiply: Callable[[Tensor, Tensor, bool], None]  # input, output, and whether to add to that


class Prefix(NamedTuple):
    """What one layer needs of the tokens before a batch's rows.

    Those are the template's leading ones. Or else it is a KV cache, with a first axis for the
    spans, and the ops add each span's new keys and values to it.
    """

    keys_and_values: Tensor  # [tokens, 2 * KV width]; K has its norm and rotary
    peak: Tensor | None  # the largest magnitude among the values, for FP8

    @property
    def cache(self) -> Tensor | None:
        return self.keys_and_values if self.keys_and_values.ndim == 3 else None


@dataclass(frozen=True)
class Layer:
    attention_gain: Tensor
    qkv: Matrix
    q_gain: Tensor | None
    k_gain: Tensor | None
    attention_out: Matrix
    mlp_gain: Tensor
    gate_up: Matrix
    down: Matrix
    storage: Tensor  # the bytes of all the above
    prefix: Prefix | None = None
