"""From the tensors in safetensors files to checked weights. No scale is ever passed over."""

import json
from collections.abc import Callable, Collection, Mapping
from copy import copy
from typing import Any

from flux2_te.checkpoint.quant.comfy import marker_of
from flux2_te.checkpoint.quant.known import FORMATS, READ
from flux2_te.checkpoint.tensor_names import HEAD, Shape, find_prefix, refuse_unread
from flux2_te.checkpoint.tensors import FLOATS, FileTensor, Stored
from flux2_te.config.shapes import Config
from flux2_te.errors import Flux2TEError

_REFUSED = {  # the first that a file has names it
    ".g_idx": "GPTQ",
    ".qweight": "AWQ or GPTQ",
    ".SCB": "bitsandbytes in 8 bits",
    ".weight_packed": "compressed-tensors",
    ".weight._data._data": "optimum-quanto in 2 or 4 bits",
}
# What the formats that we read keep beside a weight. With these alone, that is simply missing.
_BESIDE = (
    *("comfy_quant", "_scale", "_scale_2", "_scale_inv", "scale_weight", "scale_input"),
    *("_s_rel", "_s_channel", "_codebook", "_correction", ".scales", ".biases"),
)


class TensorSet:
    """A model's tensors by their names without the prefix. It notes which of them are used."""

    def __init__(
        self,
        origin: str,
        names: Collection[str],
        open: Callable[[str], FileTensor],  # fetches and opens a shard only when it is asked for
        metadata: Mapping[str, str],
        quantization: Mapping[str, Any] | None = None,
    ) -> None:
        self.quantization = quantization or {}
        self._origin = origin
        self.names = names
        self._open = open
        self._used = set[str]()
        self.prefix = ""
        for ending, method in _REFUSED.items():
            name = next((name for name in names if name.endswith(ending)), None)
            if name:
                raise self.refusal(name, method)
        self.prefix = find_prefix(names, origin)
        try:
            marks = json.loads(metadata.get("_quantization_metadata", "{}")).get("layers", {})
            self.marked_in_header: Mapping[str, object] = dict(marks)
        except (ValueError, TypeError, AttributeError) as error:
            raise Flux2TEError(f"{origin}: _quantization_metadata is damaged ({error})") from None

    def refusal(self, name: str, method: str) -> Flux2TEError:
        return Flux2TEError(
            f"{self._origin}: {self.prefix}{name} is {method}, which is not implemented; {READ}"
        )

    def has(self, name: str) -> bool:
        return self.prefix + name in self.names

    def get(self, name: str) -> FileTensor:
        if not self.has(name):
            layer = self.prefix + name.removesuffix("weight")
            parts = (each for each in self.names if each.startswith(layer))
            unknown = (p for p in parts if p != f"{layer}bias" and not p.endswith(_BESIDE))
            if name.endswith(".weight") and (part := next(unknown, "")):
                raise self.refusal(name, f"stored as {part}, in a quantisation")
            raise Flux2TEError(f"{self._origin}: the tensor {self.prefix}{name} is missing")
        self._used.add(name)
        return self._open(self.prefix + name)

    def length(self, name: str) -> int:
        """A tensor's first side."""
        hidden = (format.hidden_rows(self, name) for format in FORMATS)
        return next(filter(None, hidden), None) or (*self.get(name).shape, 0)[0]

    def checked(self, name: str, shape: Shape, dtypes: Collection[str] = FLOATS) -> FileTensor:
        """The tensor, which must have that shape and one of those types."""
        tensor = self.get(name)
        tensor.check(self.prefix + name, shape, dtypes)
        return tensor

    def scalar(self, name: str) -> FileTensor:
        """The tensor, which must be one number that is not zero, in however many axes."""
        tensor = self.checked(name, (1,) * len(self.get(name).shape))
        tensor.refuse_zeros(self.prefix + name)
        return tensor

    def weights(self, shapes: Mapping[str, Shape]) -> dict[str, Stored]:
        for name in shapes:  # before any shard is fetched
            if not (self.has(name) or self.has(f"{name}._data")):
                self.get(name)
        weights = {name: self._weight(name, shape) for name, shape in shapes.items()}
        refuse_unread(self.names, self.prefix, self._used, self._origin)
        return weights

    def head(self, config: Config) -> Stored | None:
        return self.outside_trunk(HEAD, (config.vocabulary, config.hidden))

    def outside_trunk(self, ending: str, shape: Shape) -> Stored | None:
        """A weight that has a prefix of its own, such as the output head or a vision tower's."""
        names = (name.removesuffix("._data") for name in self.names)
        name = next((name for name in names if f".{name}".endswith(f".{ending}")), None)
        if name is None:
            return None
        outer = copy(self)
        outer.prefix = name.removesuffix(ending)
        return outer._weight(ending, shape)

    def _weight(self, name: str, shape: Shape) -> Stored:
        if len(shape) != 2:
            return self.checked(name, shape)
        layer = name.removesuffix(".weight")
        marked = marker_of(self, name).format
        if marked:  # these serve ComfyUI's quantised activations, and we have our own
            self._used |= {f"{layer}.input_scale", f"{layer}.scale_input"}
        for format in FORMATS:
            found = format.detect(self, name, shape)
            if found:
                return found
        if marked:
            raise self.refusal(name, marked)
        if self.has(f"{name}_scale"):
            unmarked = "scaled with no ComfyUI marker (NVIDIA ModelOpt or compressed-tensors)"
            raise self.refusal(name, unmarked)
        return self.checked(name, shape)
