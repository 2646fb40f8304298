"""From the tensors in safetensors files to checked weights. No scale is ever passed over."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from flux2_te.checkpoint.decoded import FP8_BLOCK, BlockScaledFp8, Nvfp4, TensorScaledFp8
from flux2_te.checkpoint.layout import Shape, find_prefix, refuse_unread
from flux2_te.checkpoint.tensors import FLOATS, FileTensor, Stored
from flux2_te.errors import Flux2TEError

_FP8 = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
_REFUSED = {  # the first that a file has names it
    ".g_idx": "GPTQ",
    ".qweight": "AWQ or GPTQ",
    ".absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
    ".weight_packed": "compressed-tensors",
    ".pre_quant_scale": "NVFP4 with pre_quant_scale",
}
_READ = "bf16, fp16, fp32, ComfyUI's FP8 and NVFP4, Qwen's block FP8, and GGUF are read"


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

    def _comfy_format(self, layer: str) -> str | None:
        """What ComfyUI's marker says, in whichever of its three forms."""
        keys = (self.prefix + layer, f"model.{layer}", layer)
        marker = next(filter(None, map(self._marked_in_header.get, keys)), None)
        if self.has(f"{layer}.comfy_quant"):
            try:
                marker = json.loads(self.get(f"{layer}.comfy_quant").raw())
            except ValueError:
                marker = {"format": "of an unreadable comfy_quant"}
        if isinstance(marker, dict):
            rotated = any("convrot" in key and value for key, value in marker.items())
            return str(marker.get("format")) + " with convrot" * rotated
        if self.has(f"{layer}.scale_weight") and self._scaled_fp8:
            e5m2 = self.get(f"{layer}.weight").dtype == "F8_E5M2"
            return "float8_e5m2" if e5m2 else "float8_e4m3fn"
        return None if marker is None else str(marker)

    @cached_property
    def _scaled_fp8(self) -> bool:
        return any(name.rpartition(".")[2] == "scaled_fp8" for name in self.names)

    def _weight(self, name: str, shape: Shape) -> Stored:
        if len(shape) == 1:
            return self._part(name, shape)
        layer, (rows, columns) = name.removesuffix(".weight"), shape
        marked = self._comfy_format(layer)
        if marked is not None:  # these serve ComfyUI's quantised activations, and we have our own
            self._used |= {f"{layer}.input_scale", f"{layer}.scale_input"}
        if marked in _FP8:
            scale = "scale_weight" if self.has(f"{layer}.scale_weight") else "weight_scale"
            parts = self._part(name, shape, [_FP8[marked]]), self._scale(f"{layer}.{scale}")
            return TensorScaledFp8(marked, shape, parts)
        if marked == "nvfp4":
            padded = (-(-rows // 16) * 16, -(-columns // 16) * 8)
            exact = self.get(name).shape == (rows, padded[1])
            codes = self._part(name, (rows, padded[1]) if exact else padded, ["U8"])
            tiles = (-(-rows // 128) * 128, -(-columns // 64) * 4)
            blocks = self._part(f"{layer}.weight_scale", tiles, ["F8_E4M3", "U8"])
            return Nvfp4(marked, shape, (codes, blocks, self._scale(f"{layer}.weight_scale_2")))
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
