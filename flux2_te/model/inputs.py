"""A batch's way to the device: its tokens' vectors and its row table, in one copy.

The embedding table stays mapped on the host. A batch needs a few hundred of its rows, and on the
card it would take 0.7 GiB or more.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from flux2_te.model.rows import Rows, Span, describe


@dataclass(frozen=True)
class Batch:
    """Bytes on the host: the row table, each row's vector number, then the vectors."""

    spans: list[Span]
    packed: Tensor
    table_end: int
    vectors_start: int
    capacity: int  # the most bytes that as many rows could take


class Embedder:
    def __init__(self, table: Tensor, pad_id: int, length: int, pinned: bool) -> None:
        self._dtype, self._table = table.dtype, table.view(torch.uint8).numpy()
        self._pad_id, self._length, self._pinned = pad_id, length, pinned

    def pack(self, prompts: Sequence[Sequence[int]]) -> Batch:
        """Each prompt gets `length` rows: its tokens, which are the keys, and then padding."""
        spans = [Span(i * self._length, self._length, len(ids)) for i, ids in enumerate(prompts)]
        table, rows = describe(spans), len(prompts) * self._length
        numbers = {self._pad_id: 0}
        index = np.zeros(rows, np.int32)
        for (start, _, keys), ids in zip(spans, prompts, strict=True):
            index[start : start + keys] = [numbers.setdefault(i, len(numbers)) for i in ids]
        start, width = -(-(table.nbytes + index.nbytes) // 256) * 256, self._table.shape[1]
        packed = torch.empty(
            start + len(numbers) * width, dtype=torch.uint8, device="cpu", pin_memory=self._pinned
        )
        view = packed.numpy()
        np.concatenate([table, index], out=view[: table.nbytes + index.nbytes].view(np.int32))
        # The tokenizer has checked the ids. "clip" only spares numpy a copy of the result.
        self._table.take(list(numbers), 0, view[start:].reshape(-1, width), "clip")
        return Batch(spans, packed, table.nbytes, start, start + (rows + 1) * width)

    def unpack(self, batch: Batch, packed: Tensor) -> tuple[Tensor, Rows]:
        """Each row's embedding, and the rows, from the device's copy of `batch.packed`."""
        rows = len(batch.spans) * self._length
        index = packed[batch.table_end :][: 4 * rows].view(torch.int32)
        vectors = packed[batch.vectors_start :].view(-1, self._table.shape[1]).view(self._dtype)
        table = packed[: batch.table_end].view(torch.int32)
        return vectors.index_select(0, index), Rows(batch.spans, table)
