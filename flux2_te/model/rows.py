"""A batch as a flat list of rows: which rows exist, what they see, and their places in a result."""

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
# Results are gathered from a row of zeros, the blind row, the prefix's rows, and then the batch's.
CONSTANT_ROWS = 2


class Span(NamedTuple):
    """One prompt's rows: its `keys` tokens, and then pad rows."""

    start: int
    rows: int
    keys: int
    shared: int = 0  # its earlier tokens, whose keys and values are in the layer's `past`
    rewind: int = 0  # pad rows' positions are this much lower than their places
    unseen: int = 0  # pad rows do not see this many of the last keys
    # In a KV cache, its token at position p has the row `cache_start` + p. But its first `common`
    # tokens are those of other spans too, and have the row p.
    cache_start: int = 0
    common: int = 0


def lay_out(layouts: Sequence[Layout], shared: Iterable[int], stride: int = 0) -> list[Span]:
    """Returns each prompt's span. With a stride, each starts that many rows after the last."""
    spans = []
    start = 0
    for layout, in_prefix in zip(layouts, shared, strict=True):
        keys = layout.tokens - in_prefix
        rows = keys + layout.pads
        rewind = layout.tokens - layout.pad_position
        unseen = layout.tokens - layout.pad_keys if layout.pads else 0
        spans.append(Span(start, rows, keys, in_prefix, rewind, unseen))
        start += stride or rows
    return spans


def rounded_rows(rows: int, prompts: int = 1) -> int:
    """Rounds a count of rows up, so that a few CUDA graphs serve every count.

    Past one block they stop short of a round number, for which cuBLAS picks slower tiles on Hopper.
    Steps of 64 would cost one prompt 3% more time. In a batch, small steps would make so many
    graphs that a job of a thousand prompts could not repay their captures.
    """
    most_in_small_steps = 1024 if prompts == 1 else 256
    step = 32 if rows <= most_in_small_steps else 128
    short = 8 if rows > KEY_BLOCK else 0
    return rows + -(rows + short) % step


def _as_array(rows: Sequence[int]) -> NDArray[np.int64]:
    if isinstance(rows, range):  # which NumPy would read one number at a time
        return np.arange(rows.start, rows.stop)
    return np.array(rows)


def gather_indices(
    spans: Sequence[Span], layouts: Sequence[Layout], prefix_length: int
) -> NDArray[np.int32]:
    """Returns each result row's source, as [prompts, rows]. Zeros follow a short prompt."""
    longest = max(len(layout.sources) for layout in layouts)
    indices = np.full((len(spans), longest), CONSTANT_ROWS + ZEROS, np.int32)
    for number, (span, layout) in enumerate(zip(spans, layouts, strict=True)):
        rows = _as_array(layout.sources)
        in_batch = rows + (prefix_length + span.start - span.shared)
        indices[number, : len(rows)] = CONSTANT_ROWS + np.where(rows < span.shared, rows, in_batch)
    return indices


def describe(spans: Sequence[Span], rows: int) -> "array[int]":
    """The int32 table that kernels read. Its size depends only on the counts of spans and rows.

    It holds how many row blocks have a key, then those blocks, then the spans.
    """
    blocks: list[int] = []
    for span in spans:
        first = span.start // KEY_BLOCK
        if blocks:
            first = max(first, blocks[-1] + 1)
        last = (span.start + span.keys - 1) // KEY_BLOCK
        blocks += range(first, last + 1)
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
        for span in self.spans:
            positions = torch.arange(span.shared, span.shared + span.rows, device=self.table.device)
            last_keys = positions.clone()
            positions[span.keys :] -= span.rewind
            last_keys[span.keys :].fill_(span.shared + span.keys - 1 - span.unseen)
            found.append((positions, last_keys))
        return found
