"""ComfyUI's W3A8 to W6A8, whose short codes stand for rotated INT8 ones.

    W = rotated(round(level[code] * group's scale) * row's scale + group's correction)

A row holds its codes' low four bits, or two in W3A8, and then the rest of their bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from flux2_te.checkpoint.quant.base import Format, Rows, Tensors, constant, fp8_rows, looked_up
from flux2_te.checkpoint.quant.bits import low_bits_first, unpacked
from flux2_te.checkpoint.quant.comfy import GROUPED, LARGEST_KERNEL_ROTATION, is_rotation, marker_of
from flux2_te.checkpoint.quant.comfy_int8 import unrotate_into
from flux2_te.checkpoint.tensor_names import Shape

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class GroupedInt8(Format):
    bits: int = 4
    rotation: int = 256
    extras: tuple[str, ...] = ()  # the names of the parts after the first three
    title = "ComfyUI's W3A8 to W6A8"

    @property
    def has_kernel(self) -> bool:
        """A correction is no whole number, so the kernel could not rotate it exactly."""
        return "correction" not in self.extras and self.rotation <= LARGEST_KERNEL_ROTATION

    @property
    def scaled_together(self) -> int:
        return self.shape[1] // self.parts[1].shape[1]

    @classmethod
    def detect(cls, tensors: Tensors, name: str, shape: Shape) -> Format | None:
        kind, settings = marker_of(tensors, name)
        if kind not in GROUPED:
            return None
        rows, width = shape
        bits = GROUPED[kind]
        group = settings.get("group_size", 16)
        rotation = settings.get("convrot_groupsize", 256)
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

    def _decode(self, parts: Sequence[Tensor], rows: Rows, out: Tensor) -> None:
        import torch

        from flux2_te.model.int8 import rotated_exactly

        packed, group_scales, row_scales, *rest = parts
        extras = dict(zip(self.extras, rest, strict=True))
        packed = packed[rows].to(out.device)
        scales = fp8_rows(group_scales, rows, out.device)
        row_scales = row_scales[rows, None].to(out.device)
        codebook = extras.get("codebook")
        if "correction" in extras:
            corrections = extras["correction"].T[rows, :, None].to(out.device)
            values = self._whole(packed, scales, codebook) * row_scales[..., None] + corrections
            out.copy_(rotated_exactly(values.flatten(1), self.rotation))
            return
        if self.bits == 4 and group_scales.element_size() == 1 and self.scaled_together % 2 == 0:
            scale_bytes = group_scales.view(torch.uint8)[rows].to(out.device)
            codes = self._whole_from_table(packed, scale_bytes, codebook)
        else:
            codes = self._whole(packed, scales, codebook).flatten(1).to(torch.int8)
        # An int8 cannot be NaN, so a damaged scale has to reach the result through its row's.
        row_scales = row_scales + 0 * scales.sum(1, keepdim=True)
        unrotate_into(out, codes, self.rotation, row_scales)

    def _whole(self, packed: Tensor, scales: Tensor, codebook: Tensor | None) -> Tensor:
        """Returns the INT8 codes that some rows stand for, as fp32 [rows, groups, columns]."""
        from flux2_te.model.int8 import INT8_MAX

        low_bits = 2 if self.bits == 3 else 4
        low_bytes = packed.shape[1] * low_bits // self.bits
        codes = unpacked(packed[:, :low_bytes], low_bits_first(low_bits))
        high_bits = self.bits - low_bits
        if high_bits:
            codes |= unpacked(packed[:, low_bytes:], low_bits_first(high_bits)) << low_bits
        if codebook is None:
            levels = codes.float() - 2 ** (self.bits - 1)
        else:
            levels = looked_up(codebook.to(packed.device).float(), codes)
        values = levels.unflatten(1, (scales.shape[1], -1)).mul_(scales[..., None])
        return values.round_().clamp_(-INT8_MAX, INT8_MAX)

    def _whole_from_table(
        self, packed: Tensor, scale_bytes: Tensor, codebook: Tensor | None
    ) -> Tensor:
        """Returns them as int8, from a table of every byte under every scale, in fewer passes."""
        import torch

        every_byte = constant(tuple(range(256)), torch.uint8, packed.device)
        every_scale = every_byte.view(torch.float8_e4m3fn).float()[:, None]
        table = self._whole(every_byte.expand(256, 256), every_scale, codebook)
        pairs = table.to(torch.int8).view(torch.int16).flatten()
        groups = packed.unflatten(1, (scale_bytes.shape[1], -1))
        places = torch.add(groups, scale_bytes.int()[..., None], alpha=256)
        return looked_up(pairs, places).view(torch.int8).flatten(1)
