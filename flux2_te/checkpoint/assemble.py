"""From the tensors in safetensors files to checked weights. No scale is ever passed over."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from flux2_te.cached import cached_property
from flux2_te.checkpoint import bnb
from flux2_te.checkpoint.decoded import (
    FP8_BLOCK,
    BlockScaledFp8,
    Int8,
    Mxfp8,
    Nvfp4,
    TensorScaledFp8,
)
from flux2_te.checkpoint.layout import Shape, find_prefix, refuse_unread
from flux2_te.checkpoint.tensors import FLOATS, FileTensor, Stored
from flux2_te.errors import Flux2TEError

_FP8 = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
_REFUSED = {  # the first that a file has names it
    ".g_idx": "GPTQ",
    ".qweight": "AWQ or GPTQ",
    ".SCB": "bitsandbytes in 8 bits",
    ".weight_packed": "compressed-tensors",
    ".pre_quant_scale": "NVFP4 with pre_quant_scale",
}
_READ = (
    "bf16, fp16, fp32, ComfyUI's FP8, NVFP4, mxfp8 and int8, Qwen's block FP8, "
    "bitsandbytes in 4 bits, and GGUF are read"
)


@dataclass
class TensorSet:
    origin: str
    names: Collection[str]
    open: Callable[[str], FileTensor]  # fetches and opens a shard only when it is asked for
    metadata: Mapping[str, str] = field(default_factory=dict)
    _used: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        for ending, method in _REFUSED.items():
            if name := next((name for name in self.names if name.endswith(ending)), None):
                raise self._refusal(name, method)
        self.prefix = find_prefix(self.names, self.origin)

    def _refusal(self, name: str, method: str) -> Flux2TEError:
        return Flux2TEError(f"{self.origin}: {name} is {method}, which is not implemented; {_READ}")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.names

    def get(self, name: str) -> FileTensor:
        if not self.has(name):
            raise Flux2TEError(f"{self.origin}: the tensor {self.prefix}{name} is missing")
        self._used.add(name)
        return self.open(self.prefix + name)

    def _bnb_kind(self, name: str) -> str | None:
        return next((kind for kind, ending in bnb.STATES.items() if self.has(name + ending)), None)

    def length(self, name: str) -> int:
        """A tensor's first side, which only bitsandbytes hides."""
        if kind := self._bnb_kind(name):
            return bnb.read_state(name, self.get(name + bnb.STATES[kind]))["shape"][0]
        return (*self.get(name).shape, 0)[0]

    def weights(self, shapes: Mapping[str, Shape]) -> dict[str, Stored]:
        for name in shapes:  # before any shard is fetched
            if not self.has(name):
                self.get(name)
        weights = {name: self._weight(name, shape) for name, shape in shapes.items()}
        refuse_unread(self.names, self.prefix, self._used, self.origin)
        return weights

    def _part(self, name: str, shape: Shape, dtypes: Collection[str] = FLOATS) -> FileTensor:
        tensor = self.get(name)
        tensor.check(self.prefix + name, shape, dtypes)
        return tensor

    def _scale(self, name: str) -> FileTensor:
        """One number, in however many axes."""
        tensor = self._part(name, (1,) * len(self.get(name).shape))
        tensor.refuse_zeros(self.prefix + name)
        return tensor

    @cached_property
    def _marked_in_header(self) -> Mapping[str, object]:
        try:
            return dict(
                json.loads(self.metadata.get("_quantization_metadata", "{}")).get("layers", {})
            )
        except (ValueError, TypeError, AttributeError) as error:
            raise Flux2TEError(
                f"{self.origin}: _quantization_metadata is damaged ({error})"
            ) from None

    def _comfy_format(self, layer: str) -> tuple[str | None, object]:
        """What ComfyUI's marker says, in whichever of its three forms, and ConvRot's group."""
        keys = (self.prefix + layer, f"model.{layer}", layer)
        marker = next(filter(None, map(self._marked_in_header.get, keys)), None)
        if self.has(f"{layer}.comfy_quant"):
            try:
                marker = json.loads(self.get(f"{layer}.comfy_quant").raw())
            except ValueError:
                marker = {"format": "of an unreadable comfy_quant"}
        if isinstance(marker, dict):
            said = (marker["params"] if isinstance(marker.get("params"), dict) else {}) | marker
            if (kind := str(marker.get("format"))) == "int8_tensorwise":
                return kind, said.get("convrot_groupsize", 256) if said.get("convrot") else 1
            return kind + " with convrot" * any("convrot" in k and v for k, v in said.items()), 1
        if self.has(f"{layer}.scale_weight") and self._scaled_fp8:
            e5m2 = self.get(f"{layer}.weight").dtype == "F8_E5M2"
            return "float8_e5m2" if e5m2 else "float8_e4m3fn", 1
        return None if marker is None else str(marker), 1

    @cached_property
    def _scaled_fp8(self) -> bool:
        return any(name.rpartition(".")[2] == "scaled_fp8" for name in self.names)

    def _in_blocks(
        self, name: str, shape: Shape, block: int, per_byte: int, codes: str, scales: str
    ) -> tuple[FileTensor, FileTensor]:
        """Codes, padded to whole blocks, and their tiled scales."""
        rows, blocks = shape[0], -(-shape[1] // block)
        stored = rows if self.length(name) == rows else rows + -rows % block
        return (
            self._part(name, (stored, blocks * block // per_byte), [codes]),
            self._part(f"{name}_scale", (rows + -rows % 128, blocks + -blocks % 4), [scales, "U8"]),
        )

    def _int8(self, name: str, shape: Shape, group: object) -> Int8:
        if type(group) is not int or group not in [4**n for n in range(8)] or shape[1] % group:
            turned = f"int8 with convrot in groups of {group!r} for {shape[1]} columns"
            raise self._refusal(self.prefix + name, turned)
        codes, scale = self._part(name, shape, ["I8"]), f"{name}_scale"
        scales = self._part(scale, (shape[0], 1)) if self.length(scale) > 1 else self._scale(scale)
        return Int8("int8" + f" convrot {group}" * (group > 1), shape, (codes, scales), group=group)

    def _weight(self, name: str, shape: Shape) -> Stored:
        if len(shape) == 1:
            return self._part(name, shape)
        if kind := self._bnb_kind(name):
            return bnb.four_bit(name, kind, shape, self.get)
        if self.has(f"{name}.absmax"):
            raise self._refusal(self.prefix + name, "bitsandbytes with no quant_state")
        layer, (rows, columns) = name.removesuffix(".weight"), shape
        marked, group = self._comfy_format(layer)
        if marked is not None:  # these serve ComfyUI's quantised activations, and we have our own
            self._used |= {f"{layer}.input_scale", f"{layer}.scale_input"}
        if marked in _FP8:
            scale = "scale_weight" if self.has(f"{layer}.scale_weight") else "weight_scale"
            parts = self._part(name, shape, [_FP8[marked]]), self._scale(f"{layer}.{scale}")
            return TensorScaledFp8(marked, shape, parts)
        if marked == "nvfp4":
            parts = self._in_blocks(name, shape, 16, 2, "U8", "F8_E4M3")
            return Nvfp4(marked, shape, (*parts, self._scale(f"{layer}.weight_scale_2")))
        if marked == "mxfp8":
            return Mxfp8(marked, shape, self._in_blocks(name, shape, 32, 1, "F8_E4M3", "F8_E8M0"))
        if marked == "int8_tensorwise":
            return self._int8(name, shape, group)
        if marked is not None:
            raise self._refusal(self.prefix + name, marked)
        if self.has(f"{layer}.weight_scale_inv"):
            grid = (-(-rows // FP8_BLOCK), -(-columns // FP8_BLOCK))
            parts = self._part(name, shape, ["F8_E4M3"]), self._part(f"{name}_scale_inv", grid)
            return BlockScaledFp8("block fp8", shape, parts)
        if self.has(f"{layer}.weight_scale"):
            unmarked = "scaled with no ComfyUI marker (NVIDIA ModelOpt or compressed-tensors)"
            raise self._refusal(self.prefix + name, unmarked)
        return self._part(name, shape)
