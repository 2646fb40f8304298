"""SDNQ: W = rotated(value * group's scale + group's zero point + svd_up @ svd_down).

Values are integers or small floats of 2 to 8 bits. Only the config says which, so a file that has
lost its config is refused.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from flux2_te.checkpoint.quant.base import Format, Rows, Tensors, constant, looked_up
from flux2_te.checkpoint.quant.bits import Packing, low_bits_first, unpacked
from flux2_te.checkpoint.quant.comfy import is_rotation
from flux2_te.checkpoint.tensor_names import Shape
from flux2_te.checkpoint.tensors import FileTensor

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_UNREAD = ("use_codebook", "scale_dtype", "zero_point_dtype", "modules_quant_config", "is_training")
_TYPE = re.compile(r"(u?)int([2-8])|float([2-8])_e([1-5])m([0-7])fn(u?)(_sdnq)?")
_AT_LEAST = re.compile(r"(?:minimum[-_]?)?(uint|int)?(\d+)[-_]?(?:bits?)?")
_SHORT_NAMES = {
    **{"fp8": "float8_e4m3fn", "fp7": "float7_e3m3fn", "fp6": "float6_e3m2fn"},
    **{"fp5": "float5_e2m2fn", "fp4": "float4_e2m1fn", "fp3": "float3_e1m1fn"},
    **{"fp2": "float2_e1m0fn", "ufp8": "float8_e4m4fnu", "ufp7": "float7_e3m4fnu"},
    **{"ufp6": "float6_e3m3fnu", "ufp5": "float5_e2m3fnu", "ufp4": "float4_e2m2fnu"},
    **{"ufp3": "float3_e1m2fnu", "ufp2": "float2_e1m1fnu"},
}
_TORCHS = {"int8": "I8", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
# Each byte has one code in its low bits, and the last codes fill the bits that are left.
_SPARE: dict[int, Packing] = {
    3: [*([(byte, 3, 3)] for byte in range(3)), [(0, 6, 2), (2, 6, 1)], [(1, 6, 2), (2, 7, 1)]],
    5: [[(0, 5, 3), (3, 5, 2)], [(1, 5, 3), (4, 5, 2)], [(2, 5, 3), (4, 7, 1), (3, 7, 1)]],
    6: [[(2, 6, 2), (1, 6, 2), (0, 6, 2)]],
    7: [[(byte, 7, 1) for byte in reversed(range(7))]],
}


def _packing(bits: int) -> Packing:
    if bits not in _SPARE:
        return low_bits_first(bits)
    return [*([(byte, 0, bits)] for byte in range(3 if bits == 6 else bits)), *_SPARE[bits]]


class _Type(NamedTuple):
    bits: int
    is_signed: bool
    exponent_bits: int = 0  # none for an integer

    @classmethod
    def named(cls, name: str) -> _Type | None:
        if name in _TORCHS:
            return cls(8, True)
        found = _TYPE.fullmatch(name)
        if not found:
            return None
        if found[2]:
            return cls(int(found[2]), not found[1])
        return cls(int(found[3]), not found[6], int(found[4]))

    def value(self, code: int) -> float:
        if not self.exponent_bits:
            return code - 2 ** (self.bits - 1) if self.is_signed else code
        sign, rest = divmod(code, 2 ** (self.bits - 1)) if self.is_signed else (0, code)
        steps = 2 ** (self.bits - self.is_signed - self.exponent_bits)
        exponent, mantissa = divmod(rest, steps)
        size = (min(exponent, 1) + mantissa / steps) * 2.0 ** max(exponent, 1)
        return (-1) ** sign * size / 2.0 ** (2 ** (self.exponent_bits - 1) - 1)


def _is_listed(tensors: Tensors, name: str, entry: str) -> bool:
    if "*" in entry or entry.startswith("."):
        raise tensors.refusal(name, f"SDNQ whose types follow a pattern, {entry!r}")
    return f".{entry}".endswith(f".{name}") or entry in (tensors.prefix + name).split(".")


def _type_name(tensors: Tensors, name: str) -> str:
    """Returns a matrix's type: the first that lists it or a part of its name, or else the usual.

    A key such as `minimum_6bit` counts only where the usual type has fewer bits.
    """
    config = tensors.quantization
    usual = str(config.get("weights_dtype", "int8"))
    usual = _SHORT_NAMES.get(usual, usual)
    for key, entries in (config.get("modules_dtype_dict") or {}).items():
        if not any(_is_listed(tensors, name, entry) for entry in entries):
            continue
        kind = key.lower()
        is_a_minimum = kind.startswith("minimum") or kind.endswith(("bit", "bits"))
        least = _AT_LEAST.fullmatch(kind)
        usual_type = _Type.named(usual)
        if not (is_a_minimum and least and usual_type):
            return _SHORT_NAMES.get(kind, kind)
        if usual_type.bits < (bits := int(least[2])):
            return f"uint{bits}" if least[1] == "uint" or bits <= 4 else f"int{bits}"
    return usual


def _refuse_unread(tensors: Tensors, name: str, config: Mapping[str, Any]) -> None:
    if config.get("quant_method") != "sdnq":
        raise tensors.refusal(name, "scaled as by SDNQ, without the config.json that describes it")
    for key in (key for key in _UNREAD if config.get(key) not in (None, False, {}, "none")):
        raise tensors.refusal(name, f"SDNQ with {key}")


def _rotation(tensors: Tensors, name: str, width: int) -> int:
    if not tensors.quantization.get("use_hadamard"):
        return 1
    size = tensors.quantization.get("hadamard_group_size", 256)
    if type(size) is not int or size < 4 or size.bit_count() != 1 or width % size:
        raise tensors.refusal(name, f"SDNQ rotated in groups of {size!r} for {width} columns")
    return size


def _unrotated(values: Tensor, size: int) -> Tensor:
    """Groups of a power of 4 have ComfyUI's rotation, and the others Sylvester's."""
    import torch

    from flux2_te.model.int8 import rotated_exactly

    if is_rotation(size, values.shape[1]):
        return rotated_exactly(values, size)
    for step in range(size.bit_length() - 1):
        first, second = values.unflatten(1, (-1, 2, 2**step)).unbind(2)
        values = torch.stack([first + second, first - second], 2).flatten(1)
    return values / size**0.5


def _viewed(tensors: Tensors, name: str, shape: Shape, *dtypes: str) -> FileTensor:
    """Returns a tensor as a checked matrix, whatever axes it is stored with."""
    tensor = replace(tensors.get(name), shape=shape)
    tensor.check(tensors.prefix + name, shape, dtypes or ("BF16", "F16", "F32"))
    return tensor


@dataclass(frozen=True)
class Sdnq(Format):
    type: _Type = _Type(8, True)  # noqa: RUF009 (it is a tuple)
    is_transposed: bool = False  # as SDNQ's own matmuls take the codes
    rotation: int = 1
    title = "SDNQ"

    @classmethod
    def detect(cls, tensors: Tensors, name: str, shape: Shape) -> Format | None:
        layer = name.removesuffix("weight")
        rows, width = shape
        if not tensors.has(f"{layer}scale"):
            return None
        _refuse_unread(tensors, name, tensors.quantization)
        kind = _type_name(tensors, name)
        scale_shape = tensors.get(f"{layer}scale").shape
        is_transposed = scale_shape == (1, rows)
        groups = scale_shape[1] if len(scale_shape) == 3 else 1
        type = _Type.named(kind)
        if type is None or width % 8 or not groups or width % groups:
            raise tensors.refusal(name, f"SDNQ's {kind}, with {groups} groups of {width} columns")
        sides = (width, rows) if is_transposed else (rows, width * type.bits // 8)
        parts = [_viewed(tensors, name, sides, _TORCHS.get(kind, "U8"))]
        for part in ("scale",) if type.is_signed else ("scale", "zero_point"):
            parts.append(_viewed(tensors, layer + part, (rows, groups)))
        if tensors.has(f"{layer}svd_up"):
            up = tensors.get(f"{layer}svd_up").shape
            is_turned = up[:1] != (rows,)
            rank = min(up, default=0)
            order = -1 if is_turned else 1
            parts.append(tensors.checked(f"{layer}svd_up", (rows, rank)[::order]))
            parts.append(tensors.checked(f"{layer}svd_down", (rank, width)[::order]))
        rotation = _rotation(tensors, name, width)
        kind = f"sdnq {kind}" + (f" hadamard {rotation}" if rotation > 1 else "")
        kind += " transposed" if is_transposed else ""
        return cls(kind, shape, tuple(parts), 0, type, is_transposed, rotation)

    @staticmethod
    def is_configured(config: dict[str, Any]) -> bool:
        return config.get("quant_method") == "sdnq"

    @staticmethod
    def hidden_rows(tensors: Tensors, name: str) -> int | None:
        scale = name.removesuffix("weight") + "scale"
        if not tensors.has(scale):
            return None
        first, second, *_ = (*tensors.get(scale).shape, 0, 0)
        return second if first == 1 else first

    def _values(self, codes: Tensor, rows: Rows, device: torch.device) -> Tensor:
        import torch

        as_bytes = codes.view(torch.uint8)
        packed = (as_bytes.T if self.is_transposed else as_bytes)[rows].to(device)
        if codes.dtype != torch.uint8:
            return packed.view(codes.dtype).float()
        values = tuple(map(self.type.value, range(2**self.type.bits)))
        table = constant(values, torch.float32, device)
        return looked_up(table, unpacked(packed, _packing(self.type.bits)))

    def _decode(self, parts: Sequence[Tensor], rows: Rows, out: Tensor) -> None:
        codes, scales, *rest = parts
        device = out.device
        values = self._values(codes, rows, device).unflatten(1, (scales.shape[1], -1))
        values = values * scales[rows, :, None].to(device)
        if not self.type.is_signed:
            values += rest.pop(0)[rows, :, None].to(device)
        values = values.flatten(1)
        if rest:
            up, down = rest if len(rest[0]) == self.shape[0] else (factor.T for factor in rest)
            # In float64, which no setting of a host rounds.
            values += up[rows].to(device).double() @ down.to(device).double()
        out.copy_(_unrotated(values, self.rotation))
