"""The rows of the embedding table that the device holds.

Where the plan has no room for the whole table, that stays mapped on the host. Captions use a few
thousand of its rows, and the device keeps those that it has been sent.
"""

import itertools
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from flux2_te.checkpoint.tensors import Table

INLINE_BYTES = 2**16  # a larger copy from unpinned memory can wait for the card's earlier work


def take_rows(table: Table, ids: list[int], for_cuda: bool) -> Tensor:
    """Returns rows of a host's table, ready to be copied to the device without a wait."""
    shape = len(ids), table.shape[1]
    is_pinned = for_cuda and shape[0] * shape[1] * table.dtype.itemsize > INLINE_BYTES
    values = torch.empty(shape, dtype=table.dtype, device="cpu", pin_memory=is_pinned)
    table.take(ids, values)
    return values


class TokenVectors:
    @torch.inference_mode(False)  # a later call outside that mode must be able to write to it
    def __init__(
        self, table: Table | Tensor, capacity: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        """`table` is on the host, or is a tensor that holds all of it on the device."""
        self._vocabulary = table.shape[0]
        self._places: dict[int, int] = {}
        self._on_host: Table | None = None
        if isinstance(table, Table):
            self._on_host = table
            shape = min(capacity, self._vocabulary), table.shape[1]
            self.values = torch.empty(shape, dtype=dtype, device=device)
        else:
            self.values = table

    def can_hold(self, tokens: int) -> bool:
        return len(self.values) >= min(tokens, self._vocabulary)

    def send(self, texts: Sequence[Sequence[int]]) -> None:
        """Puts these tokens' vectors on the device. If it is full, all others are dropped."""
        if self._on_host is None:
            return
        ids = set[int]().union(*texts)
        new = list(ids.difference(self._places))
        if len(self._places) + len(new) > len(self.values):
            self._places = {}
            new = list(ids)
        if not new:
            return
        first = len(self._places)
        is_cuda = self.values.is_cuda
        rows = take_rows(self._on_host, new, is_cuda)
        self.values[first : first + len(new)].copy_(rows, non_blocking=is_cuda)
        self._places.update(zip(new, itertools.count(first)))

    def places(self, ids: Sequence[int]) -> "array[int]":
        """Returns each token's row in `values`."""
        if self._on_host is None:
            return array("i", ids)
        return array("i", list(map(self._places.__getitem__, ids)))
