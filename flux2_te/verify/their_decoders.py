"""Reads a safetensors file's matrices with the library that defines each one's quantisation."""

import json
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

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
    if (said := {**(marker.get("params") or {}), **marker}).get("convrot"):
        group = said.get("convrot_groupsize", 256)
        return kitchen.dequantize_int8_convrot_weight(codes, scale.float(), group)
    return kitchen.dequantize_int8_simple(codes, scale.float())


def safetensors_reader(paths: list[Path], stack: ExitStack) -> Read:
    from safetensors import safe_open

    files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
    homes = {name: file for file in files for name in file.keys()}  # noqa: SIM118
    prefix, markers = prefix_of(homes), dict[str, Any]()
    for header in (file.metadata() or {} for file in files):
        layers = json.loads(header.get("_quantization_metadata", "{}")).get("layers", {})
        markers |= {n.removeprefix(prefix).removeprefix("model."): m for n, m in layers.items()}

    def get(name: str) -> Any:
        return homes[prefix + name].get_tensor(prefix + name) if prefix + name in homes else None

    def read(name: str) -> Tensor:
        if (codes := get(name)) is None:
            raise KeyError(name)
        if own := [n.removeprefix(prefix) for n in homes if n.startswith(f"{prefix}{name}.")]:
            return _by_bitsandbytes(codes, {part: get(part) for part in own})
        if (scales := get(f"{name}_scale_inv")) is not None:
            from transformers.integrations.finegrained_fp8 import Fp8Dequantize

            return Fp8Dequantize(None)._dequantize_one(codes, scales.float())
        layer, scale = name.removesuffix(".weight"), get(f"{name}_scale")
        scale = get(f"{layer}.scale_weight") if scale is None else scale
        if scale is None or codes.ndim == 1:
            return codes
        marker = get(f"{layer}.comfy_quant")
        marker = markers.get(layer) if marker is None else json.loads(marker.numpy().tobytes())
        marker = marker if isinstance(marker, dict) else {}
        return _by_kitchen(codes, scale, get(f"{name}_scale_2"), marker)

    return read
