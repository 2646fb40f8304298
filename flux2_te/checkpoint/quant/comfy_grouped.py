"""ComfyUI's W3A8 to W6A8, whose short codes stand for rotated INT8 ones.

    W = rotated(round(level[code] * group's scale) * row's scale + group's correction)

A row holds its codes' low four bits, or two in W3A8, and then the rest of their bits.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from flux2_te.checkpoint.quant.base import Format, Tensors, fp8_rows
from flux2_te.checkpoint.quant.bits import low_bits_first, unpacked
from flux2_te.checkpoint.quant.comfy import GROUPED, LARGEST_KERNEL_ROTATION, is_rotation, marker_of
from flux2_te.checkpoint.tensor_names import Shape

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class GroupedInt8(Format):
    bits: int = 4
    rotation: int = 256
    extras: tuple[str, ...] = ()  # the names of the parts after the first three
    title = "ComfyUI's W3A8 to W6A8"

    @property
    def packing(self) -> str | None:
        """A correction is no whole number, so the kernel could not rotate it exactly."""
        is_exact = "correction" not in self.extras and self.rotation <= LARGEST_KERNEL_ROTATION
        return self.kind if is_exact else None

    @property
    def scaled_together(self) -> int:
        return self.shape[1] // self.parts[1].shape[1]

    @classmethod
    def detect(cls, tensors: Tensors, name: str, shape: Shape) -> Format | None:
        kind, settings = marker_of(tensors, name)
        if kind not in GROUPED:
            return None
        (rows, width), bits = shape, GROUPED[kind]
        group, rotation = settings.get("group_size", 16), settings.get("convrot_groupsize", 256)
        is_whole = type(group) is int and group > 0 and width % group == width % 8 == 0
        if not (is_whole and is_rotation(rotation, width)):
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
        if bits == 3 and "codebook" not in extras:
            raise tensors.refusal(name, f"{kind} with no codebook")
        parts += [tensors.checked(f"{name}_{extra}", shapes[extra]) for extra in extras]
        return cls(f"{kind} convrot {rotation}", shape, tuple(parts), 0, bits, rotation, extras)

    def _decode(self, parts: list[Tensor], rows: Tensor, device: torch.device) -> Tensor:
        from flux2_te.model.int8 import INT8_MAX, rotated_exactly

        packed, group_scales, row_scales, *rest = parts
        extras = dict(zip(self.extras, rest, strict=True))
        low_bits = 2 if self.bits == 3 else 4
        packed, low_bytes = packed[rows].to(device), self.shape[1] * low_bits // 8
        codes = unpacked(packed[:, :low_bytes], low_bits_first(low_bits))
        if high_bits := self.bits - low_bits:
            codes |= unpacked(packed[:, low_bytes:], low_bits_first(high_bits)) << low_bits
        if "codebook" in extras:
            levels = extras["codebook"].to(device).float()[codes.int()]
        else:
            levels = codes.float() - 2 ** (self.bits - 1)
        scales = fp8_rows(group_scales, rows, device)[..., None]
        values = (levels.unflatten(1, (scales.shape[1], -1)) * scales).round_()
        values.clamp_(-INT8_MAX, INT8_MAX)
        row_scales = row_scales[rows, None].to(device)
        if "correction" not in extras:
            return rotated_exactly(values.flatten(1), self.rotation) * row_scales
        values = values * row_scales[..., None] + extras["correction"].T[rows, :, None].to(device)
        return rotated_exactly(values.flatten(1), self.rotation)
