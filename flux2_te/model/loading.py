"""From a checkpoint's tensors to layers: merged, in the plan's precision, on its device."""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from flux2_te.checkpoint.config import Config
from flux2_te.checkpoint.tensors import Stored
from flux2_te.model.fp8 import FP8, quantize_rows
from flux2_te.model.weights import DTYPES, Layer, Matrix

_QUANTIZING = threading.Lock()  # its fp32 copies are large, so readers take turns


def blank_layer(config: Config, precision: str, device: torch.device) -> Layer:
    fp8 = precision == "fp8"
    dtype = torch.bfloat16 if fp8 else DTYPES[precision]

    def vector(size: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def matrix(outputs: int, inputs: int, bias: bool) -> Matrix:
        return Matrix(
            torch.empty(outputs, inputs, dtype=FP8 if fp8 else dtype, device=device),
            vector(outputs) if bias else None,
            vector(outputs, torch.float32) if fp8 else None,
        )

    return Layer(
        attention_gain=vector(config.hidden),
        qkv=matrix(config.q_width + 2 * config.kv_width, config.hidden, config.attention_bias),
        q_gain=vector(config.head_size) if config.qk_norm else None,
        k_gain=vector(config.head_size) if config.qk_norm else None,
        attention_out=matrix(config.hidden, config.q_width, config.attention_bias),
        mlp_gain=vector(config.hidden),
        gate_up=matrix(2 * config.mlp_width, config.hidden, config.mlp_bias),
        down=matrix(config.hidden, config.mlp_width, config.mlp_bias),
    )


def fill_layer(layer: Layer, tensors: Mapping[str, Stored], index: int) -> Layer:
    for gain, name in (
        (layer.attention_gain, "input_layernorm"),
        (layer.q_gain, "self_attn.q_norm"),
        (layer.k_gain, "self_attn.k_norm"),
        (layer.mlp_gain, "post_attention_layernorm"),
    ):
        if gain is not None:
            tensors[f"layers.{index}.{name}.weight"].read_into(gain)
    for matrix, names in (
        (layer.qkv, ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")),
        (layer.attention_out, ("self_attn.o_proj",)),
        (layer.gate_up, ("mlp.gate_proj", "mlp.up_proj")),
        (layer.down, ("mlp.down_proj",)),
    ):
        start = 0
        for name in names:
            weight = tensors[f"layers.{index}.{name}.weight"]
            part = matrix.part(start, start + weight.shape[0])
            _fill_weight(part, weight)
            if part.bias is not None:
                tensors[f"layers.{index}.{name}.bias"].read_into(part.bias)
            start += weight.shape[0]
    return layer


def _fill_weight(matrix: Matrix, stored: Stored) -> None:
    if matrix.scales is None:
        stored.read_into(matrix.weight)
        return
    wide = torch.empty_like(matrix.weight, dtype=torch.bfloat16)
    stored.read_into(wide)
    with _QUANTIZING:
        matrix.weight[:], matrix.scales[:] = quantize_rows(wide)


@dataclass(frozen=True)
class MappedLayers:
    """Layers that stay in their files. Each pass widens them, one at a time, into one buffer."""

    buffer: Layer
    tensors: Mapping[str, Stored]
    count: int

    def __iter__(self) -> Iterator[Layer]:
        return (fill_layer(self.buffer, self.tensors, index) for index in range(self.count))
