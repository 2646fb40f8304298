"""Decodes quantised matrices on a card: with Triton's kernels, or with their decoders in torch."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from flux2_te.checkpoint.quant.base import Decoded, is_packed
from flux2_te.checkpoint.quant.comfy_grouped import GroupedInt8
from flux2_te.checkpoint.quant.comfy_int8 import Int8
from flux2_te.checkpoint.tensors import FLOATS, FileTensor, Lazy, Readable, Stored
from flux2_te.planning.needs import DECODED_WHILE_LOADING, DECODING_BYTES, QUANTIZERS

if TYPE_CHECKING:
    from flux2_te.kernels.unpack import Coded

_UPLOADING = threading.Semaphore(QUANTIZERS)  # each holds a packed matrix
_checked: set[object] = set()


def typed(part: FileTensor, data: Tensor) -> Tensor:
    """Returns a part's bytes with its own type and shape."""
    return data.view(getattr(torch, part.kind)).view(part.shape)


def coded(stored: Stored, parts: Sequence[Tensor]) -> Coded:
    """Describes a matrix to the kernels. One that is not quantised has its values as its part."""
    from flux2_te.kernels.unpack import Coded

    if not is_packed(stored):
        return Coded("plain", stored.shape, (*parts, None, None, None))
    given: list[Tensor | None] = [
        tensor if part.dtype in FLOATS else tensor.view(torch.uint8)
        for part, tensor in zip(stored.parts, parts, strict=True)
    ]
    given += [None] * (4 - len(given))
    if isinstance(stored, Int8):
        return Coded("int8", stored.shape, given, rotation=stored.group)
    if isinstance(stored, GroupedInt8):
        codes, group_scales, row_scales, codebook = given
        given = [codes, row_scales, group_scales, codebook]
        return Coded(
            "int8", stored.shape, given, 2, stored.rotation, stored.bits, stored.scaled_together
        )
    kind = stored.kind.removesuffix(" interleaved")
    return Coded(kind, stored.shape, given, stored.interleaved_head or 2)


def _by_kernel(matrix: Coded) -> partial[None]:
    from flux2_te.kernels.unpack import unpack
    from flux2_te.kernels.unrotate import unrotate

    return partial(unrotate if matrix.kind == "int8" else unpack, matrix)


@dataclass(frozen=True)
class Unpacker:
    uses_kernels: bool
    elements_at_once: int = DECODED_WHILE_LOADING  # by a decoder in torch, or more by a frugal one

    def source(self, stored: Decoded, parts: Sequence[Tensor]) -> Readable:
        """Returns the matrix, which is decoded from these parts on the card when it is read."""
        if self.uses_kernels and stored.has_kernel:
            return Lazy(stored.shape, _by_kernel(coded(stored, parts)))
        at_once = self.elements_at_once * DECODING_BYTES // stored.working_bytes(parts[0].device)
        return Lazy(stored.shape, partial(stored.decode_into, parts, elements_at_once=at_once))

    def _upload_and_decode(self, stored: Decoded, target: Tensor) -> None:
        with _UPLOADING:
            parts = [_uploaded(part, target) for part in stored.parts]
            self.source(stored, parts).read_into(target)
            del parts  # before the next thread takes its own

    def from_files(self, tensors: Mapping[str, Stored]) -> dict[str, Readable]:
        """Returns the tensors. A quantised one travels as it is stored when a card reads it."""
        sources: dict[str, Readable] = dict(tensors)
        for name, stored in tensors.items():
            if is_packed(stored):
                sources[name] = Lazy(stored.shape, partial(self._upload_and_decode, stored))
        return sources


def _uploaded(part: FileTensor, beside: Tensor) -> Tensor:
    values = typed(part, beside.new_empty(part.size, dtype=torch.uint8))
    part.read_into(values)
    return values


def check_kernels(
    tensors: Mapping[str, Stored], device: torch.device, dtype: torch.dtype, multiplies: bool
) -> None:
    """Compiles the kernels for these tensors, and raises if one disagrees with the host's decoder.

    With `multiplies`, that includes those that multiply straight from the packed weights.
    """
    for stored in tensors.values():
        if is_packed(stored) and stored.has_kernel:
            last_type = stored.parts[-1].dtype
            case = stored.kind, stored.shape[1] % 16, last_type, device, dtype, multiplies
            if case not in _checked:
                _check_first_rows(stored, device, dtype, multiplies)
                _checked.add(case)


def _check_first_rows(
    stored: Decoded, device: torch.device, dtype: torch.dtype, multiplies: bool
) -> None:
    rows = min(stored.interleaved_head or 4, stored.shape[0])
    width = stored.shape[1]
    codes, *scales = (part.read() for part in stored.parts)
    parts = [part.to(device) for part in (codes[:rows], *scales)]
    matrix = coded(stored, parts)._replace(shape=(rows, width))
    expected = torch.empty(rows, width, dtype=torch.float32, device="cpu")
    stored.table().take(list(range(rows)), expected)

    values = torch.empty(rows, width, dtype=dtype, device=device)
    _by_kernel(matrix)(values)
    is_right = torch.equal(values.cpu().nan_to_num(), expected.to(dtype).nan_to_num())
    if multiplies:
        from flux2_te.kernels.packed_matmul import packed_matmul

        x = torch.arange(width, device="cpu").cos().to(dtype)
        sums = torch.zeros(1, rows, dtype=torch.float32, device=device)
        packed_matmul([(matrix, None)], x[None].to(device), sums, True)
        terms = expected * x
        is_right &= not ((sums.cpu() - terms.sum(1)).abs() > 1e-3 * terms.norm(dim=1)).any()
    if not is_right:
        raise ValueError(f"the kernel for {stored.kind} gives wrong values")
