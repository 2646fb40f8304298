"""Packs a batch of requests into one small array: its row table, and each row's token."""

import itertools
import operator
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flux2_te.config.layouts import Layout
from flux2_te.engine.request import Request
from flux2_te.engine.token_vectors import TokenVectors
from flux2_te.model.rows import Rows, Span, describe, lay_out, rounded_rows

_SHORT = 256  # rows, which few captions pass; attention launches programs for the bound


class Shape(NamedTuple):
    """Batches of one shape launch the same kernels, and so can share a CUDA graph."""

    prompts: int
    rows: int  # with those between and after the spans, whose values nothing reads
    longest: int  # no span has more rows


class Batch(NamedTuple):
    requests: Sequence[Request]
    spans: list[Span]
    shape: Shape
    packed: Tensor  # int32, on the host: the row table, and then each row's place in the vectors

    def unpack(self, packed: Tensor, vectors: TokenVectors) -> tuple[Tensor, Rows]:
        """Returns each row's embedding, and the rows, from the device's copy of `packed`."""
        table = packed[: -self.shape.rows]
        places = packed[-self.shape.rows :]
        return vectors.values.index_select(0, places), Rows(self.spans, table, self.shape.longest)


def shared_count(prefix: Sequence[int], ids: Sequence[int], keys: int) -> int:
    """Counts a prompt's keys that match the prefix. It keeps at least one row of its own."""
    if ids[: len(prefix)] == prefix:
        return min(len(prefix), keys - 1)
    matches = itertools.takewhile(bool, map(operator.eq, prefix, ids))
    return min(sum(matches), keys - 1)


def _stride(layouts: Sequence[Layout], usual_rows: int) -> int:
    """Returns the rows of each prompt if all are padded to one common length, and else 0."""
    length, *others = {layout.tokens + layout.pads for layout in layouts}
    is_common = length == usual_rows or length % _SHORT == 0
    return length if is_common and not others else 0


def _rounded_shape(spans: list[Span], usual_rows: int, is_cuda: bool) -> Shape:
    """Rounds the batch's rows and its longest span's, so that shapes come again."""
    rows = spans[-1].start + spans[-1].rows
    if is_cuda:  # with no graph too, so that the bits are the same
        rows = rounded_rows(rows, len(spans))
    longest = max(span.rows for span in spans)
    if longest > usual_rows:
        bound = rounded_rows(longest)
    elif longest > _SHORT:
        bound = usual_rows
    else:
        bound = min(_SHORT, usual_rows)
    return Shape(len(spans), rows, min(bound, rows))


def pack(requests: Sequence[Request], vectors: TokenVectors, usual_rows: int) -> Batch:
    """The requests must share a prefix. The batch must be run before the next is packed."""
    prefix = requests[0].prefix
    vectors.send([[prefix.pad_id], *(request.ids for request in requests)])
    prefix_ids = array("i", prefix.ids)
    layouts = [request.layout for request in requests]
    shared = [shared_count(prefix_ids, each.ids, each.layout.tokens) for each in requests]
    stride = _stride(layouts, usual_rows)
    spans = lay_out(layouts, shared, stride)
    if stride:
        shape = Shape(len(spans), stride * len(spans), stride)
    else:
        shape = _rounded_shape(spans, usual_rows, vectors.values.is_cuda)

    places = vectors.places([prefix.pad_id]) * shape.rows
    for span, request in zip(spans, requests, strict=True):
        own = vectors.places(request.ids[span.shared :])
        places[span.start : span.start + len(own)] = own
    packed = torch.frombuffer(describe(spans, shape.rows) + places, dtype=torch.int32)
    return Batch(requests, spans, shape, packed)
