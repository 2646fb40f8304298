"""Qwen's FP8: W[i, j] = code[i, j] * scale[i // 128, j // 128], though that is named an inverse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from flux2_te.checkpoint.quant.base import Format, Rows, Tensors, fp8_rows, row_numbers, scale_into
from flux2_te.checkpoint.tensor_names import Shape

if TYPE_CHECKING:
    from torch import Tensor

_BLOCK = 128


class BlockScaledFp8(Format):
    title = "Qwen's FP8 in blocks of 128 x 128"
    has_kernel = True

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

    def _decode(self, parts: Sequence[Tensor], rows: Rows, out: Tensor) -> None:
        import torch.nn.functional as F

        codes, scales = parts
        values = fp8_rows(codes, rows, out.device)
        spare_columns = -self.shape[1] % _BLOCK
        if spare_columns:
            values = F.pad(values, (0, spare_columns))
        own_scales = scales[row_numbers(rows, scales) // _BLOCK, :, None]
        scale_into(out, values.unflatten(1, (-1, _BLOCK)), own_scales)
