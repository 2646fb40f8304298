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

from flux2_te.checkpoint.tensors import Table
from flux2_te.model.rows import Rows, Span, describe, lay_out
from flux2_te.model.weights import DTYPES
from flux2_te.planning.plan import Plan

_INLINE_BYTES = 2**16  # a larger copy from unpinned memory can wait for the card's earlier work


@dataclass(frozen=True)
class Batch:
    spans: list[Span]
    packed: Tensor  # int32, on the host: the row table, then each row's place among the vectors


class Embedder:
    """Not for two threads at once. Each batch must be run before the next is packed."""

    def __init__(self, table: Table, pad_id: int, length: int, pads_left: bool, plan: Plan) -> None:
        self._table, self._pad_id, self._length, self._pads_left = table, pad_id, length, pads_left
        capacity = min(max(plan.kept_vectors, plan.batch_size * length + 1), table.shape[0])
        dtype = DTYPES[plan.arithmetic]
        self._vectors = torch.empty(capacity, table.shape[1], dtype=dtype, device=plan.device)
        self._places: dict[int, int] = {}
        self._cuda = self._vectors.is_cuda

    def _send_vectors(self, ids: set[int]) -> None:
        new = list(ids.difference(self._places))
        if len(self._places) + len(new) > len(self._vectors):
            self._places, new = {}, list(ids)
        if new:
            first, shape, dtype = (
                len(self._places),
                (len(new), self._table.shape[1]),
                self._table.dtype,
            )
            pinned = self._cuda and shape[0] * shape[1] * dtype.itemsize > _INLINE_BYTES
            values = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned)
            self._table.take(new, values)
            self._vectors[first : first + len(new)].copy_(values, non_blocking=self._cuda)
            self._places.update(zip(new, itertools.count(first)))

    def pack(self, prompts: Sequence[Sequence[int]]) -> Batch:
        self._send_vectors({self._pad_id}.union(*prompts))
        spans = lay_out(list(map(len, prompts)), self._length, self._pads_left)
        packed, place = describe(spans), self._places.__getitem__
        pad = array("i", [place(self._pad_id)])
        for span, ids in zip(spans, prompts, strict=True):
            packed.fromlist(list(map(place, ids)))
            packed += pad * (span.rows - span.keys)
        return Batch(spans, torch.frombuffer(packed, dtype=torch.int32))

    def pad_vector(self) -> Tensor:
        """On the device, once a batch has been packed."""
        return self._vectors[self._places[self._pad_id]].clone()

    def unpack(self, batch: Batch, packed: Tensor) -> tuple[Tensor, Rows]:
        """Each row's embedding, and the rows, from the device's copy of `batch.packed`."""
        rows = batch.spans[-1].start + batch.spans[-1].rows
        return self._vectors.index_select(0, packed[-rows:]), Rows(batch.spans, packed[:-rows])
