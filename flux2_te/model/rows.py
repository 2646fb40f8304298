"""A batch as a flat list of rows: which rows exist, what they see, and where they land."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flux2_te.config.layouts import BLIND, Layout

KEY_BLOCK = 128  # rows; K and V are computed only for the blocks that hold a key
ZERO_ROW, BLIND_ROW, FIRST_COMPUTED = range(3)  # what `landing` counts from


class Span(NamedTuple):
    """One prompt's rows: its `keys` tokens, and then pad rows."""

    start: int
    rows: int
    keys: int
    shared: int = 0  # its earlier tokens, which are the first rows of the whole batch
    rewind: int = 0  # pad rows' positions are this much lower than their places
    unseen: int = 0  # pad rows do not see this many of the last keys


def lay_out(layouts: Sequence[Layout], shared: Iterable[int]) -> list[Span]:
    spans, start = [], 0
    for (tokens, _, pads, position, seen), common in zip(layouts, shared, strict=True):
        keys, unseen = tokens - common, tokens - seen if pads else 0
        spans.append(Span(start, keys + pads, keys, common, tokens - position, unseen))
        start += keys + pads
    return spans


def landing(spans: Sequence[Span], layouts: Sequence[Layout]) -> list[int]:
    """The source of each row of the result, in which zeros follow a prompt that ends early.

    It is empty if the computed rows are the result as they stand.
    """
    length = max(len(layout.lands) for layout in layouts)
    pairs = list(enumerate(zip(spans, layouts, strict=True)))
    if all(s[:2] == (n * length, length) and to.lands == range(length) for n, (s, to) in pairs):
        return []
    sources = np.full((len(spans), length), ZERO_ROW)
    for number, (span, layout) in pairs:
        rows = np.array(layout.lands, int)
        places = np.where(rows < span.shared, rows, rows - span.shared + span.start)
        sources[number, : len(rows)] = np.where(rows == BLIND, BLIND_ROW, FIRST_COMPUTED + places)
    return sources.ravel().tolist()


def describe(spans: Sequence[Span]) -> "array[int]":
    """The int32 table that kernels read. Its size does not depend on the key counts.

    It holds how many row blocks have a key, then those blocks, then the spans.
    """
    blocks: list[int] = []
    for span in spans:
        first = max(span.start // KEY_BLOCK, blocks[-1] + 1 if blocks else 0)
        blocks += range(first, (span.start + span.keys - 1) // KEY_BLOCK + 1)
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
        return self.table[-len(Span._fields) * len(self.spans) :]

    @cached_property
    def sights(self) -> list[tuple[Tensor, Tensor]]:
        """For each span, its rows' positions and the last key that each sees."""
        found = []
        for _, rows, keys, shared, rewind, unseen in self.spans:
            positions, last = torch.arange(shared, shared + rows, device=self.table.device).repeat(
                2, 1
            )
            positions[keys:] -= rewind
            last[keys:].fill_(shared + keys - 1 - unseen)
            found.append((positions, last))
        return found
