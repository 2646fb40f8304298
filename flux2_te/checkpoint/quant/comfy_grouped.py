"""ComfyUI's W4A8 and W6A8, whose short codes stand for rotated INT8 ones.

    W = rotated(round(level[code] * group's scale) * row's scale + group's correction)

A row holds its codes' low four bits, and in W6A8 then their high two.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from flux2_te.checkpoint.quant.base import Format, Tensors, fp8_rows
from flux2_te.checkpoint.quant.bits import low_bits_first, unpacked
from flux2_te.checkpoint.quant.comfy import GROUPED, is_rotation, marker_of
from flux2_te.checkpoint.tensor_names import Shape

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class GroupedInt8(Format):
    bits: int = 4
    rotation: int = 256
    extras: tuple[str, ...] = ()  # the names of the parts after the first three
    title = "ComfyUI's W4A8 and W6A8"

    @classmethod
    def detect(cls, tensors: Tensors, name: str, shape: Shape) -> Format | None:
        kind, settings = marker_of(tensors, name)
        if kind not in GROUPED:
            return None
        (rows, width), bits = shape, GROUPED[kind]
        group, rotation = settings.get("group_size", 16), settings.get("convrot_groupsize", 256)
        if type(group) is not int or group < 1 or width % group or not is_rotation(rotation, width):
            sizes = f"in groups of {group!r} and {rotation!r} for {width} columns"
            raise tensors.refusal(name, f"{kind} {sizes}")
        scales = tensors.checked(f"{name}_s_rel", (rows, width // group), ["F8_E4M3", "U8", "F32"])
        parts = [
            replace(tensors.checked(name, (rows, width * bits // 8), ["I8", "U8"]), dtype="U8"),
            replace(scales, dtype="F8_E4M3") if scales.dtype == "U8" else scales,
            tensors.checked(f"{name}_s_channel", (rows,)),
        ]
        shapes = {"codebook": (2**bits,), "correction": (width // group, rows)}
        extras = tuple(extra for extra in shapes if tensors.has(f"{name}_{extra}"))
        parts += [tensors.checked(f"{name}_{extra}", shapes[extra]) for extra in extras]
        return cls(f"{kind} convrot {rotation}", shape, tuple(parts), 0, bits, rotation, extras)

    def _decode(self, parts: list[Tensor], rows: Tensor, device: torch.device) -> Tensor:
        from flux2_te.model.int8 import INT8_MAX, rotated_exactly

        packed, group_scales, row_scales, *rest = parts
        extras, half = dict(zip(self.extras, rest, strict=True)), self.shape[1] // 2
        packed = packed[rows].to(device)
        codes = unpacked(packed[:, :half], low_bits_first(4))
        if self.bits == 6:
            codes |= unpacked(packed[:, half:], low_bits_first(2)) << 4
        if "codebook" in extras:
            levels = extras["codebook"].to(device).float()[codes.int()]
        else:
            levels = codes.float() - 2 ** (self.bits - 1)
        scales = fp8_rows(group_scales, rows, device)[..., None]
        values = (levels.unflatten(1, (scales.shape[1], -1)) * scales).round_()
        values.clamp_(-INT8_MAX, INT8_MAX).mul_(row_scales[rows, None, None].to(device))
        if "correction" in extras:
            values += extras["correction"].T[rows, :, None].to(device)
        return rotated_exactly(values.flatten(1), self.rotation)
