"""ComfyUI's int8: W = code * scale, for a row or the matrix. ConvRot then rotates column groups."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeGuard

from flux2_te.checkpoint.quant.base import Format, Rows, Tensors, scale_into
from flux2_te.checkpoint.quant.comfy import LARGEST_KERNEL_ROTATION, is_rotation, marker_of
from flux2_te.checkpoint.tensor_names import Shape, layer_of
from flux2_te.checkpoint.tensors import Stored
from flux2_te.config.shapes import rotation_group

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class Int8(Format):
    group: int = 1  # a power of 4
    title = "ComfyUI's int8"

    @property
    def has_kernel(self) -> bool:
        return self.group <= LARGEST_KERNEL_ROTATION

    @classmethod
    def detect(cls, tensors: Tensors, name: str, shape: Shape) -> Format | None:
        kind, settings = marker_of(tensors, name)
        if kind != "int8_tensorwise":
            return None
        group = settings.get("convrot_groupsize", 256) if settings.get("convrot") else 1
        if not is_rotation(group, shape[1]):
            raise tensors.refusal(
                name, f"int8 with convrot in groups of {group!r} for {shape[1]} columns"
            )
        codes = tensors.checked(name, shape, ["I8"])
        scale = f"{name}_scale"
        for_rows = tensors.length(scale) > 1
        scales = tensors.checked(scale, (shape[0], 1)) if for_rows else tensors.scalar(scale)
        kind = f"int8 convrot {group}" if group > 1 else "int8"
        return cls(kind, shape, (codes, scales), group=group)

    def working_bytes(self, device: torch.device) -> int:
        from flux2_te.model.int8 import rotates_by_matmul

        return 4 if rotates_by_matmul(self.group, device) else super().working_bytes(device)

    def _decode(self, parts: Sequence[Tensor], rows: Rows, out: Tensor) -> None:
        codes, scales = parts
        own_scales = scales[rows] if scales.numel() > 1 else scales
        unrotate_into(out, codes[rows].to(out.device), self.group, own_scales)


def unrotate_into(out: Tensor, codes: Tensor, group: int, scales: Tensor) -> None:
    """Writes the int8 `codes` to `out`, rotated in groups of columns and then scaled."""
    from flux2_te.model.int8 import rotated_codes

    sums, factor = rotated_codes(codes, group)
    scale_into(out, sums, scales.float() * factor)


def runs_as_stored(stored: object) -> TypeGuard[Int8]:
    """Whether the INT8 matmuls take this matrix as it is, since it has their rotation."""
    return isinstance(stored, Int8) and stored.group == rotation_group(stored.shape[1])


def all_run_as_stored(tensors: Mapping[str, Stored]) -> bool:
    matrices = (t for n, t in tensors.items() if layer_of(n) is not None and len(t.shape) == 2)
    return all(map(runs_as_stored, matrices))
