"""NVFP4: W = value * block scale * tensor scale, with two codes a byte and blocks of 16."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, product
from typing import TYPE_CHECKING

from flux2_te.checkpoint.quant.base import (
    Format,
    Rows,
    Tensors,
    constant,
    nibble_values,
    scale_into,
)
from flux2_te.checkpoint.quant.comfy import blocks_and_scales, marker_of, tiled_rows
from flux2_te.checkpoint.tensor_names import Shape

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1 = (*_SIZES, *(-size for size in _SIZES))  # the value of each code
_PAIRS = tuple(chain.from_iterable(product(E2M1, E2M1)))  # of each byte, the high code first


class Nvfp4(Format):
    title = "NVFP4"
    has_kernel = True

    @classmethod
    def detect(cls, tensors: Tensors, name: str, shape: Shape) -> Format | None:
        if marker_of(tensors, name).format != "nvfp4":
            return None
        parts = blocks_and_scales(tensors, name, shape, 16, 2, "U8", "F8_E4M3")
        return cls("nvfp4", shape, (*parts, tensors.scalar(f"{name}_scale_2")))

    def working_bytes(self, device: torch.device) -> int:
        return 5

    def _decode(self, parts: Sequence[Tensor], rows: Rows, out: Tensor) -> None:
        import torch

        packed, tiled, scale = parts
        pairs = constant(_PAIRS, torch.bfloat16, out.device)
        values = nibble_values(pairs, packed[rows].to(out.device)).unflatten(1, (-1, 16))
        scale_bytes = tiled_rows(tiled, rows)[:, : values.shape[1], None].to(out.device)
        block_scales = scale_bytes.view(torch.float8_e4m3fn).float() * scale.to(out.device)
        scale_into(out, values, block_scales)
