"""A batch's way to the device: its row table, and a vector for each of its tokens.

The embedding table stays mapped on the host, since on the card it would take 0.7 GiB or more.
Captions use a few thousand of its rows, and the device keeps those that it has been sent.
"""

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from flux2_te.model.rows import Rows, Span, describe

_KEPT_VECTORS = 16384
_INLINE_BYTES = 2**16  # a larger copy from unpinned memory can wait for the card's earlier work


@dataclass(frozen=True)
class Batch:
    spans: list[Span]
    packed: Tensor  # int32, on the host: the row table, then each row's place among the vectors


class Embedder:
    """Not for two threads at once. Each batch must be run before the next is packed."""

    def __init__(
        self, table: Tensor, pad_id: int, length: int, batch_size: int, device: torch.device
    ) -> None:
        self._table, self._pad_id, self._length = table.view(torch.uint8).numpy(), pad_id, length
        capacity = min(max(_KEPT_VECTORS, batch_size * length + 1), len(table))
        self._vectors = table.new_empty(capacity, table.shape[1], device=device)
        self._bytes = self._vectors.view(torch.uint8)
        self._places: dict[int, int] = {}
        self._cuda = device.type == "cuda"

    def _send_vectors(self, ids: set[int]) -> None:
        new = list(ids.difference(self._places))
        if len(self._places) + len(new) > len(self._vectors):
            self._places, new = {}, list(ids)
        if new:
            first, shape = len(self._places), (len(new), self._table.shape[1])
            pinned = self._cuda and shape[0] * shape[1] > _INLINE_BYTES
            values = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=pinned)
            # The tokenizer has checked the ids. "clip" only spares numpy a copy of the result.
            self._table.take(new, 0, values.numpy(), "clip")
            self._bytes[first : first + len(new)].copy_(values, non_blocking=self._cuda)
            self._places.update(zip(new, itertools.count(first)))

    def pack(self, prompts: Sequence[Sequence[int]]) -> Batch:
        """Each prompt gets `length` rows: its tokens, which are the keys, and then padding."""
        self._send_vectors({self._pad_id}.union(*prompts))
        spans = [Span(i * self._length, self._length, len(ids)) for i, ids in enumerate(prompts)]
        packed, place = describe(spans), self._places.__getitem__
        pad = array("i", [place(self._pad_id)])
        for ids in prompts:
            packed.fromlist(list(map(place, ids)))
            packed += pad * (self._length - len(ids))
        return Batch(spans, torch.frombuffer(packed, dtype=torch.int32))

    def unpack(self, batch: Batch, packed: Tensor) -> tuple[Tensor, Rows]:
        """Each row's embedding, and the rows, from the device's copy of `batch.packed`."""
        rows = len(batch.spans) * self._length
        return self._vectors.index_select(0, packed[-rows:]), Rows(batch.spans, packed[:-rows])
