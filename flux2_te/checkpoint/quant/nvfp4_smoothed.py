"""NVFP4 with `pre_quant_scale`, which multiplies a matrix's input, and so its columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from flux2_te.checkpoint.quant.base import Format, Rows, Tensors, scale_into
from flux2_te.checkpoint.quant.nvfp4 import Nvfp4
from flux2_te.checkpoint.tensor_names import Shape

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class SmoothedNvfp4(Nvfp4):
    title = "NVFP4 with pre_quant_scale"

    @classmethod
    def detect(cls, tensors: Tensors, name: str, shape: Shape) -> Format | None:
        factors = name.removesuffix("weight") + "pre_quant_scale"
        if not tensors.has(factors):
            return None
        plain = Nvfp4.detect(tensors, name, shape)
        if plain is None:
            raise tensors.refusal(name, "given a pre_quant_scale outside NVFP4")
        return cls("nvfp4 smoothed", shape, (*plain.parts, tensors.checked(factors, shape[1:])))

    def working_bytes(self, device: torch.device) -> int:
        return super().working_bytes(device) + 4

    def _decode(self, parts: Sequence[Tensor], rows: Rows, out: Tensor) -> None:
        import torch

        values = out.new_empty(out.shape, dtype=torch.float32)
        super()._decode(parts[:-1], rows, values)
        scale_into(out, values, parts[-1])
