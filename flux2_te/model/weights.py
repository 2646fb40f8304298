"""The trunk's weights as the forward sees them: frozen records, with projections merged."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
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
        bias = None if self.bias is None else self.bias[start:end]
        scales = None if self.scales is None else self.scales[start:end]
        anchor = self.anchor and self.anchor._replace(product=self.anchor.product[start:end])
        return Matrix(self.weight[start:end], bias, scales, anchor)

    def pieces(self) -> tuple[Tensor, ...]:
        """The weight's rows, in order."""
        return (self.weight,)

    def split(self) -> list["Matrix"]:
        """A matrix for each piece, with its own bias and scales."""
        return [self]


@dataclass(frozen=True)
class Stacked(Matrix):
    """Projections that are not merged, since they lie in a file. The bias and scales are merged."""

    others: tuple[Tensor, ...] = ()  # the rows after `weight`'s

    @classmethod
    def of(
        cls, pieces: list[Tensor], bias: Tensor | None = None, scales: Tensor | None = None
    ) -> Matrix:
        first, *others = pieces
        if others:
            return cls(first, bias, scales, others=tuple(others))
        return Matrix(first, bias, scales)

    def part(self, start: int, end: int) -> Matrix:
        """A view of some of the outputs, which must be whole pieces."""
        starts = accumulate(map(len, self.pieces()), initial=0)
        placed = zip(self.pieces(), starts, strict=False)
        bias = None if self.bias is None else self.bias[start:end]
        scales = None if self.scales is None else self.scales[start:end]
        return self.of([piece for piece, at in placed if start <= at < end], bias, scales)

    def pieces(self) -> tuple[Tensor, ...]:
        return self.weight, *self.others

    def split(self) -> list[Matrix]:
        bounds = accumulate(map(len, self.pieces()), initial=0)
        return [self.part(start, end) for start, end in pairwise(bounds)]


@dataclass(frozen=True, kw_only=True)
class PackedMatrix(Matrix):
    """Projections that stay as their file has them. Only the shape of `weight` means anything."""

    multiply: Callable[[Tensor, Tensor, bool], None]  # input, output, and whether to add to that


class Prefix(NamedTuple):
    """One layer's keys and values of the leading tokens that a batch's prompts share."""

    keys_and_values: Tensor  # [tokens, 2 * KV width]; K has its norm and rotary
    peak: Tensor | None  # the largest magnitude among the values, for FP8


class KVCache(NamedTuple):
    """One layer's keys and values of each span's earlier tokens. The ops add the new ones."""

    keys_and_values: Tensor  # [rows, 2 * KV width], in which each span knows its place


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Matrix
    q_norm: Tensor | None
    k_norm: Tensor | None
    attention_out: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix
    storage: Tensor  # the bytes of all the above
    past: Prefix | KVCache | None = None  # the tokens before a batch's rows

    @property
    def kv_cache(self) -> Tensor | None:
        return self.past.keys_and_values if isinstance(self.past, KVCache) else None
