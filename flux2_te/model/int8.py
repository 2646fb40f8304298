"""INT8 with one scale for each row, after a rotation that spreads a row's outliers.

The rotation is ComfyUI's: a Kronecker power of (J - 2R) / 2, where J is 4 x 4 ones and R reverses,
over groups of columns. It is orthogonal and its own inverse, so rotating both a matrix's input
and its weights leaves the product as it was.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from flux2_te.config.shapes import rotation_group
from flux2_te.model import cpu_int8
from flux2_te.model.weights import Matrix
from flux2_te.torch_private import int_mm

INT8_MAX = 127
SMALLEST_PEAK = 1e-20  # gives a row of zeros a scale
_FEWEST_GPU_ROWS = 17  # that torch's matmul takes


def rotated_exactly(rows: Tensor, group: int) -> Tensor:
    """Rotates [rows, width] with no matmul, so on whole numbers no setting can change a bit."""
    values = rows
    stride = 1
    while stride < group:
        fours = values.reshape(len(rows), -1, 4, stride)
        values = fours.sum(2, keepdim=True) / 2 - fours.flip(2)
        stride = 4 * stride
    return values.flatten(1)


@cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return rotated_exactly(torch.eye(size, dtype=torch.float32, device="cpu"), size).to(device)


def rotated(x: Tensor) -> Tensor:
    """Returns [rows, width] rotated, as a new fp32 tensor. It takes two matmuls of 16 x 16."""
    group = rotation_group(x.shape[1])
    inner = min(group, 16)
    values = x.float().reshape(-1, inner) @ _hadamard(inner, x.device)
    outer = group // inner
    if outer > 1:
        values = _hadamard(outer, x.device) @ values.view(-1, outer, inner)
    return values.view(x.shape)


def _peaks(x: Tensor) -> Tensor:
    return torch.maximum(x.amax(-1), -x.amin(-1))


def quantize_rows(x: Tensor, small_pairs: bool = False) -> tuple[Tensor, Tensor]:
    """Returns codes [rows, width] and fp32 scales [rows], whose product is about `x` rotated.

    With `small_pairs`, no two codes at an even and the next place sum past 128.
    """
    x = rotated(x)
    peaks = _peaks(x).clamp_min(SMALLEST_PEAK)
    if small_pairs:
        peaks = torch.maximum(peaks, _peaks(x[:, :-1:2] + x[:, 1::2]))
    return x.mul_((INT8_MAX / peaks)[:, None]).round_().to(torch.int8), peaks / INT8_MAX


def _sums(codes: Tensor, weight: Tensor) -> Tensor:
    if codes.is_cuda and len(codes) < _FEWEST_GPU_ROWS:
        return int_mm(F.pad(codes, (0, 0, 0, _FEWEST_GPU_ROWS)), weight.T)[: len(codes)]
    return int_mm(codes, weight.T)


def _sums_as_floats(codes: Tensor, weight: Tensor) -> Tensor:
    sums = _sums(codes, weight)
    return sums.view(torch.float32).copy_(sums)  # in place, to save the memory


def rotated_codes(codes: Tensor, group: int) -> tuple[Tensor, float]:
    """Rotates int8 [rows, width] exactly. The result is the tensor times the number."""
    if group == 1:
        return codes, 1.0
    if not rotates_by_matmul(group, codes.device):
        return rotated_exactly(codes.float(), group), 1.0
    # One matmul moves a tenth of the bytes that the steps of `rotated_exactly` move.
    sums = _sums(codes.reshape(-1, group), _signs(group, codes.device))
    return sums.view(codes.shape), group**-0.5


@cache
def rotates_by_matmul(group: int, device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip or not 16 <= group <= 256:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def _signs(size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return _hadamard(size, torch.device("cpu")).sign().to(torch.int8).to(device)


def scaled(sums: list[Tensor], row_scales: Tensor, matrix: Matrix) -> list[Tensor]:
    """Turns the sums for each of the matrix's pieces into its products, in place."""
    for product, piece in zip(sums, matrix.split(), strict=True):
        assert piece.scales is not None
        product.mul_(row_scales[:, None]).mul_(piece.scales)
        if piece.bias is not None:
            product.add_(piece.bias)
    return sums


def products(x: Tensor, matrix: Matrix) -> list[Tensor]:
    """Returns x @ weight.T + bias in fp32, for each of the matrix's pieces."""
    codes, scales = quantize_rows(x, small_pairs=x.is_cpu and cpu_int8.needs_small_pairs())
    sums = cpu_int8.sums if x.is_cpu else _sums_as_floats
    return scaled([sums(codes, weight) for weight in matrix.pieces()], scales, matrix)
