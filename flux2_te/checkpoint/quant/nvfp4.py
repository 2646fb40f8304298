"""NVFP4: W = value * block scale * tensor scale, with two codes a byte and blocks of 16."""

from __future__ import annotations

from typing import TYPE_CHECKING

from flux2_te.checkpoint.quant.base import Format, Tensors, nibbles
from flux2_te.checkpoint.quant.comfy import blocks_and_scales, marker_of, tiled_rows
from flux2_te.checkpoint.tensor_names import Shape

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class Nvfp4(Format):
    title, has_kernel = "NVFP4", True

    @classmethod
    def detect(cls, tensors: Tensors, name: str, shape: Shape) -> Format | None:
        if marker_of(tensors, name).format != "nvfp4":
            return None
        parts = blocks_and_scales(tensors, name, shape, 16, 2, "U8", "F8_E4M3")
        return cls("nvfp4", shape, (*parts, tensors.scalar(f"{name}_scale_2")))

    def _decode(self, parts: list[Tensor], rows: Tensor, device: torch.device) -> Tensor:
        import torch

        packed, tiled, scale = parts
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device=device)
        values = torch.cat([sizes, -sizes])[nibbles(packed[rows].to(device))]
        scales = tiled_rows(tiled, rows).to(device)
        blocks = scales.view(torch.float8_e4m3fn).float()[:, : values.shape[1] // 16] * scale.item()
        return (values.unflatten(1, (-1, 16)) * blocks[..., None]).flatten(1)[:, : self.shape[1]]
