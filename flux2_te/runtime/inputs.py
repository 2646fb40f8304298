"""A batch's way to the device: its row table, and a vector for each of its tokens.

The embedding table stays mapped on the host, since on the card it would take 0.7 GiB or more.
Captions use a few thousand of its rows, and the device keeps those that it has been sent.
"""

import itertools
import operator
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from flux2_te.checkpoint.tensors import Table
from flux2_te.config.layouts import Layout
from flux2_te.model.rows import Rows, Span, describe, landing, lay_out
from flux2_te.model.weights import DTYPES
from flux2_te.planning.plan import Plan
from flux2_te.spec import Spec

_INLINE_BYTES = 2**16  # a larger copy from unpinned memory can wait for the card's earlier work


@dataclass(frozen=True)
class Batch:
    prompts: int
    spans: list[Span]  # a shared prefix's comes first
    sizes: list[int]  # of the three parts of `packed`
    packed: Tensor  # int32, on the host: the row table, each row's vector, and the result's sources

    @property
    def shape(self) -> tuple[int, ...]:
        """Batches of one shape launch the same kernels."""
        return self.prompts, max(span.rows for span in self.spans), *self.sizes


def _in_common(prefix: Sequence[int], ids: Sequence[int]) -> int:
    """A prompt's start can merge with the prefix's end, and each prompt keeps a row of its own."""
    return sum(itertools.takewhile(bool, map(operator.eq, prefix, ids[:-1])))


class Embedder:
    """Not for two threads at once. Each batch must be run before the next is packed."""

    def __init__(self, table: Table, spec: Spec, plan: Plan) -> None:
        self._table, self._layout = table, spec.layout
        self._pad_id, self._prefix = spec.tokenize.pad_id, spec.tokenize.prefix
        needed = plan.batch_size * spec.tokenize.limit + len(self._prefix) + 1
        capacity = min(max(plan.kept_vectors, needed), table.shape[0])
        dtype = DTYPES[plan.arithmetic]
        self.vectors = torch.empty(capacity, table.shape[1], dtype=dtype, device=plan.device)
        self._places: dict[int, int] = {}
        self._cuda = self.vectors.is_cuda

    def _send_vectors(self, ids: set[int]) -> None:
        new = list(ids.difference(self._places))
        if len(self._places) + len(new) > len(self.vectors):
            self._places, new = {}, list(ids)
        if new:
            first, dtype = len(self._places), self._table.dtype
            shape = len(new), self._table.shape[1]
            pinned = self._cuda and shape[0] * shape[1] * dtype.itemsize > _INLINE_BYTES
            values = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned)
            self._table.take(new, values)
            self.vectors[first : first + len(new)].copy_(values, non_blocking=self._cuda)
            self._places.update(zip(new, itertools.count(first)))

    def pack(self, prompts: Sequence[Sequence[int]]) -> Batch:
        self._send_vectors({self._pad_id}.union(self._prefix, *prompts))
        count, layouts = len(prompts), [self._layout(len(ids)) for ids in prompts]
        shared = [0] * count
        if prefix := self._prefix:
            prompts, shared = [prefix, *prompts], [0, *(_in_common(prefix, p) for p in prompts)]
            layouts.insert(0, Layout(len(prefix), lands=()))
        spans = lay_out(layouts, shared)
        table, places, place = describe(spans), array("i"), self._places.__getitem__
        pad = array("i", [place(self._pad_id)])
        for span, ids in zip(spans, prompts, strict=True):
            places.fromlist(list(map(place, ids[span.shared :])))
            places += pad * (span.rows - span.keys)
        sources = array("i", landing(spans[-count:], layouts[-count:]))
        packed = torch.frombuffer(table + places + sources, dtype=torch.int32)
        return Batch(count, spans, [len(table), len(places), len(sources)], packed)

    def pad_vector(self) -> Tensor:
        """On the device, once a batch has been packed."""
        return self.vectors[self._places[self._pad_id]].clone()

    def unpack(self, batch: Batch, packed: Tensor) -> tuple[Tensor, Rows, Tensor]:
        """Each row's embedding, the rows and the sources, from the device's copy of `packed`."""
        table, places, sources = packed.split(batch.sizes)
        return self.vectors.index_select(0, places), Rows(batch.spans, table), sources
