"""A batch's way to the device: its row table, and a vector for each of its tokens.

The embedding table stays mapped on the host, since on the card it would take 0.7 GiB or more.
Captions use a few thousand of its rows, and the device keeps those that it has been sent.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from flux2_te.model.rows import Rows, Span, describe

_KEPT_VECTORS = 16384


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
        self._places: dict[int, int] = {}
        self._cuda = device.type == "cuda"

    def _host(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._cuda)

    def _send_vectors(self, ids: set[int]) -> None:
        new = list(ids.difference(self._places))
        if len(self._places) + len(new) > len(self._vectors):
            self._places, new = {}, list(ids)
        if new:
            first = len(self._places)
            staged = self._host(len(new), self._table.shape[1], dtype=torch.uint8)
            # The tokenizer has checked the ids. "clip" only spares numpy a copy of the result.
            self._table.take(new, 0, staged.numpy(), "clip")
            self._vectors[first : first + len(new)].view(torch.uint8).copy_(staged, self._cuda)
            self._places.update({token: place for place, token in enumerate(new, first)})

    def pack(self, prompts: Sequence[Sequence[int]]) -> Batch:
        """Each prompt gets `length` rows: its tokens, which are the keys, and then padding."""
        self._send_vectors({self._pad_id}.union(*prompts))
        spans = [Span(i * self._length, self._length, len(ids)) for i, ids in enumerate(prompts)]
        table, places = describe(spans), self._places
        packed = self._host(len(table) + len(prompts) * self._length, dtype=torch.int32)
        view = packed.numpy()
        view[: len(table)], index = table, view[len(table) :]
        index.fill(places[self._pad_id])
        for (start, _, keys), ids in zip(spans, prompts, strict=True):
            index[start : start + keys] = [places[token] for token in ids]
        return Batch(spans, packed)

    def unpack(self, batch: Batch, packed: Tensor) -> tuple[Tensor, Rows]:
        """Each row's embedding, and the rows, from the device's copy of `batch.packed`."""
        rows = len(batch.spans) * self._length
        return self._vectors.index_select(0, packed[-rows:]), Rows(batch.spans, packed[:-rows])
