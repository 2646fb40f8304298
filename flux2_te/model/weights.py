"""The trunk's weights as the forward sees them: frozen records, with projections merged."""

from dataclasses import dataclass

import torch
from torch import Tensor

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Matrix:
    weight: Tensor  # [out, in]
    bias: Tensor | None = None
    scales: Tensor | None = None  # fp32 [out], where the weight holds FP8 codes

    def part(self, start: int, end: int) -> "Matrix":
        """A view of some of the outputs."""
        bias, scales = (None if t is None else t[start:end] for t in (self.bias, self.scales))
        return Matrix(self.weight[start:end], bias, scales)


@dataclass(frozen=True)
class Layer:
    attention_gain: Tensor
    qkv: Matrix
    q_gain: Tensor | None
    k_gain: Tensor | None
    attention_out: Matrix
    mlp_gain: Tensor
    gate_up: Matrix
    down: Matrix
    storage: Tensor  # the bytes of all the above
