"""A batch as a flat list of rows: which rows exist, and which of them are keys."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

KEY_BLOCK = 128  # rows; K and V are computed only for the blocks that hold a key


class Span(NamedTuple):
    """One prompt's rows. Positions count from `start`, and the first `keys` rows are the keys."""

    start: int
    rows: int
    keys: int


def lay_out(token_counts: Sequence[int], length: int, pads_left: bool) -> list[Span]:
    """The rows that must be computed, a span for each prompt.

    Pad rows on the right see the text, so each exists. Those on the left see nothing and are all
    alike, so only text rows exist.
    """
    if not pads_left:
        return [Span(i * length, length, keys) for i, keys in enumerate(token_counts)]
    starts = accumulate(token_counts, initial=0)
    return [Span(start, keys, keys) for start, keys in zip(starts, token_counts, strict=False)]


def describe(spans: Sequence[Span]) -> "array[int]":
    """The int32 table that kernels read. Its size does not depend on the key counts.

    It holds how many row blocks have a key, then those blocks, then the spans.
    """
    blocks: list[int] = []
    for start, _, keys in spans:
        first = max(start // KEY_BLOCK, blocks[-1] + 1 if blocks else 0)
        blocks += range(first, (start + keys - 1) // KEY_BLOCK + 1)
    # Spans start at a multiple of 16 bytes: Triton compiles anew for another alignment.
    room = ((spans[-1].start + spans[-1].rows) // KEY_BLOCK + 5) // 4 * 4
    table = array("i", [len(blocks), *blocks, *[0] * (room - 1 - len(blocks))])
    for span in spans:
        table.extend(span)
    return table


@dataclass(frozen=True)
class Rows:
    """Kernels take key counts from `table` alone, so one CUDA graph serves every prompt length."""

    spans: Sequence[Span]
    table: Tensor  # `describe(spans)`, on the device

    @classmethod
    def on(cls, device: torch.device | str, spans: Sequence[Span]) -> "Rows":
        return cls(spans, torch.frombuffer(describe(spans), dtype=torch.int32).to(device))

    @property
    def longest(self) -> int:
        return max(span.rows for span in self.spans)

    @property
    def device_spans(self) -> Tensor:
        return self.table[-3 * len(self.spans) :]
