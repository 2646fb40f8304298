"""FP8 (e4m3) with one scale a row, for weights and activations alike.

A scale for each row keeps a trained model's few huge rows from flushing the others to zero.
"""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_PEAK = 1e-20  # gives a row of zeros a scale


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes [rows, width] and fp32 scales [rows], such that x is about codes * scales."""
    x = x.float()
    peak = x.abs().amax(-1).clamp_min(SMALLEST_PEAK)
    return (x * (FP8_MAX / peak)[:, None]).to(FP8), peak / FP8_MAX
