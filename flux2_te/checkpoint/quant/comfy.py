"""What ComfyUI's formats share: the marker that names a layer's format, and tiled scales."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any, NamedTuple

from flux2_te.checkpoint.quant.base import Tensors
from flux2_te.checkpoint.tensor_names import Shape
from flux2_te.checkpoint.tensors import FileTensor

if TYPE_CHECKING:
    from torch import Tensor


GROUPED = {"asym_w4a8_int8": 4, "w6a8_int8": 6}  # and their bits


def is_rotation(group: object, width: int) -> bool:
    """Whether that many of a matrix's columns can be rotated together."""
    return type(group) is int and group in [4**n for n in range(8)] and width % group == 0


class Marker(NamedTuple):
    format: str  # empty for a layer that has no marker
    settings: dict[str, Any]


def marker_of(tensors: Tensors, name: str) -> Marker:
    """A weight's marker, from a tensor beside it, from the header, or from an older file's flag."""
    layer = name.removesuffix(".weight")
    keys = (tensors.prefix + layer, f"model.{layer}", layer)
    marker = next(filter(None, map(tensors.marked_in_header.get, keys)), None)
    if tensors.has(f"{layer}.comfy_quant"):
        try:
            marker = json.loads(tensors.get(f"{layer}.comfy_quant").raw())
        except ValueError:
            marker = {"format": "of an unreadable comfy_quant"}
    if isinstance(marker, dict):
        settings = (marker["params"] if isinstance(marker.get("params"), dict) else {}) | marker
        kind = str(marker.get("format"))
        rotated = any("convrot" in key and value for key, value in settings.items())
        is_other = rotated and kind not in ("int8_tensorwise", *GROUPED)
        return Marker(f"{kind} with convrot" if is_other else kind, settings)
    if tensors.has(f"{layer}.scale_weight") and any(
        n.endswith("scaled_fp8") for n in tensors.names
    ):
        is_e5m2 = tensors.get(name).dtype == "F8_E5M2"
        return Marker("float8_e5m2" if is_e5m2 else "float8_e4m3fn", {})
    return Marker("" if marker is None else str(marker), {})


def blocks_and_scales(
    tensors: Tensors, name: str, shape: Shape, block: int, per_byte: int, codes: str, scales: str
) -> tuple[FileTensor, FileTensor]:
    """A weight's codes, padded to whole blocks, and their tiled scales, of these two types."""
    rows, blocks = shape[0], -(-shape[1] // block)
    stored = rows if tensors.length(name) == rows else rows + -rows % block
    values = tensors.checked(name, (stored, blocks * block // per_byte), [codes])
    tiles = rows + -rows % 128, blocks + -blocks % 4
    return values, tensors.checked(f"{name}_scale", tiles, [scales, "U8"])


def tiled_rows(tiled: Tensor, rows: Tensor) -> Tensor:
    """Those rows' scales, from cuBLAS's tiles of 128 rows by 4 blocks."""
    import torch

    tiles = tiled.view(torch.uint8).view(len(tiled) // 128, -1, 32, 4, 4)
    return tiles[rows // 128, :, rows % 32, rows % 128 // 32].flatten(1)
