"""What ComfyUI's formats share: the marker that names a layer's format, and tiled scales."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Any, NamedTuple

from flux2_te.checkpoint.quant.base import Rows, Tensors
from flux2_te.checkpoint.tensor_names import Shape
from flux2_te.checkpoint.tensors import FileTensor
from flux2_te.errors import Flux2TEError

if TYPE_CHECKING:
    from torch import Tensor


GROUPED = {"w3a8_int8": 3, "asym_w4a8_int8": 4, "w5a8_int8": 5, "w6a8_int8": 6}  # and their bits
LARGEST_KERNEL_ROTATION = 256  # that `kernels/unrotate.py` undoes
_DECIDES_VALUES = re.compile("format|convrot|group|block")  # among a marker's keys


def is_rotation(group: object, width: int) -> bool:
    """Whether that many of a matrix's columns can be rotated together."""
    return type(group) is int and group in [4**n for n in range(8)] and width % group == 0


class Marker(NamedTuple):
    format: str  # empty for a layer that has no marker
    settings: dict[str, Any]


def _settings_of(marker: object) -> dict[str, Any]:
    if not isinstance(marker, dict):
        return {} if marker is None else {"format": marker}
    return (marker["params"] if isinstance(marker.get("params"), dict) else {}) | marker


def _in_tensor(tensors: Tensors, layer: str) -> object:
    if not tensors.has(f"{layer}.comfy_quant"):
        return None
    try:
        return json.loads(tensors.get(f"{layer}.comfy_quant").raw())
    except ValueError:
        return {"format": "of an unreadable comfy_quant"}


def marker_of(tensors: Tensors, name: str) -> Marker:
    """A weight's marker: all that the header and a tensor beside it say, or an older file's."""
    layer = name.removesuffix(".weight")
    keys = (tensors.prefix + layer, f"model.{layer}", layer)
    in_header = _settings_of(next(filter(None, map(tensors.marked_in_header.get, keys)), None))
    in_tensor = _settings_of(_in_tensor(tensors, layer))
    for key in filter(_DECIDES_VALUES.search, sorted(in_header.keys() & in_tensor.keys())):
        if in_header[key] != in_tensor[key]:
            marks = f"{key} {in_header[key]!r} in the header and {in_tensor[key]!r} in a tensor"
            raise Flux2TEError(f"{tensors.get(name).path}: {layer} is marked with {marks}")
    settings = in_header | in_tensor
    if settings:
        kind = str(settings.get("format"))
        rotated = any("convrot" in key and value for key, value in settings.items())
        is_other = rotated and kind not in ("int8_tensorwise", *GROUPED)
        return Marker(f"{kind} with convrot" if is_other else kind, settings)
    if tensors.has(f"{layer}.scale_weight") and any(
        n.endswith("scaled_fp8") for n in tensors.names
    ):
        is_e5m2 = tensors.get(name).dtype == "F8_E5M2"
        return Marker("float8_e5m2" if is_e5m2 else "float8_e4m3fn", {})
    return Marker("", {})


def blocks_and_scales(
    tensors: Tensors, name: str, shape: Shape, block: int, per_byte: int, codes: str, scales: str
) -> tuple[FileTensor, FileTensor]:
    """A weight's codes, padded to whole blocks, and their tiled scales, of these two types."""
    rows = shape[0]
    blocks = -(-shape[1] // block)
    stored = rows if tensors.length(name) == rows else rows + -rows % block
    values = tensors.checked(name, (stored, blocks * block // per_byte), [codes])
    tiles = rows + -rows % 128, blocks + -blocks % 4
    return values, tensors.checked(f"{name}_scale", tiles, [scales, "U8"])


def tiled_rows(tiled: Tensor, rows: Rows) -> Tensor:
    """Those rows' scales, from cuBLAS's tiles of 128 rows by 4 blocks."""
    import torch

    tiles = tiled.view(torch.uint8).view(len(tiled) // 128, -1, 32, 4, 4)
    if isinstance(rows, slice):  # one copy, where indexing takes a card several launches
        first_tile, skipped = divmod(rows.start, 128)
        in_order = tiles[first_tile : -(-rows.stop // 128)].transpose(1, 3)
        return in_order.reshape(-1, tiled.shape[1])[skipped : skipped + rows.stop - rows.start]
    return tiles[rows // 128, :, rows % 32, rows % 128 // 32].flatten(1)
