"""convert_to_quant's 8-bit codes: W = code * scale, with a scale for each row or square block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from flux2_te.checkpoint.quant.base import Format, Rows, Tensors, fp8_rows, row_numbers, scale_into
from flux2_te.checkpoint.quant.comfy import marker_of
from flux2_te.checkpoint.tensor_names import Shape

if TYPE_CHECKING:
    from torch import Tensor

_BY_ROW = "float8_e4m3fn_rowwise"
_TYPES = {_BY_ROW: "F8_E4M3", "float8_e4m3fn_blockwise": "F8_E4M3", "int8_blockwise": "I8"}


class RowOrBlockScaled(Format):
    title = "convert_to_quant's rowwise and blockwise codes"

    @classmethod
    def detect(cls, tensors: Tensors, name: str, shape: Shape) -> Format | None:
        kind, settings = marker_of(tensors, name)
        if kind not in _TYPES:
            return None
        rows, width = shape
        scale = f"{name}_scale"
        codes = tensors.checked(name, shape, [_TYPES[kind]])
        if kind == _BY_ROW:
            return cls(
                kind, shape, (codes, replace(tensors.checked(scale, (rows,)), shape=(rows, 1)))
            )
        block = settings.get("group_size")
        if type(block) is not int or block < 1 or rows % block or width % block:
            raise tensors.refusal(name, f"{kind} in blocks of {block!r} for {rows} x {width}")
        return cls(kind, shape, (codes, tensors.checked(scale, (rows // block, width // block))))

    def _decode(self, parts: Sequence[Tensor], rows: Rows, out: Tensor) -> None:
        codes, scales = parts
        rows_in_a_block = len(codes) // len(scales)
        own_scales = scales[row_numbers(rows, scales) // rows_in_a_block, :, None]
        blocks = fp8_rows(codes, rows, out.device).unflatten(1, (scales.shape[1], -1))
        scale_into(out, blocks, own_scales)
