"""INT8 matmuls on a CPU, straight from weights that may lie in their file."""

import torch
from torch import Tensor

from flux2_te.planning.cpu import int8_matmul
from flux2_te.planning.hardware import Int8Matmul
from flux2_te.torch_private import OnednnInt8, OnednnInt8Convolution, int_mm

_SHIFTED_AT_ONCE = 2**22  # weights, which are still in the CPU's cache when they multiply


class PackedWeight:
    """A copy of a weight from which oneDNN multiplies a few rows at the rate of memory.

    The rows are the unsigned operand here, so with AVX2 they have only 7 bits.
    """

    def __init__(self, weight: Tensor) -> None:
        self._packed: OnednnInt8 | OnednnInt8Convolution
        if int8_matmul() is Int8Matmul.AVX2:  # whose matmul would pack them again in every call
            self._packed = OnednnInt8Convolution(weight)
        else:
            self._packed = OnednnInt8(weight, usual_rows=1)
        self._offset = largest_code_when_packed() + 1
        # With a zero point, oneDNN would sum the weights again in every call.
        offsets = torch.full((1, weight.shape[1]), self._offset, dtype=torch.uint8, device="cpu")
        self._offsets_sums = self._packed.times(offsets)

    def sums(self, codes: Tensor) -> Tensor:
        unsigned = codes.view(torch.uint8) + self._offset
        return self._packed.times(unsigned).sub_(self._offsets_sums)


def largest_code_when_packed() -> int:
    return 63 if needs_small_pairs() else 127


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
    step = max(_SHIFTED_AT_ONCE // weight.shape[1] // 64, 1) * 64
    rows = OnednnInt8(codes, min(step, len(weight)))
    out = torch.empty(len(codes), len(weight), dtype=torch.float32, device="cpu")
    for chunk, columns in zip(weight.split(step), out.split(step, 1), strict=True):
        columns.copy_(rows.times(chunk.view(torch.uint8) ^ 128, zero_point=128).T)
    return out
