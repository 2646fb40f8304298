"""Qwen's FP8: W[i, j] = code[i, j] * scale[i // 128, j // 128], though that is named an inverse."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from flux2_te.checkpoint.quant.base import Format, Tensors, fp8_rows
from flux2_te.checkpoint.tensor_names import Shape

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_BLOCK = 128


class BlockScaledFp8(Format):
    title, has_kernel = "Qwen's FP8 in blocks of 128 x 128", True

    @classmethod
    def detect(cls, tensors: Tensors, name: str, shape: Shape) -> Format | None:
        if not tensors.has(f"{name}_scale_inv"):
            return None
        codes = tensors.checked(name, shape, ["F8_E4M3"])
        grid = tuple(-(-n // _BLOCK) for n in shape)
        return cls("block fp8", shape, (codes, tensors.checked(f"{name}_scale_inv", grid)))

    @staticmethod
    def is_configured(config: dict[str, Any]) -> bool:
        return config.get("quant_method") == "fp8" and config.get("weight_block_size") == [128, 128]

    def _decode(self, parts: list[Tensor], rows: Tensor, device: torch.device) -> Tensor:
        codes, scales = parts
        spread = scales[rows // _BLOCK].to(device).float().repeat_interleave(_BLOCK, 1)
        return fp8_rows(codes, rows, device) * spread[:, : self.shape[1]]
