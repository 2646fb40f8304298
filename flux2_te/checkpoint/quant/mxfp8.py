"""mxfp8: W = code * 2^(e - 127), with an e for 32 columns. An e of 0 stands for zeros."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from flux2_te.checkpoint.quant.base import Format, Rows, Tensors, fp8_rows, scale_into
from flux2_te.checkpoint.quant.comfy import blocks_and_scales, marker_of, tiled_rows
from flux2_te.checkpoint.tensor_names import Shape

if TYPE_CHECKING:
    from torch import Tensor


class Mxfp8(Format):
    title = "mxfp8"
    has_kernel = True

    @classmethod
    def detect(cls, tensors: Tensors, name: str, shape: Shape) -> Format | None:
        if marker_of(tensors, name).format != "mxfp8":
            return None
        parts = blocks_and_scales(tensors, name, shape, 32, 1, "F8_E4M3", "F8_E8M0")
        return cls("mxfp8", shape, parts)

    def _decode(self, parts: Sequence[Tensor], rows: Rows, out: Tensor) -> None:
        import torch

        codes, tiled = parts
        values = fp8_rows(codes, rows, out.device).unflatten(1, (-1, 32))
        exponents = tiled_rows(tiled, rows)[:, : values.shape[1], None].to(out.device)
        scale_into(out, values, (exponents.int() << 23).view(torch.float32))
