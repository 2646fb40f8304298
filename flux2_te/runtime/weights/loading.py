"""From a checkpoint's tensors to layers: merged, in the plan's precision, on its device."""

import math
import threading
from collections.abc import Callable, Mapping
from functools import partial

import torch

from flux2_te.checkpoint.quant.comfy_int8 import runs_as_stored
from flux2_te.checkpoint.tensor_names import layer_shapes
from flux2_te.checkpoint.tensors import Readable
from flux2_te.config.shapes import Config
from flux2_te.model import int8
from flux2_te.model.fp8 import FP8, quantize_rows
from flux2_te.model.weights import DTYPES, Layer, Matrix
from flux2_te.planning.memory import QUANTIZERS
from flux2_te.runtime.isolation import isolated
from flux2_te.runtime.weights.balancing import Balanced

READERS = 8
_QUANTIZING = threading.Semaphore(QUANTIZERS)  # each holds a matrix in bf16
_CODES = {"fp8": FP8, "int8": torch.int8}
GAINS = {
    "attention_gain": "input_layernorm",
    "q_gain": "self_attn.q_norm",
    "k_gain": "self_attn.k_norm",
    "mlp_gain": "post_attention_layernorm",
}
MATRICES = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention_out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}


def blank_layer(
    config: Config, precision: str, device: torch.device, arithmetic: str = "bf16"
) -> Layer:
    """A layer whose tensors are all views of one block, so that one copy can move it.

    `arithmetic` is the type of the gains and biases beside 8-bit weights.
    """
    lay_out = partial(_lay_out, config, precision, arithmetic=arithmetic)
    return lay_out(torch.empty(lay_out(None)[1], dtype=torch.uint8, device=device))[0]


def _lay_out(
    config: Config, precision: str, storage: torch.Tensor | None, arithmetic: str = "bf16"
) -> tuple[Layer, int]:
    """Lays a layer out in `storage`, and returns it and its size. None only measures it."""
    codes, used = _CODES.get(precision), 0
    dtype = DTYPES[arithmetic if codes else precision]
    nothing = torch.empty(0, device="cpu")

    def take(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        nonlocal used
        start, size = used, math.prod(shape) * dtype.itemsize
        used += -(-size // 512) * 512
        return nothing if storage is None else storage[start : start + size].view(dtype).view(shape)

    def matrix(outputs: int, inputs: int, bias: bool) -> Matrix:
        return Matrix(
            take(outputs, inputs, dtype=codes or dtype),
            take(outputs) if bias else None,
            take(outputs, dtype=torch.float32) if codes else None,
        )

    layer = Layer(
        attention_gain=take(config.hidden),
        qkv=matrix(config.q_width + 2 * config.kv_width, config.hidden, config.attention_bias),
        q_gain=take(config.head_size) if config.qk_norm else None,
        k_gain=take(config.head_size) if config.qk_norm else None,
        attention_out=matrix(config.hidden, config.q_width, config.attention_bias),
        mlp_gain=take(config.hidden),
        gate_up=matrix(2 * config.mlp_width, config.hidden, config.mlp_bias),
        down=matrix(config.hidden, config.mlp_width, config.mlp_bias),
        storage=nothing if storage is None else storage,
    )
    return layer, used


def layer_reads(
    layer: Layer, tensors: Mapping[str, Readable], index: int
) -> list[Callable[[], object]]:
    """Calls that between them fill `layer`, in any order and from any threads."""
    reads: list[Callable[[], object]] = []
    for field, name in GAINS.items():
        if (gain := getattr(layer, field)) is not None:
            reads.append(partial(tensors[f"layers.{index}.{name}.weight"].read_into, gain))
    for field, names in MATRICES.items():
        matrix = getattr(layer, field)
        start = 0
        for name in names:
            weight = tensors[f"layers.{index}.{name}.weight"]
            part = matrix.part(start, start + weight.shape[0])
            reads.append(partial(_fill_weight, part, weight))
            if part.bias is not None:
                reads.append(partial(tensors[f"layers.{index}.{name}.bias"].read_into, part.bias))
            start += weight.shape[0]
    return reads


def matrix_places(config: Config) -> dict[str, tuple[int, str, slice]]:
    """Returns the layer, the field and the rows of each matrix, by its name in a checkpoint."""
    shapes = layer_shapes(config)
    places = {}
    for field, names in MATRICES.items():
        start = 0
        for name in names:
            end = start + shapes[f"{name}.weight"][0]
            for index in range(config.depth):
                places[f"layers.{index}.{name}.weight"] = index, field, slice(start, end)
            start = end
    return places


def fill_layer(layer: Layer, tensors: Mapping[str, Readable], index: int) -> Layer:
    for read in layer_reads(layer, tensors, index):
        read()
    return layer


def _fill_weight(matrix: Matrix, stored: Readable) -> None:
    weight, scales = matrix.weight, matrix.scales
    if scales is None:
        stored.read_into(weight)
    elif matrix.is_int8 and runs_as_stored(stored):
        codes, its_scales = stored.parts
        codes.read_into(weight)
        if math.prod(its_scales.shape) == 1:
            scales.fill_(its_scales.read().item())
        else:
            its_scales.read_into(scales[:, None])
    else:
        quantize = int8.quantize_rows if matrix.is_int8 else quantize_rows
        source = stored if isinstance(stored, Balanced) else Balanced(stored, None)
        with _QUANTIZING, isolated(weight.device, "fp32"):
            for rows, chunk in source.chunks(weight.device):
                weight[rows], scales[rows] = quantize(chunk)


class Plain:
    """A form of layer: one block that holds it as the ops take it."""

    def __init__(self, config: Config, precision: str, tensors: Mapping[str, Readable]) -> None:
        self._lay_out, self._tensors = partial(_lay_out, config, precision), tensors
        self._size, self._views = self._lay_out(None)[1], dict[int, Layer]()

    def size(self, index: int) -> int:
        return self._size

    def reads(self, block: torch.Tensor, index: int) -> list[Callable[[], object]]:
        return layer_reads(self.layer(block, index), self._tensors, index)

    def layer(self, block: torch.Tensor, index: int) -> Layer:
        if (address := block.data_ptr()) not in self._views:
            self._views[address] = self._lay_out(block)[0]
        return self._views[address]
