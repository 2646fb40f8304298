"""optimum-quanto in 8 bits: W = code * scale, for a row or the matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from flux2_te.checkpoint.quant.base import Format, Rows, Tensors, fp8_rows, scale_into
from flux2_te.checkpoint.tensor_names import Shape

if TYPE_CHECKING:
    from torch import Tensor


class Quanto(Format):
    title = "optimum-quanto in 8 bits"

    @classmethod
    def detect(cls, tensors: Tensors, name: str, shape: Shape) -> Format | None:
        if not tensors.has(f"{name}._data"):
            return None
        codes = tensors.checked(f"{name}._data", shape, ["I8", "F8_E4M3", "F8_E5M2"])
        scale = f"{name}._scale"
        for_rows = tensors.length(scale) > 1
        scales = tensors.checked(scale, (shape[0], 1)) if for_rows else tensors.scalar(scale)
        for side in ("input", "output"):  # these serve quanto's quantised activations
            unused = name.removesuffix("weight") + f"{side}_scale"
            if tensors.has(unused):
                tensors.get(unused)
        return cls(f"quanto {codes.kind}", shape, (codes, scales))

    @staticmethod
    def is_configured(config: dict[str, Any]) -> bool:
        return config.get("quant_method") == "quanto"

    @staticmethod
    def hidden_rows(tensors: Tensors, name: str) -> int | None:
        return tensors.length(f"{name}._data") if tensors.has(f"{name}._data") else None

    def _decode(self, parts: Sequence[Tensor], rows: Rows, out: Tensor) -> None:
        codes, scales = parts
        own_scales = scales[rows] if scales.numel() > 1 else scales
        scale_into(out, fp8_rows(codes, rows, out.device), own_scales)
