"""Reads a safetensors file's matrices with the library that defines each one's quantisation."""

import json
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flux2_te.errors import need_extra

Read = Callable[[str], Tensor]  # by a parameter's name in the trunk
EMBEDDING = "embed_tokens.weight"


def prefix_of(names: Iterable[str]) -> str:
    shortest = min((name for name in names if name.endswith(EMBEDDING)), key=len)
    return shortest.removesuffix(EMBEDDING)


def _by_bitsandbytes(codes: Tensor, parts: dict[str, Tensor]) -> Tensor:
    need_extra("verifying bitsandbytes' formats", "verify", "bitsandbytes")
    from bitsandbytes.functional import QuantState, dequantize_4bit

    state = QuantState.from_dict(parts, codes.device)
    state.dtype = torch.float32
    return dequantize_4bit(codes, state)


def _by_convert_to_quant(codes: Tensor, scale: Tensor, marker: Any) -> Tensor:
    need_extra("verifying convert_to_quant's formats", "formats", "convert_to_quant")
    from convert_to_quant.comfy import quant_ops

    layout = quant_ops.LAYOUTS[quant_ops.QUANT_ALGOS[marker["format"]]["comfy_tensor_layout"]]
    block = {**(marker.get("params") or {}), **marker}.get("group_size")
    return layout.dequantize(
        codes, scale, block_size=block, orig_dtype=torch.float32, is_weight=True
    )


def _by_kitchen(codes: Tensor, scale: Tensor, overall: Tensor | None, marker: Any) -> Tensor:
    need_extra("verifying ComfyUI's formats", "verify", "comfy_kitchen")
    from comfy_kitchen.backends.eager import quantization as kitchen

    if overall is not None:
        blocks = scale.view(torch.float8_e4m3fn)
        return kitchen.dequantize_nvfp4(codes, overall, blocks, torch.float32)
    if marker.get("format") == "mxfp8":
        return kitchen.dequantize_mxfp8(codes, scale, torch.float32)
    if codes.dtype != torch.int8:
        return kitchen.dequantize_per_tensor_fp8(codes, scale, torch.float32)
    said = {**(marker.get("params") or {}), **marker}
    if said.get("convrot"):
        group = said.get("convrot_groupsize", 256)
        return kitchen.dequantize_int8_convrot_weight(codes, scale.float(), group)
    return kitchen.dequantize_int8_simple(codes, scale.float())


def _grouped_by_kitchen(codes: Tensor, beside: Callable[[str], Any], marker: Any) -> Tensor:
    need_extra("verifying ComfyUI's formats", "verify", "comfy_kitchen")
    from comfy_kitchen.backends.eager.w4a8_int8 import dequantize_w4a8_int8_weight

    scales, *others = map(beside, ("_s_rel", "_s_channel", "_codebook", "_correction"))
    scales = scales.view(torch.float8_e4m3fn) if scales.dtype == torch.uint8 else scales
    said = {**(marker.get("params") or {}), **marker}
    sizes = said.get("group_size", 16), said.get("convrot_groupsize", 256)
    return dequantize_w4a8_int8_weight(
        codes.view(torch.int8), scales, *others, *sizes, torch.float32
    )


def _by_quanto(codes: Tensor, scale: Tensor) -> Tensor:
    need_extra("verifying optimum-quanto's format", "formats", "optimum")
    from optimum import quanto

    kind = next(
        each for each in quanto.qtypes.values() if (each.dtype, each.bits) == (codes.dtype, 8)
    )
    axis = 0 if scale.numel() > 1 else None
    how = kind, axis, codes.shape, codes.stride(), codes, scale.float(), None
    return quanto.WeightQBytesTensor(*how).dequantize()


def _by_mlx(words: Tensor, scales: Tensor, biases: Tensor, width: int) -> Tensor:
    need_extra("verifying MLX's format", "formats", "mlx")
    import mlx.core as mx

    a, b, c = (mx.array(each.numpy()) for each in (words, scales.float(), biases.float()))
    group = width // scales.shape[1]
    bits = 32 * words.shape[1] // width
    return torch.from_numpy(np.array(mx.dequantize(a, b, c, group, bits)))


def sdnq_reader(folder: Path) -> Read:
    """SDNQ's own loader settles each matrix's type from the config."""
    need_extra("verifying SDNQ's format", "formats", "sdnq")
    from sdnq.loader import load_sdnq_model

    modules = dict(load_sdnq_model(str(folder)).named_modules())
    prefix = prefix_of(f"{name}.weight" for name in modules)

    def read(name: str) -> Tensor:
        path, _, part = (prefix + name).rpartition(".")
        module = modules[path]
        if part != "weight" or not (decode := getattr(module, "sdnq_dequantizer", None)):
            return getattr(module, part).data
        parts = {key: getattr(module, key) for key in ("scale", "zero_point", "svd_up", "svd_down")}
        wide = {key: value.float() for key, value in parts.items() if value is not None}
        how = {"skip_quantized_matmul": decode.use_quantized_matmul, "dtype": torch.float32}
        return decode(module.weight, **wide, **how, skip_compile=True)

    return read


def safetensors_reader(paths: list[Path], stack: ExitStack) -> Read:
    from safetensors import safe_open

    files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
    homes = {name: file for file in files for name in file.keys()}  # noqa: SIM118
    prefix = prefix_of(homes)
    markers = dict[str, Any]()
    for header in (file.metadata() or {} for file in files):
        layers = json.loads(header.get("_quantization_metadata", "{}")).get("layers", {})
        markers |= {n.removeprefix(prefix).removeprefix("model."): m for n, m in layers.items()}

    def get(name: str) -> Any:
        return homes[prefix + name].get_tensor(prefix + name) if prefix + name in homes else None

    def width_of(name: str) -> int:
        """Returns a matrix's columns, which its packed shape does not show."""
        inner = {"self_attn.o_proj": "self_attn.q_proj", "mlp.down_proj": "mlp.up_proj"}
        sources = (name.replace(last, first) for last, first in inner.items() if last in name)
        return len(get(next(sources, "layers.0.input_layernorm.weight")))

    def marker_of(layer: str) -> dict[str, Any]:
        tensor = get(f"{layer}.comfy_quant")
        beside = None if tensor is None else json.loads(tensor.numpy().tobytes())
        both = [marker for marker in (markers.get(layer), beside) if isinstance(marker, dict)]
        return {key: value for marker in both for key, value in marker.items()}

    def read(name: str) -> Tensor:
        layer = name.removesuffix(".weight")
        codes = get(f"{name}._data")
        if codes is not None:
            return _by_quanto(codes, get(f"{name}._scale"))
        codes = get(name)
        if codes is None:
            raise KeyError(name)
        biases = get(f"{layer}.biases")
        if biases is not None:
            return _by_mlx(codes, get(f"{layer}.scales"), biases, width_of(name))
        if get(f"{name}_s_rel") is not None:
            return _grouped_by_kitchen(codes, lambda part: get(name + part), marker_of(layer))
        own = [n.removeprefix(prefix) for n in homes if n.startswith(f"{prefix}{name}.")]
        if own:
            return _by_bitsandbytes(codes, {part: get(part) for part in own})
        scales = get(f"{name}_scale_inv")
        if scales is not None:
            from transformers.integrations.finegrained_fp8 import Fp8Dequantize

            return Fp8Dequantize(None)._dequantize_one(codes, scales.float())
        scale = get(f"{name}_scale")
        scale = get(f"{layer}.scale_weight") if scale is None else scale
        if scale is None or codes.ndim == 1:
            return codes
        if str(marker_of(layer).get("format")).endswith(("_rowwise", "_blockwise")):
            return _by_convert_to_quant(codes, scale, marker_of(layer))
        values = _by_kitchen(codes, scale, get(f"{name}_scale_2"), marker_of(layer))
        inputs = get(f"{layer}.pre_quant_scale")  # ComfyUI multiplies the input by it
        return values if inputs is None else values[:, : len(inputs)] * inputs

    return read
