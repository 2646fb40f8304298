"""A tensor that a host program has loaded, in the form in which the engine reads weights."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from flux2_te.checkpoint.tensors import CHUNK_BYTES, SAMPLE_BYTES, Stamp, Table

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class HostTensor:
    """A `Stored` over a contiguous tensor in main memory, which nothing may write to."""

    values: Tensor
    check_mapping: Callable[[], None] = lambda: None  # raises if their file has been rewritten

    @property
    def kind(self) -> str:
        return str(self.values.dtype).removeprefix("torch.")

    @property
    def size(self) -> int:
        return self.values.nbytes

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def table(self) -> Table:
        return Table.of(self.values, self.check_mapping)

    def read(self) -> Tensor:
        self.check_mapping()
        return self.values

    def read_into(self, target: Tensor) -> None:
        import torch

        values = self.read()
        if not target.is_cuda:
            target.copy_(values)
            return
        # Each pinned chunk travels to the card while the next one is filled.
        length = CHUNK_BYTES // values.element_size()
        chunks = values.view(-1).split(length)
        for place, chunk in zip(target.view(-1).split(length), chunks, strict=True):
            pinned = torch.empty_like(chunk, device="cpu", pin_memory=True)
            place.copy_(pinned.copy_(chunk), non_blocking=True)

    def _bytes(self) -> memoryview:
        import torch

        return self.read().view(-1).view(torch.uint8).numpy().data

    def sample(self) -> bytes:
        return bytes(self._bytes()[:SAMPLE_BYTES])

    def digest(self) -> str:
        return hashlib.sha256(self._bytes()).hexdigest()

    def files(self) -> dict[Path, Stamp]:
        return {}
