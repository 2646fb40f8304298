"""ComfyUI's FP8: W = code * scale, with one scale for the matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from flux2_te.checkpoint.quant.base import Format, Rows, Tensors, fp8_rows, scale_into
from flux2_te.checkpoint.quant.comfy import marker_of
from flux2_te.checkpoint.tensor_names import Shape

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_TYPES = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}


class TensorScaledFp8(Format):
    title = "ComfyUI's FP8"
    has_kernel = True

    @classmethod
    def detect(cls, tensors: Tensors, name: str, shape: Shape) -> Format | None:
        kind = marker_of(tensors, name).format
        if kind not in _TYPES:
            return None
        older = name.removesuffix("weight") + "scale_weight"
        codes = tensors.checked(name, shape, [_TYPES[kind]])
        scale = tensors.scalar(older if tensors.has(older) else f"{name}_scale")
        return cls(kind, shape, (codes, scale))

    def working_bytes(self, device: torch.device) -> int:
        return 4

    def _decode(self, parts: Sequence[Tensor], rows: Rows, out: Tensor) -> None:
        codes, scale = parts
        scale_into(out, fp8_rows(codes, rows, out.device), scale)
