"""A batch as a flat list of rows: which rows exist, what they see, and where they land."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flux2_te.cached_property import cached_property
from flux2_te.config.layouts import ZEROS, Layout

KEY_BLOCK = 128  # rows; K and V are computed only for the blocks that hold a key
FIRST_KNOWN = -ZEROS  # `landing` counts the row of zeros, the blind row, the prefix, then the batch


class Span(NamedTuple):
    """One prompt's rows: its `keys` tokens, and then pad rows."""

    start: int
    rows: int
    keys: int
    shared: int = 0  # its earlier tokens, which are the layer's prefix
    rewind: int = 0  # pad rows' positions are this much lower than their places
    unseen: int = 0  # pad rows do not see this many of the last keys


def lay_out(layouts: Sequence[Layout], shared: Iterable[int], stride: int = 0) -> list[Span]:
    """Returns each prompt's span. With a stride, each starts that many rows after the last."""
    spans = []
    start = 0
    for (tokens, _, pads, position, seen, _), common in zip(layouts, shared, strict=True):
        keys = tokens - common
        unseen = tokens - seen if pads else 0
        spans.append(Span(start, keys + pads, keys, common, tokens - position, unseen))
        start += stride or keys + pads
    return spans


def rounded_rows(rows: int) -> int:
    """Rounds a count of rows up, so that a few CUDA graphs serve every count.

    Past one block they stop short of a round number, for which cuBLAS picks slower tiles on Hopper.
    Steps of 64 would cost one prompt 3% more time. In a large batch, small steps would make so many
    graphs that a job of a thousand prompts could not repay their captures.
    """
    step = 32 if rows <= 1024 else 128
    short = 8 if rows > KEY_BLOCK else 0
    return rows + -(rows + short) % step


def landing(spans: Sequence[Span], layouts: Sequence[Layout], prefix: int) -> NDArray[np.int32]:
    """Returns each result row's source, as [prompts, rows]. Zeros follow a short prompt."""
    longest = max(len(each.lands) for each in layouts)
    sources = np.full((len(spans), longest), FIRST_KNOWN + ZEROS, np.int32)
    for number, (span, (_, lands, *_)) in enumerate(zip(spans, layouts, strict=True)):
        rows = np.arange(lands.start, lands.stop) if isinstance(lands, range) else np.array(lands)
        places = np.where(rows < span.shared, rows, rows + (prefix + span.start - span.shared))
        sources[number, : len(rows)] = FIRST_KNOWN + places
    return sources


def describe(spans: Sequence[Span], rows: int) -> "array[int]":
    """The int32 table that kernels read. Its size depends only on the counts of spans and rows.

    It holds how many row blocks have a key, then those blocks, then the spans.
    """
    blocks: list[int] = []
    for span in spans:
        first = max(span.start // KEY_BLOCK, blocks[-1] + 1 if blocks else 0)
        blocks += range(first, (span.start + span.keys - 1) // KEY_BLOCK + 1)
    # Spans start at a multiple of 16 bytes: Triton compiles anew for another alignment.
    room = (rows // KEY_BLOCK + 5) // 4 * 4
    table = array("i", [len(blocks), *blocks, *[0] * (room - 1 - len(blocks))])
    for span in spans:
        table.extend(span)
    return table


@dataclass(frozen=True)
class Rows:
    """A batch's spans. Kernels read only `table`, so one CUDA graph serves every prompt length."""

    spans: Sequence[Span]
    table: Tensor  # from `describe`, on the device
    longest: int  # no span has more rows

    @classmethod
    def on(cls, device: torch.device | str, spans: Sequence[Span]) -> "Rows":
        table = describe(spans, spans[-1].start + spans[-1].rows)
        longest = max(span.rows for span in spans)
        return cls(spans, torch.frombuffer(table, dtype=torch.int32).to(device), longest)

    @property
    def device_spans(self) -> Tensor:
        return self.table[-len(Span._fields) * len(self.spans) :]

    @cached_property
    def span_keys(self) -> list[tuple[Tensor, Tensor]]:
        """For each span, its rows' positions and the last key that each sees."""
        found = []
        for _, rows, keys, shared, rewind, unseen in self.spans:
            positions = torch.arange(shared, shared + rows, device=self.table.device)
            last = positions.clone()
            positions[keys:] -= rewind
            last[keys:].fill_(shared + keys - 1 - unseen)
            found.append((positions, last))
        return found
