"""INT8 matmuls on a CPU, straight from weights that may lie in their file."""

import torch
from torch import Tensor

from flux2_te.model.cpu_matmul import rows_in_a_chunk
from flux2_te.planning.cpu import int8_matmul
from flux2_te.planning.hardware import Int8Matmul
from flux2_te.torch_private import OnednnInt8, OnednnInt8Convolution, int_mm

_SHIFTED_AT_ONCE = 2**22  # weights, which are still in the CPU's cache when they multiply


class PackedWeight:
    """A copy of a weight from which oneDNN multiplies a few rows at the rate of memory.

    The rows are the unsigned operand here, which with AVX2 may have only 7 bits. There each row
    is split in two: its codes' upper 7 bits, and their last.
    """

    def __init__(self, weight: Tensor) -> None:
        self._splits_rows = needs_small_pairs()
        self._packed: OnednnInt8 | OnednnInt8Convolution
        if self._splits_rows:  # AVX2's matmul would pack the weights again in every call
            self._packed = OnednnInt8Convolution(weight)
        else:
            self._packed = OnednnInt8(weight, usual_rows=1)
        self._offset = 64 if self._splits_rows else 128
        # With a zero point, oneDNN would sum the weights again in every call.
        offsets = torch.full((1, weight.shape[1]), self._offset, dtype=torch.uint8, device="cpu")
        self._offsets_sums = self._packed.times(offsets)

    def sums(self, codes: Tensor) -> Tensor:
        if not self._splits_rows:
            return self._sums(codes)
        upper, last = self._sums(torch.cat([codes >> 1, codes & 1])).chunk(2)
        return last.add_(upper, alpha=2)

    def _sums(self, codes: Tensor) -> Tensor:
        unsigned = codes.view(torch.uint8) + self._offset
        return self._packed.times(unsigned).sub_(self._offsets_sums)


def most_rows_when_packed() -> int:
    """More rows are worth packing themselves."""
    return 8 if needs_small_pairs() else 16


def needs_small_pairs() -> bool:
    """Whether two neighbouring codes of a row must sum to no more than one code may hold.

    AVX2 adds each pair of products in 16 bits. This costs the rows less than halving every code.
    """
    return int8_matmul() is Int8Matmul.AVX2


def sums(codes: Tensor, weight: Tensor) -> Tensor:
    """Returns codes @ weight.T, summed exactly and then rounded to fp32."""
    if int8_matmul() in (Int8Matmul.AVX512_VNNI, None):
        whole = int_mm(codes, weight.T)
        return whole.view(torch.float32).copy_(whole)  # in place: new memory is slow to touch
    # The rows stand where oneDNN expects weights, since they are far sooner packed.
    step = rows_in_a_chunk(weight, _SHIFTED_AT_ONCE)
    rows = OnednnInt8(codes, min(step, len(weight)))
    out = torch.empty(len(codes), len(weight), dtype=torch.float32, device="cpu")
    for chunk, columns in zip(weight.split(step), out.split(step, 1), strict=True):
        columns.copy_(rows.times(chunk.view(torch.uint8) ^ 128, zero_point=128).T)
    return out
