"""A batch's way to the device: its row table, and a vector for each of its tokens.

Where the plan has no room for the whole embedding table, that stays mapped on the host. Captions
use a few thousand of its rows, and the device keeps those that it has been sent.
"""

import itertools
import operator
from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from flux2_te.checkpoint.tensors import Table
from flux2_te.config.layouts import Layout
from flux2_te.model.rows import Rows, Span, describe, lay_out, rounded_rows
from flux2_te.model.weights import DTYPES
from flux2_te.planning.plan import Plan
from flux2_te.spec import Spec

INLINE_BYTES = 2**16  # a larger copy from unpinned memory can wait for the card's earlier work
_SHORT = 256  # rows, which few captions pass; attention launches programs for the bound


class Batch(NamedTuple):
    spans: list[Span]
    layouts: list[Layout]
    rows: int  # with those between and after the spans, whose values nothing reads
    longest: int  # no span has more rows
    packed: Tensor  # int32, on the host: the row table, and then each row's vector

    @property
    def shape(self) -> tuple[int, ...]:
        """(prompts, rows, longest span). Batches of one shape launch the same kernels."""
        return len(self.spans), self.rows, self.longest


def in_common(prefix: Sequence[int], ids: Sequence[int]) -> int:
    """Counts a prompt's ids that match the prefix. It keeps at least one row of its own."""
    if len(ids) > len(prefix) and ids[: len(prefix)] == prefix:
        return len(prefix)
    return sum(itertools.takewhile(bool, map(operator.eq, prefix, ids[:-1])))


class Embedder:
    """Turns ids into batches, for one thread. Each must be run before the next is packed."""

    def __init__(self, table: Table | Tensor, spec: Spec, plan: Plan) -> None:
        """`table` is on the host, or is a tensor that holds all of it on the device."""
        self._layout = lru_cache(1024)(spec.layout)
        self._limit = spec.tokenize.limit
        self._pad_id = spec.tokenize.pad_id
        self._prefix = array("i", spec.tokenize.prefix)
        self._stride = self._limit if spec.recipe.has_fixed_rows(self._limit) else 0
        self._usual = spec.usual_tokens
        self._places: dict[int, int] = {}
        self._table = table if isinstance(table, Table) else None
        if isinstance(table, Table):
            needed = max(plan.batch_size * self._usual, self._limit) + 1
            shape = min(max(plan.kept_vectors, needed), table.shape[0]), table.shape[1]
            table = torch.empty(shape, dtype=DTYPES[plan.arithmetic], device=plan.device)
        self.vectors = table
        self._cuda = table.is_cuda

    def _take(self, table: Table, ids: list[int]) -> Tensor:
        shape = len(ids), table.shape[1]
        pinned = self._cuda and shape[0] * shape[1] * table.dtype.itemsize > INLINE_BYTES
        values = torch.empty(shape, dtype=table.dtype, device="cpu", pin_memory=pinned)
        table.take(ids, values)
        return values

    def _send_vectors(self, table: Table, ids: set[int]) -> None:
        new = list(ids.difference(self._places))
        if len(self._places) + len(new) > len(self.vectors):
            self._places = {}
            new = list(ids)
        if new:
            first = len(self._places)
            values = self._take(table, new)
            self.vectors[first : first + len(new)].copy_(values, non_blocking=self._cuda)
            self._places.update(zip(new, itertools.count(first)))

    def _placed(self, ids: Sequence[int]) -> "array[int]":
        return array("i", list(map(self._places.__getitem__, ids)) if self._table else ids)

    def _stride_of(self, layouts: Sequence[Layout]) -> int:
        """Returns the rows of each prompt if all are padded to one round length, and else 0."""
        length, *others = {layout.tokens + layout.pads for layout in layouts}
        return 0 if others or length % _SHORT else length

    def _bounds(self, spans: list[Span]) -> tuple[int, int]:
        """Returns the batch's rows and its longest span's, rounded so that shapes come again."""
        rows = spans[-1].start + spans[-1].rows
        longest = max(span.rows for span in spans)
        rows = rounded_rows(rows) if self._cuda else rows  # with no graph too: same bits
        bounds = (n for n in (_SHORT, self._usual) if longest <= n <= self._usual)
        return rows, min(rows, next(bounds, 0) or rounded_rows(longest))

    def pack(self, prompts: Sequence[Sequence[int]], given: Sequence[Layout] = ()) -> Batch:
        """Lays the prompts out as `given`, or else as the recipe does."""
        if self._table:
            self._send_vectors(self._table, {self._pad_id}.union(*prompts))
        layouts = list(given) or [self._layout(len(ids)) for ids in prompts]
        stride = self._stride_of(given) if given else self._stride
        keys = (ids[: layout.tokens] for ids, layout in zip(prompts, layouts, strict=True))
        spans = lay_out(layouts, (in_common(self._prefix, ids) for ids in keys), stride)
        rows, longest = (stride * len(spans), stride) if stride else self._bounds(spans)
        places = self._placed([self._pad_id]) * rows
        for span, ids in zip(spans, prompts, strict=True):
            own = self._placed(ids[span.shared :])
            places[span.start : span.start + len(own)] = own
        packed = torch.frombuffer(describe(spans, rows) + places, dtype=torch.int32)
        return Batch(spans, layouts, rows, longest, packed)

    def look_up(self, ids: list[int]) -> Tensor:
        """Vectors on the device, apart from any batch."""
        if self._table is None:
            return torch.stack([self.vectors[n] for n in ids])
        return self._take(self._table, ids).to(self.vectors, non_blocking=self._cuda)

    def unpack(self, batch: Batch, packed: Tensor) -> tuple[Tensor, Rows]:
        """Each row's embedding, and the rows, from the device's copy of `packed`."""
        table = packed[: -batch.rows]
        places = packed[-batch.rows :]
        return self.vectors.index_select(0, places), Rows(batch.spans, table, batch.longest)
