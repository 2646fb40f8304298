"""MLX's affine codes, as mflux and mlx-lm save them: W = code * group's scale + group's bias."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from flux2_te.checkpoint.quant.base import Format, Rows, Tensors
from flux2_te.checkpoint.quant.bits import low_bits_first, unpacked
from flux2_te.checkpoint.tensor_names import Shape

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Mlx(Format):
    bits: int = 4
    title = "MLX's affine codes"

    @classmethod
    def detect(cls, tensors: Tensors, name: str, shape: Shape) -> Format | None:
        layer = name.removesuffix("weight")
        rows, width = shape
        if not tensors.has(f"{layer}scales") or (words := tensors.get(name)).dtype != "U32":
            return None
        if not tensors.has(f"{layer}biases"):
            raise tensors.refusal(name, "MLX's mxfp4, mxfp8 or nvfp4")
        bits = 8 * words.size // (rows * width)
        groups = (0, *tensors.get(f"{layer}scales").shape)[-1]
        if bits not in (2, 3, 4, 5, 6, 8) or not groups or width % groups:
            raise tensors.refusal(
                name, f"MLX's in {bits} bits and {groups} groups for {width} columns"
            )
        codes = replace(words, dtype="U8", shape=(*words.shape[:1], width * bits // 8))
        codes.check(tensors.prefix + name, (rows, width * bits // 8), ["U8"])
        factors = (tensors.checked(layer + part, (rows, groups)) for part in ("scales", "biases"))
        return cls(f"mlx {bits} bits", shape, (codes, *factors), bits=bits)

    @staticmethod
    def is_configured(config: dict[str, Any]) -> bool:
        is_own = "quant_method" not in config and {"bits", "group_size"} <= config.keys()
        return is_own and config.get("mode", "affine") == "affine"

    def _decode(self, parts: Sequence[Tensor], rows: Rows, out: Tensor) -> None:
        packed, scales, biases = (part[rows].to(out.device) for part in parts)
        codes = unpacked(packed, low_bits_first(self.bits)).unflatten(1, (scales.shape[1], -1))
        out.copy_((codes.float() * scales[..., None] + biases[..., None]).flatten(1))
