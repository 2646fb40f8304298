"""Writes a quantised file of random weights: quantized_model.py SHAPE KIND TOKENIZER FILE [whole].

KIND is bf16, fp8, int8, nvfp4, nvfp4_awq, w4a8 or a GGUF type such as Q4_K. A quantised file has
only the layers that the recipe needs, unless it is Qwen3-VL or the word whole follows.
"""

import json
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import torch

from benchmarks.random_file import random_values, save
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomTensor
from flux2_te.checkpoint.tensor_names import FINAL_NORM, needed_shapes
from flux2_te.config.recipe_choice import choose_recipe
from flux2_te.tokenizer.files import read_tokenizer
from tests.quantized import gguf_blocks

shape, kind, tokenizer, file, *whole = sys.argv[1:]
H3 = {"hidden": 5120, "mlp_width": 25600, "heads": 64, "depth": 50}  # MiniMax H3's encoder
config = replace(SHAPES["qwen3-vl-8b"], **H3) if shape == "qwen3-vl-32b" else SHAPES[shape]
is_vl = config.family == "qwen3_vl"
if not (whole or is_vl or kind == "bf16"):
    config = replace(config, depth=max(choose_recipe(config.family, None).taps))
depth = config.depth
shapes = needed_shapes(config, depth, False) | {FINAL_NORM: (config.hidden,)}  # for llama.cpp


MARKERS = {
    "fp8": {"format": "float8_e4m3fn"},
    "int8": {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256},
    "nvfp4": {"format": "nvfp4"},
    "nvfp4_awq": {"format": "nvfp4"},
    "w4a8": {"format": "asym_w4a8_int8"},
}


@cache
def comfy_tensors(rows: int, width: int) -> dict[str, torch.Tensor]:
    """Returns a matrix's tensors, by the ends of their names."""
    marker = json.dumps(MARKERS[kind]).encode()
    tensors = {"comfy_quant": torch.tensor(list(marker), dtype=torch.uint8)}
    repeated = torch.arange(rows) % 251
    if kind == "fp8":
        codes = torch.randn(251, width).to(torch.float8_e4m3fn).view(torch.uint8)
        codes = codes[repeated].view(torch.float8_e4m3fn)
        return tensors | {"weight": codes, "weight_scale": torch.tensor(width**-0.5)}
    if kind == "int8":
        codes = (torch.randn(251, width) * 32).clamp(-127, 127).char()[repeated]
        return tensors | {"weight": codes, "weight_scale": torch.full((rows, 1), width**-0.5 / 32)}
    tensors["weight"] = torch.randint(0, 256, (251, width // 2), dtype=torch.uint8)[repeated]
    scales = torch.randint(48, 64, (rows, width // 16), dtype=torch.uint8)
    if kind == "w4a8":
        tensors |= {"weight_s_rel": scales, "weight_codebook": torch.linspace(-64, 64, 16)}
        return tensors | {"weight_s_channel": torch.full((rows,), width**-0.5 / 40)}
    tensors["weight_scale"] = scales.view(torch.float8_e4m3fn)
    tensors["weight_scale_2"] = torch.tensor(width**-0.5 / 3)
    if kind == "nvfp4_awq":
        tensors["pre_quant_scale"] = (torch.rand(width) + 0.5).bfloat16()
    return tensors


def vision() -> dict[str, tuple[int, ...]]:
    """The shapes of Qwen3-VL's vision tower, which ComfyUI loads with the rest."""
    width, inner, count = (1024, 4096, 24) if config.hidden == 2560 else (1152, 4304, 27)
    parts = {"patch_embed.proj": (width, 3, 2, 16, 16)}
    block = {
        "norm1": (width,),
        "norm2": (width,),
        "attn.qkv": (3 * width, width),
        "attn.proj": (width, width),
    }
    block |= {"mlp.linear_fc1": (inner, width), "mlp.linear_fc2": (width, inner)}
    parts |= {f"blocks.{n}.{name}": sides for n in range(count) for name, sides in block.items()}
    for merger in ("merger", *(f"deepstack_merger_list.{n}" for n in range(3))):
        parts[f"{merger}.norm"] = (width if merger == "merger" else 4 * width,)
        parts[f"{merger}.linear_fc1"] = (4 * width, 4 * width)
        parts[f"{merger}.linear_fc2"] = (config.hidden, 4 * width)
    weights = {f"model.visual.{name}.weight": sides for name, sides in parts.items()}
    biases = {f"model.visual.{name}.bias": sides[:1] for name, sides in parts.items()}
    return weights | biases | {"model.visual.pos_embed.weight": (2304, width)}


def write_gguf() -> None:
    writer = gguf.GGUFWriter(file, "qwen3" if config.qk_norm else "llama")
    writer.add_block_count(depth)
    writer.add_embedding_length(config.hidden)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_context_length(4096)
    writer.add_layer_norm_rms_eps(config.eps)
    writer.add_rope_freq_base(config.theta)
    parsed = json.loads(read_tokenizer(Path(tokenizer))[0])
    added = {token["id"]: token["content"] for token in parsed["added_tokens"]}
    words = {id: word for word, id in parsed["model"]["vocab"].items()} | added
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([words.get(id, f"[PAD{id}]") for id in range(config.vocabulary)])
    writer.add_token_types([3 if id in added else 1 for id in range(config.vocabulary)])
    writer.add_token_merges([" ".join(merge) for merge in parsed["model"]["merges"]])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, depth)
    matrices = {
        sides: gguf_blocks(kind, 251, sides[1])[np.arange(sides[0]) % 251]
        for sides in set(shapes.values())
        if len(sides) == 2
    }
    for name, sides in shapes.items():
        stored = names.get_name(f"model.{name}", (".weight",))
        if sides in matrices:
            writer.add_tensor(stored, matrices[sides], raw_dtype=gguf.GGMLQuantizationType[kind])
        else:
            writer.add_tensor(stored, RandomTensor(name, sides).read().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_safetensors() -> None:
    tensors = {}
    for name, sides in shapes.items():
        if name.endswith("proj.weight") and kind != "bf16":
            start = f"model.{name.removesuffix('weight')}"
            tensors |= {start + end: tensor for end, tensor in comfy_tensors(*sides).items()}
        else:
            tensors[f"model.{name}"] = random_values(sides)
    if is_vl:
        tensors |= {name: random_values(sides) for name, sides in vision().items()}
    if shape == "qwen3-vl-8b":
        tensors["lm_head.weight"] = random_values((config.vocabulary, config.hidden))
    save(tensors, file)


if kind in ("bf16", *MARKERS):
    write_safetensors()
else:
    write_gguf()
