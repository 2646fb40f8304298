"""Small models that each format's own library has quantised, with the weights that it decodes."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from flux2_te.verify.accuracy import row_errors
from flux2_te.verify.their_decoders import safetensors_reader
from tests import references as ref
from tests.checkpoint.test_single import as_tensor, comfy_tensors

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "head_dim": 128}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.05}


class Made(NamedTuple):
    path: Path
    weights: dict[str, torch.Tensor]  # in fp32, by their names in the trunk


def trunk():
    return ref.random_model(dtype=torch.float32, **SIZES).model


def one_file(folder, tensors, weights):
    (folder / "tokenizer.json").write_bytes(byte_tokenizer())
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "m.safetensors")
    return Made(folder / "m.safetensors", weights)


def grouped(folder, options):
    layout = pytest.importorskip("comfy_kitchen.tensor").AsymW4A8Int8Layout
    weights, bits = trunk().state_dict(), options.get("bits", 4)
    tensors = {f"model.{name}": weight for name, weight in weights.items()}
    for name in [name for name in weights if "_proj" in name]:
        codes, settings = layout.quantize(weights[name], **options)
        parts = layout.state_dict_tensors(codes, settings)
        tensors |= {f"model.{name}{ending}": part for ending, part in parts.items()}
        marker = {"format": f"w{bits}a8_int8" if bits != 4 else "asym_w4a8_int8"}
        marker |= {key: value for key, value in options.items() if "group" in key}
        tensors[f"model.{name}".replace("weight", "comfy_quant")] = as_tensor(marker)
        weights[name] = layout.dequantize(codes, settings)
    return one_file(folder, tensors, weights)


def convert_to_quant(folder, **options):
    """A file from its own converter, with the weights that its own layouts decode."""
    converter = pytest.importorskip("convert_to_quant")
    plain = {f"model.{name}": weight for name, weight in trunk().state_dict().items()}
    source = one_file(folder, plain, {}).path.rename(folder / "plain.safetensors")
    how = {"comfy_quant": True, "simple": True, "exclude_layers": "embed_tokens"}
    converter.quantize(str(source), str(path := folder / "m.safetensors"), **how, **options)
    with ExitStack() as stack:
        read = safetensors_reader([path], stack)
        weights = {name: read(name) for name in trunk().state_dict() if "_proj" in name}
    for name, weight in weights.items():
        assert row_errors(weight, plain[f"model.{name}"]).max() < 0.05
    return Made(path, weights)


def smoothed_nvfp4(folder):
    model = ref.random_model(dtype=torch.float32, **SIZES)
    tensors, _ = comfy_tensors(model, ["nvfp4"], "tensor")
    for name, linear in model.named_modules():
        if name.endswith(("o_proj", "down_proj")):
            tensors[f"{name}.pre_quant_scale"] = scale = torch.rand(linear.in_features).bfloat16()
            linear.weight.copy_(linear(torch.eye(len(scale)) * scale).T)  # it scales the input
    return one_file(folder, tensors, model.model.state_dict())


def quanto(folder, kind):
    library = pytest.importorskip("optimum.quanto")
    model = ref.random_model(dtype=torch.float32, **SIZES)
    library.QuantizedModelForCausalLM.quantize(model, weights=kind).save_pretrained(folder)
    (folder / "tokenizer.json").write_bytes(byte_tokenizer())
    weights = {n: p.dequantize() for n, p in model.model.named_parameters()}
    return Made(folder, weights | {"head": model.lm_head.weight.dequantize()})


def sdnq(folder, options):
    config = pytest.importorskip("sdnq").SDNQConfig(**options)
    from transformers import AutoModelForCausalLM

    ref.save_random_model(source := folder / "plain", dtype=torch.float32, **SIZES)
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=config)
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_bytes(byte_tokenizer())
    weights = {}
    for name, module in model.model.named_modules():
        if decode := getattr(module, "sdnq_dequantizer", None):
            parts = {k: getattr(module, k) for k in ("scale", "zero_point", "svd_up", "svd_down")}
            how = {"skip_quantized_matmul": decode.use_quantized_matmul, "skip_compile": True}
            weights[f"{name}.weight"] = decode(module.weight, **parts, **how)
    return Made(folder, weights)


def mflux(folder, bits, theta=1e6, image_tensor="double_stream_modulation_img.linear.weight"):
    """With the files and names of mflux 0.24's saver."""
    mx = pytest.importorskip("mlx.core")
    weights, arrays = trunk().state_dict(), {}
    for name, weight in weights.items():
        arrays[name] = values = mx.array(weight.numpy()).astype(mx.bfloat16)
        if bits and weight.ndim == 2:
            words, *factors = mx.quantize(values, 64, bits)
            names = (name.replace("weight", part) for part in ("weight", "scales", "biases"))
            arrays |= zip(names, (words, *factors), strict=True)
            values = mx.dequantize(words, *(f.astype(mx.float32) for f in factors), 64, bits)
        weights[name] = torch.from_numpy(np.array(values.astype(mx.float32)))
    arrays["rotary_emb.inv_freq"] = theta ** -(mx.arange(0, 128, 2) / 128)
    homes = {name: f"{int('layers.1' in name)}.safetensors" for name in arrays}
    metadata = {"quantization_level": str(bits), "mflux_version": "0.24.0"}
    for part, listed in (("text_encoder", homes), ("transformer", {image_tensor: "0.safetensors"})):
        (folder / part).mkdir()
        index = {"metadata": metadata, "weight_map": listed}
        (folder / part / "model.safetensors.index.json").write_text(json.dumps(index))
    for file in set(homes.values()):
        shard = {name: array for name, array in arrays.items() if homes[name] == file}
        mx.save_safetensors(str(folder / "text_encoder" / file), shard, metadata)
    (folder / "tokenizer").mkdir()
    (folder / "tokenizer/tokenizer.json").write_bytes(byte_tokenizer())
    return Made(folder, weights)
