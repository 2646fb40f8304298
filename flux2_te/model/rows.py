"""A batch as a flat list of rows: which rows exist, and which of them are keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

KEY_BLOCK = 128  # rows; K and V are computed only for the blocks that hold a key


class Span(NamedTuple):
    """One prompt's rows. Positions count from `start`, and the first `keys` rows are the keys."""

    start: int
    rows: int
    keys: int


def describe(spans: Sequence[Span]) -> NDArray[np.int32]:
    """The table that kernels read. Its size does not depend on the key counts.

    It holds how many row blocks have a key, then those blocks, then the spans.
    """
    total = spans[-1].start + spans[-1].rows
    blocks = sorted(
        {
            block
            for start, _, keys in spans
            for block in range(start // KEY_BLOCK, (start + keys - 1) // KEY_BLOCK + 1)
        }
    )
    table = np.zeros(_spans_offset(total) + 3 * len(spans), np.int32)
    table[: len(blocks) + 1] = len(blocks), *blocks
    table[_spans_offset(total) :] = [value for span in spans for value in span]
    return table


def _spans_offset(total: int) -> int:
    # A multiple of 16 bytes: Triton compiles anew for a pointer that is aligned otherwise.
    return (total // KEY_BLOCK + 5) // 4 * 4


@dataclass(frozen=True)
class Rows:
    """Kernels take key counts from `table` alone, so one CUDA graph serves every prompt length."""

    spans: Sequence[Span]
    table: Tensor  # `describe(spans)`, on the device

    @classmethod
    def on(cls, device: torch.device | str, spans: Sequence[Span]) -> "Rows":
        return cls(spans, torch.from_numpy(describe(spans)).to(device))

    @property
    def longest(self) -> int:
        return max(span.rows for span in self.spans)

    @property
    def device_spans(self) -> Tensor:
        return self.table[-3 * len(self.spans) :]
